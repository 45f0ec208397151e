"""Verifiers as the engine sees them: trained, probing, public, prompted, or several together."""

import bisect
import functools
import inspect
import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, SupportsFloat

import numpy as np
import torch

from branchwise.engine.model_settings import PROMPTED_TOP_TOKENS
from branchwise.engine.policy import Policy
from branchwise.engine.runner import Runner
from branchwise.engine.states import StateReader, TokenPath
from branchwise.engine.trie import Cursor, Meter
from branchwise.errors import InputError
from branchwise.search.node import Node, Value
from branchwise.tasks.format import Codec
from branchwise.tasks.literal import quoter
from branchwise.verifiers.model import Verifier, as_value
from branchwise.verifiers.probe import Probe
from branchwise.verifiers.public import Classifier, StepModel

Wanted = Sequence[tuple[Node, Meter]]


class Scorer(Protocol):
    runners: list[Runner]
    score_range: tuple[float, float]
    components: int  # the size of the posterior's index; 0 without uncertainty
    context: int  # the longest path that it can score

    def score(self, wanted: Wanted) -> list[Value]: ...


class TrainedScorer:
    def __init__(self, verifier: Verifier, runner: Runner) -> None:
        self.head, self.card = verifier.head, verifier.card
        self.runners = [runner]
        self.score_range = verifier.card.score_range
        self.components = verifier.card.uncertainty.components if verifier.card.uncertainty else 0
        self.context = runner.context

    def score(self, wanted: Wanted) -> list[Value]:
        cursors = [Cursor(node.tokens(), meter) for node, meter in wanted]
        output, spread = self.head(self.runners[0].hidden(cursors)[:, 0])
        return _values(as_value(output, self.card), spread)


class ProbeScorer:
    """Reads the states in the policy's own runner, and so forwards nothing that it sampled."""

    def __init__(self, probe: Probe, runner: Runner) -> None:
        self.probe, self.reader = probe, StateReader(runner, probe.reads.layers)
        self.runners = [runner]
        self.score_range = probe.card.score_range
        self.components = probe.card.uncertainty.components if probe.card.uncertainty else 0
        self.context = runner.context

    def score(self, wanted: Wanted) -> list[Value]:
        features = self.reader.read([TokenPath.of(node, meter) for node, meter in wanted])
        return _values(*self.probe(features, torch.tensor([node.finished for node, _ in wanted])))


def _values(mean: torch.Tensor, spread: torch.Tensor | None) -> list[Value]:
    spreads = [None] * len(mean) if spread is None else spread.cpu().numpy()
    return [*map(Value, mean.tolist(), spreads)]


class PublicScorer:
    """Someone else's process reward model. It reads text, so it may have its own tokenizer."""

    score_range, components, context = (0.0, 1.0), 0, sys.maxsize
    REMEMBERED = 4096

    def __init__(self, model: StepModel, runner: Runner, codec: Codec) -> None:
        self.runners = [runner]
        # The search's live paths are in the policy's tokens, so the latest stand in for them.
        self._latest: deque[list[int]] = deque(maxlen=self.REMEMBERED)
        runner.live, runner.reads_paths = self._latest.copy, False
        self._model, self._codec, self._quoted = model, codec, quoter(model.tokenizer)

    def score(self, wanted: Wanted) -> list[Value]:
        runner, cursors = self.runners[0], []
        for node, meter in wanted:
            question, solution = map(self._quoted, _texts(node, self._codec))
            steps = [step.strip("\n").rstrip() for step in self._codec.format.split(solution)]
            cursors.append(Cursor(self._fitted(question, steps), meter))
        self._latest.extendleft(cursor.tokens for cursor in cursors)
        chances = self._model.log_odds(runner.hidden(cursors)[:, 0]).sigmoid()
        return [*map(Value, chances.tolist())]

    def _fitted(self, question: str, steps: list[str]) -> list[int]:
        """A path that is too long loses its earliest steps, and never the question."""
        context = self.runners[0].context
        if len(tokens := self._model.encode(question, steps)) <= context:
            return tokens
        encode = functools.cache(lambda start: self._model.encode(question, steps[start:]))
        start = bisect.bisect_left(
            range(len(steps)), True, key=lambda at: len(encode(at)) <= context
        )
        if start == len(steps):
            raise InputError(
                f"the reward model's context of {context} tokens cannot hold the question "
                f"{question!r:.60} with one step; lower step_tokens, or use a model with more room"
            )
        return encode(start)


class ClassifierScorer:
    score_range, components, context = (0.0, 1.0), 0, sys.maxsize

    def __init__(self, classifier: Classifier, codec: Codec) -> None:
        self.runners: list[Runner] = []
        self._classifier, self._codec = classifier, codec

    def score(self, wanted: Wanted) -> list[Value]:
        inputs = [self._classifier.encode(*_texts(node, self._codec)) for node, _ in wanted]
        for (_, meter), one in zip(wanted, inputs, strict=True):
            meter.tokens += len(one["input_ids"])
        chances = torch.tensor(self._classifier.rewards(inputs), dtype=torch.float64).sigmoid()
        return [*map(Value, chances.tolist())]


class FunctionScorer:
    """A function of the question and the solution so far, and of `finished` if it takes that."""

    score_range, components, context = (0.0, 1.0), 0, sys.maxsize

    def __init__(self, function: Callable[..., Any], name: str, codec: Codec) -> None:
        self.runners: list[Runner] = []
        self._function, self._name, self._codec = function, name, codec
        try:
            signature = inspect.signature(function)
            self._is_told = "finished" in signature.parameters
            signature.bind("", "", **{"finished": True} if self._is_told else {})
        except TypeError:
            raise InputError(f"verifier {name} has to take a question and a solution") from None

    def score(self, wanted: Wanted) -> list[Value]:
        return [Value(self._score(node)) for node, _ in wanted]

    def _score(self, node: Node) -> float:
        told = {"finished": node.finished} if self._is_told else {}
        score = self._function(*_texts(node, self._codec), **told)
        if not (isinstance(score, SupportsFloat) and 0 <= float(score) <= 1):
            raise InputError(f"verifier {self._name} gave {score!r:.60}, not a score from 0 to 1")
        return float(score)


def _texts(node: Node, codec: Codec) -> tuple[str, str]:
    """The question, and the solution so far."""
    prompt = node.path()[0].step
    return prompt.text, codec.whole_text(node.tokens()[len(prompt.tokens) :]).strip()


class PromptedScorer:
    """The policy judges its own path: TS-LLM's self-evaluation baseline.

    The question to it follows the path, so the path's cached keys and values serve again.
    """

    QUESTION = "\n\nIs the reasoning above correct so far? Answer yes or no.\nAnswer:"
    ROWS_AT_ONCE = 256

    def __init__(self, policy: Policy) -> None:
        self.runners = list(policy.runners)
        self.score_range = (0.0, 1.0)
        self.components = 0
        self._policy, self._codec = policy, policy.codec
        (self._question,) = self._codec.steps([self.QUESTION], finished=False)
        self.context = policy.context - len(self._question)
        self._yes, self._no = self._spellings("yes"), self._spellings("no")
        if not (self._yes and self._no):
            raise InputError("the prompted verifier needs a policy that can say 'yes' and 'no'")

    def _spellings(self, word: str) -> list[int]:
        """The tokens that are this word, or else the first token of it."""
        spellings = [space + case for space in (" ", "") for case in (word, word.title())]
        firsts = {ids[0] for ids in self._codec.steps(spellings, finished=False) if ids}
        texts = {token: self._codec.text((token,)).strip().lower() for token in sorted(firsts)}
        whole = [token for token, text in texts.items() if text == word]
        return whole or [token for token, text in texts.items() if text and word.startswith(text)]

    def score(self, wanted: Wanted) -> list[Value]:
        chances: list[float] = []
        for start in range(0, len(wanted), self.ROWS_AT_ONCE):
            batch = wanted[start : start + self.ROWS_AT_ONCE]
            cursors = [Cursor(self._asked(node), meter) for node, meter in batch]
            logits = self._logits(cursors)
            odds = logits[:, self._yes].logsumexp(dim=-1) - logits[:, self._no].logsumexp(dim=-1)
            chances += odds.sigmoid().tolist()
        return [Value(chance) for chance in chances]

    def _logits(self, cursors: list[Cursor]) -> torch.Tensor:
        if self.runners:
            return self.runners[0].logits(cursors)[:, 0]
        # Other back ends give only the top tokens. The rest count as the least of those.
        logits = torch.empty(len(cursors), max(self._yes + self._no) + 1)
        tops = self._policy.likeliest(cursors, PROMPTED_TOP_TOKENS)
        for row, picks in zip(logits, tops, strict=True):
            known, spellings = dict(picks), self._yes + self._no
            row[spellings] = torch.tensor([known.get(token, picks[-1][1]) for token in spellings])
        return logits

    def _asked(self, node: Node) -> list[int]:
        tokens = node.tokens()
        if node.finished and tokens[-1] in self._codec.stops:
            tokens.pop()  # after the end of the text, the model would have forgotten it
        return [*tokens, *self._question]


class Ensemble:
    """The mean of several verifiers (Fetch, section 3.2), with their disagreement as its spread."""

    def __init__(self, members: Sequence[Scorer]) -> None:
        self.members = members
        self.runners = [runner for member in members for runner in member.runners]
        self.score_range = members[0].score_range
        self.components = len(members) + sum(member.components for member in members)
        self.context = min(member.context for member in members)
        self._side_by_side = len({runner.device for runner in self.runners}) == len(members) > 1
        # Recording a graph sets a mode of the whole process, in which another thread would fail.
        for runner in self.runners if self._side_by_side else ():
            runner.do_without("graphs")

    def score(self, wanted: Wanted) -> list[Value]:
        if self._side_by_side:
            with ThreadPoolExecutor(len(self.members)) as threads:
                opinions = [*threads.map(lambda member: self._ask(member, wanted), self.members)]
        else:
            opinions = [self._ask(member, wanted) for member in self.members]
        means = np.stack([means for means, _ in opinions], axis=1)
        mean = means.mean(axis=1, keepdims=True)
        # Scaled so that a row's norm is the standard deviation of the members' mixture.
        spread = np.hstack([means - mean, *(own for _, own in opinions)])
        return [*map(Value, mean[:, 0].tolist(), spread / math.sqrt(len(self.members)))]

    def _ask(self, member: Scorer, wanted: Wanted) -> tuple[np.ndarray, np.ndarray]:
        """A member's means and spreads, moved to the ensemble's score range."""
        with torch.inference_mode():  # which each thread has to enter for itself
            values = member.score(wanted)
        (low, high), (own_low, own_high) = self.score_range, member.score_range
        scale = (high - low) / (own_high - own_low)
        means = np.array([value.mean for value in values])
        spreads = np.array([() if value.spread is None else value.spread for value in values])
        return low + (means - own_low) * scale, spreads * scale
