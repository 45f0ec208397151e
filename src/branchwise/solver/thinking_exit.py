"""Ending a model's thinking once its answer is settled, or once it goes round in a loop.

`agreement` is DEER's forced answer (Yang et al. 2025), which has to be given several times in a
row. `probe` asks a verifier instead, as in thought calibration (Wu et al. 2025).
"""

import math
from array import array
from collections.abc import Sequence

from branchwise.search.node import Look, Node, Step
from branchwise.search.requests import Draw, Sample, Sampling, Score, Search
from branchwise.search.tree import Tree
from branchwise.solver.writing import Writing, below
from branchwise.tasks.format import Codec
from branchwise.tasks.thinking import CLOSING

CUE = "The answer is \\boxed{"  # the box leaves the model no doubt but about the answer
ANSWER_TOKENS = 16  # of a forced answer, at most
GAP_SHARE = 0.125  # of the thinking so far, between looks; so their cost grows ever more slowly
LOOP_TOKENS, LOOP_REPEATS = 96, 3


class ThinkingExit:
    def __init__(self, tree: Tree, codec: Codec) -> None:
        self._tree, self._codec, self._settings = tree, codec, tree.settings
        (cue,) = codec.steps([CLOSING + CUE], finished=False)
        self._cue = Step(cue, codec.text(cue), closed=False)
        self._asks_probe = self._settings.thinking_exit == "probe"
        self._records = self._settings.exit_confidence == 1

    def look(self, writings: Sequence[Writing]) -> Search[None]:
        """Check those that are due. A settled one ends with its forced answer."""
        due = [(one, _bytes(one.path)) for one in writings if self._is_due(one)]
        new = {path: one for one, path in due if path not in self._tree.looks}
        if new:
            self._tree.looks.update(zip(new, (yield from self._seen([*new.values()])), strict=True))
        for one, path in due:
            if not (forced := (look := self._tree.looks[path]).forced):
                continue
            if self._is_sure(look.confidence) and look.answer is not None:
                # A model that went on would explain the answer, at the length of a whole reply.
                one.write(forced._replace(closed=True, finished=True))
                one.done = True
            elif new.get(path) is one:
                self._pay(one, len(forced.tokens))

    def _is_due(self, one: Writing) -> bool:
        last = one.steps[-1] if one.steps else one.draw.parent.step
        if not last.closed or one.left <= len(self._cue.tokens) + ANSWER_TOKENS:
            return False
        before = max((look.tokens for look in looks_on(self._tree, one.path[:-1])), default=0)
        gap = max(self._settings.exit_every, GAP_SHARE * before)
        return len(one.path) >= max(before + gap, self._settings.least_thinking or 0)

    def _is_sure(self, confidence: float) -> bool:
        return not self._records and confidence >= self._settings.exit_confidence

    def _pay(self, one: Writing, tokens: int) -> None:
        """For an answer that is thrown away. A budget has only set the draw's own tokens aside."""
        self._tree.sampled += tokens
        self._tree.unique += tokens
        if self._settings.budget:
            one.left, one.is_steered = one.left - tokens, True

    def _seen(self, writings: Sequence[Writing]) -> Search[list[Look]]:
        ends = [one.end() for one in writings]
        if not self._asks_probe:
            return [*map(self._agreed, writings, (yield from self._forced(ends)))]
        scores = [self._tree.probability(value.mean) for value in (yield Score(ends))]
        looks = [Look(end.length, score) for end, score in zip(ends, scores, strict=True)]
        wanted = [at for at, score in enumerate(scores) if self._records or self._is_sure(score)]
        answers = yield from self._forced([ends[at] for at in wanted])
        for at, look in zip(wanted, answers, strict=True):
            looks[at] = look._replace(confidence=scores[at] * (look.answer is not None))
        return looks

    def _agreed(self, one: Writing, look: Look) -> Look:
        """With the probability of its answer, if those before it are the same."""
        assert self._tree.answers and look.forced
        count, alike = self._settings.exit_agreeing, self._tree.answers.equivalent
        last = [own.answer for own in [*looks_on(self._tree, one.path), look][-count:]]
        agreeing = sum(bool(own and look.answer and alike(own, look.answer)) for own in last)
        return look._replace(confidence=math.exp(look.forced.logprob) * (agreeing == count))

    def _forced(self, ends: Sequence[Node]) -> Search[list[Look]]:
        """Token by token, so that each stops at its closing brace. That one is not in doubt."""
        steps, going = [self._cue] * len(ends), [*range(len(ends))]
        for _ in range(ANSWER_TOKENS):
            if not going:
                break
            draws = [Draw(below(ends[at], steps[at]), 0, 1, Sampling(0.0)) for at in going]
            for at, (new,) in zip(going, (yield Sample(draws, "length")), strict=True):
                text = self._codec.text(tokens := steps[at].tokens + new.tokens)
                logprob = steps[at].logprob + new.logprob * _is_open(text)
                steps[at] = Step(tokens, text, logprob, new.finished, new.finished)
            going = [at for at in going if _is_open(steps[at].text) and not steps[at].finished]
        return [
            Look(end.length, 0.0, self._answer(end, step), step)
            for end, step in zip(ends, steps, strict=True)
        ]

    def _answer(self, end: Node, forced: Step) -> str | None:
        assert self._tree.answers
        if _is_open(forced.text) or forced.finished:
            return None
        return self._tree.answers.of(below(end, forced._replace(finished=True)))


def looks_on(tree: Tree, path: Sequence[int]) -> list[Look]:
    """Those along a solution's tokens, in order."""
    whole = _bytes(path)
    return [look for start, look in tree.looks.items() if whole.startswith(start)]


def is_looping(path: Sequence[int]) -> bool:
    return (
        len(path) > LOOP_TOKENS and _bytes(path).count(_bytes(path[-LOOP_TOKENS:])) >= LOOP_REPEATS
    )


def _is_open(text: str) -> bool:
    return text.count("{") > text.count("}")


def _bytes(tokens: Sequence[int]) -> bytes:
    return array("I", tokens).tobytes()
