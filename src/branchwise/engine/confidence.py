"""Scores that need no training: how sure the policy was of a path's tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from branchwise.engine.policy import Policy
from branchwise.engine.runner import Runner
from branchwise.engine.states import StateReader, TokenPath
from branchwise.engine.trie import Cursor, Meter
from branchwise.search.node import Node, Value
from branchwise.verifiers.features import CONFIDENCES

EVEN = 10.0  # the measure that scores one half; a score's odds are proportional to the measure


def lowest_mean(measures: Sequence[float], window: int) -> float:
    """Over any `window` tokens in a row: DeepConf's lowest group confidence."""
    if not (window := min(window, len(measures))):
        return 0.0
    totals = np.cumsum([0.0, *measures])
    return float((totals[window:] - totals[:-window]).min() / window)


class SurenessScorer(ABC):
    score_range, components = (0.0, 1.0), 0
    runners: list[Runner]
    context: int

    def score(self, wanted: Sequence[tuple[Node, Meter]]) -> list[Value]:
        measures = self.measures([TokenPath.of(node, meter) for node, meter in wanted])
        return [Value(measure / (measure + EVEN)) for measure in measures]

    @abstractmethod
    def measures(self, paths: Sequence[TokenPath]) -> list[float]: ...


class LocalConfidenceScorer(SurenessScorer):
    """From the logits that the tokens were drawn from."""

    def __init__(self, feature: str, window: int, runner: Runner) -> None:
        self._feature, self._window, self.reader = feature, window, StateReader(runner, ())
        self.runners, self.context = [runner], runner.context

    def measures(self, paths: Sequence[TokenPath]) -> list[float]:
        means = self.reader.read(paths).confidence[:, CONFIDENCES.index(self._feature)].tolist()
        return [
            self._in_windows(path) if len(path.tokens) - path.prompt > self._window else mean
            for path, mean in zip(paths, means, strict=True)
        ]

    def _in_windows(self, path: TokenPath) -> float:
        cursor = Cursor(path.tokens[:-1], path.meter)
        ((_, forecast, _),) = self.runners[0].traces([cursor], [path.prompt - 1], ())
        is_deepconfs = self._feature == "confidence"
        measures = -forecast.logprobs.mean(dim=-1) if is_deepconfs else forecast.certainty
        return lowest_mean(measures[0].tolist(), self._window)


class ServedConfidenceScorer(SurenessScorer):
    """From the likeliest tokens that come with each drawn one, so no model is loaded here."""

    def __init__(self, feature: str, window: int, policy: Policy) -> None:
        self._feature, self._window, self._policy = feature, window, policy
        self.runners, self.context = [], policy.context

    def measures(self, paths: Sequence[TokenPath]) -> list[float]:
        assert self._policy.tops
        along = (
            self._policy.measures_along(path.tokens, path.prompt, path.meter, self._feature)
            for path in paths
        )
        found = [lowest_mean(own, self._window) for own in along]
        self._policy.tops.trim()
        return found
