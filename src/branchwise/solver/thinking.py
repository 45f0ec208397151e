"""Budget forcing (Muennighoff et al. 2025): closing a model's thinking, or making it go on.

It stands between a search and the engine, and so works for every method and back end. The tokens
that it writes, and those that it takes back, count as sampled.
"""

import bisect
from collections.abc import Mapping
from typing import Any

from branchwise.search.node import Step
from branchwise.search.requests import Sample, Search
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Tree
from branchwise.solver.thinking_exit import ThinkingExit, is_looping
from branchwise.solver.writing import Writing
from branchwise.tasks.format import Codec, Ending
from branchwise.tasks.thinking import CLOSE, CLOSING, OPEN

USUAL_THINKING = 8192  # tokens
REPLY_TOKENS = STEP_TOKENS = 512
LEAST_REPLY = 64  # tokens that have to be left for the reply, if thinking is to be extended
THINKING_SHARE = 0.75  # of a solution's tokens, where the budget would leave none for a reply


def thinking_defaults(settings: SearchSettings, of_task: Mapping[str, Any]) -> dict[str, Any]:
    """A task's own limits are made for replies, and would leave most thinking unfinished."""
    thinking = settings.thinking_budget or max(USUAL_THINKING, 2 * (settings.least_thinking or 0))
    most = thinking + max(of_task.get("max_tokens", 0), REPLY_TOKENS)
    return {"depth": None, "step_tokens": STEP_TOKENS, "max_tokens": most}


def without_reply_limits(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For a search that thinks, of settings that were made for one that does not."""
    return {k: v for k, v in settings.items() if k not in ("depth", "step_tokens", "max_tokens")}


class ThinkingLimits:
    def __init__(self, tree: Tree, codec: Codec) -> None:
        self._tree, self._codec, settings = tree, codec, tree.settings
        self._closing, self._wait = codec.steps([CLOSING, "Wait,"], finished=False)
        self._least, self._most = settings.least_thinking or 0, settings.thinking_budget or 0
        self._exit = ThinkingExit(tree, codec) if settings.exits_thinking else None
        room = min(tree.max_tokens, settings.budget or tree.max_tokens)
        if self._most + len(self._closing) >= room:
            self._most = int(THINKING_SHARE * room)
        elif self._exit and not self._most:
            self._most = room - _reply_room(room)

    def written(self, request: Sample) -> Search[list[Writing]]:
        writings = [Writing.of(draw, request.until == "solution") for draw in request.draws]
        self._tree.writing = [one.path for one in writings]
        while going := [one for one in writings if self._goes_on(one)]:
            watched = self._watched(going)
            if self._exit:
                yield from self._exit.look(watched)
                if not (going := [one for one in going if not one.done]):
                    break
            # Thinking that may be ended or taken back is drawn step by step.
            early = [one for one in going if one.whole and len(one.path) < self._least]
            early = [*dict.fromkeys(early + [one for one in going if one.whole and one in watched])]
            draws = [one.rest(self._allowance(one, bool(early))) for one in early or going]
            asked = Sample(draws, "step" if early else request.until)
            for one, draw, steps in zip(early or going, draws, (yield asked), strict=True):
                start, is_capped = len(one.path), draw.max_tokens < one.left
                for step in steps:
                    one.add(step)
                step_ended = asked.until == "step" and steps[-1].closed
                one.done = steps[-1].finished or (not one.whole if step_ended else not is_capped)
                self._extend(one, start)
        self._tree.writing = []
        return writings

    def _watched(self, writings: list[Writing]) -> list[Writing]:
        """Those whose thinking an exit may end."""
        if not self._exit:
            return []
        return [one for one in writings if not one.path or self._codec.is_thinking(one.path)]

    def _allowance(self, one: Writing, is_early: bool) -> int:
        limits = [one.left, self._most - len(one.path)]
        if self._exit and is_early:  # a loop may never end a step
            limits += [self._tree.settings.step_tokens, one.left - self._kept_back(one)]
        return min(limit for limit in limits if limit > 0)

    def _goes_on(self, one: Writing) -> bool:
        """First it writes whatever is due of the closing tag."""
        past = len(one.path) - self._most
        is_due = self._most and 0 <= past < len(self._closing) and one.left and not one.done
        is_due = is_due and (*one.path[self._most :],) == self._closing[:past]  # and no exit's own
        if is_due and self._codec.is_thinking(one.path[: self._most]):
            self._write(one, self._closing[past : past + one.left])
            one.done = not one.whole
        elif self._is_stuck(one):
            self._write(one, self._closing)
            one.done = not one.whole
        return not one.done and one.left > 0

    def _is_stuck(self, one: Writing) -> bool:
        """In a loop, or where forced answers have used up what a budget had for thinking."""
        if one.done or one.left < len(self._closing) or not self._watched([one]):
            return False
        is_spent = one.whole and one.path and one.left <= self._kept_back(one)
        return bool(is_spent) or is_looping(one.path)

    def _kept_back(self, one: Writing) -> int:
        """Of a draw's tokens, for its reply."""
        return _reply_room(one.draw.max_tokens) if self._tree.settings.budget else 0

    def _write(self, one: Writing, tokens: tuple[int, ...]) -> None:
        closed = self._codec.ending(tokens, 0) is not Ending.OPEN
        one.write(Step(tokens, self._codec.text(tokens), closed=closed))

    def _extend(self, one: Writing, start: int) -> None:
        """Take back a closing tag that has come too early since `start`, with all after it."""
        if start >= self._least or one.left < len(self._wait):
            return
        text = self._codec.whole_text(one.path)
        if not (text.lstrip().startswith(OPEN) and CLOSE in text):
            return
        lengths, tag = range(len(one.path) + 1), text.index(CLOSE)
        cut = bisect.bisect_left(
            lengths, tag, key=lambda n: len(self._codec.whole_text(one.path[:n]))
        )
        cut -= len(self._codec.whole_text(one.path[:cut])) > tag
        if not start <= cut < self._least or 0 < self._most < cut + len(self._wait):
            return
        still_due = max(self._most - cut, len(self._wait)) + len(self._closing) + LEAST_REPLY
        if one.whole and one.left < still_due:
            return
        self._tree.sampled += (taken := len(one.path) - cut)
        del one.path[cut:]
        while taken:
            last = one.steps.pop()
            if kept := last.tokens[:-taken]:
                share = len(kept) / len(last.tokens)
                one.steps.append(Step(kept, self._codec.text(kept), share * last.logprob, False))
            taken = max(0, taken - len(last.tokens))
        self._write(one, self._wait)
        one.done = False


def _reply_room(tokens: int) -> int:
    return min(REPLY_TOKENS, tokens - int(THINKING_SHARE * tokens))
