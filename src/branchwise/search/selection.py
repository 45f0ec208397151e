"""Which candidates go on: by value, or by the verifier's posterior (UVM, section 4)."""

import heapq
from collections.abc import Iterable, Sequence

import numpy as np

from branchwise.search.node import Node
from branchwise.search.tree_settings import TreeSettings

# Draws come in small stacks: one large product would wake BLAS threads that compete with torch's.
TOP1_DRAWS = (32, 16)
DRAWS_AT_ONCE = 1 << 24  # bounds the memory of Thompson sampling in a wide beam


def spreads(nodes: Sequence[Node]) -> np.ndarray:
    """(nodes, index size). A row's norm is that value's standard deviation."""
    rows = [node.score.spread for node in nodes if node.score and node.score.spread is not None]
    if len(rows) < len(nodes):
        raise ValueError("a node has no posterior: it is unscored, or its verifier has none")
    return np.array(rows, dtype=np.float32)


def posterior_draws(nodes: Sequence[Node], rng: np.random.Generator, *shape: int) -> np.ndarray:
    """(*shape, nodes). One index serves all nodes of a draw, so their errors stay correlated."""
    spread = spreads(nodes)
    indices = rng.standard_normal((*shape, spread.shape[1])).astype(spread.dtype)
    draws: np.ndarray = indices @ np.ascontiguousarray(spread.T)
    draws += np.array([node.value for node in nodes], dtype=spread.dtype)
    return draws


def top1_probabilities(nodes: Sequence[Node], rng: np.random.Generator) -> np.ndarray:
    """Each node's probability of having the highest value (equation 5)."""
    winners = posterior_draws(nodes, rng, *TOP1_DRAWS).argmax(axis=-1).ravel()
    return np.bincount(winners, minlength=len(nodes)) / len(winners)


class ByValue:
    pointwise = True  # a node's estimate is fixed, whoever it is compared with

    def __init__(self, settings: TreeSettings, rng: np.random.Generator) -> None:
        self.settings = settings
        self.rng = rng

    def estimates(self, nodes: Sequence[Node]) -> list[float]:
        """What each node is taken to be worth, for methods that weigh rather than rank."""
        return [node.value for node in nodes]

    def __call__(self, nodes: Sequence[Node], k: int) -> list[Node]:
        """Up to k distinct nodes, the first choice first. Ties go to the earlier node."""
        estimates = self.estimates(nodes) if nodes else []
        return [nodes[i] for i in sorted(range(len(nodes)), key=lambda i: -estimates[i])[:k]]


class UpperConfidenceBound(ByValue):
    def estimates(self, nodes: Sequence[Node]) -> list[float]:
        bonuses = self.settings.confidence * np.linalg.norm(spreads(nodes), axis=1)
        return [node.value + bonus for node, bonus in zip(nodes, bonuses.tolist(), strict=True)]


class Top1Probability(ByValue):
    pointwise = False

    def estimates(self, nodes: Sequence[Node]) -> list[float]:
        """The nodes' values, dealt out again in order of top-1 probability."""
        ranked = self(nodes, len(nodes))
        worth = dict(zip(ranked, sorted((n.value for n in nodes), reverse=True), strict=True))
        return [worth[node] for node in nodes]

    def __call__(self, nodes: Sequence[Node], k: int) -> list[Node]:
        if not nodes:
            return []
        chances = top1_probabilities(nodes, self.rng)
        order = np.lexsort((-np.array([node.value for node in nodes]), -chances))
        return [nodes[index] for index in order[:k]]


class GroupThompsonSampling(ByValue):
    """Algorithm 1."""

    pointwise = False

    def estimates(self, nodes: Sequence[Node]) -> list[float]:
        return list(posterior_draws(nodes, self.rng).tolist())

    def __call__(self, nodes: Sequence[Node], k: int) -> list[Node]:
        if not nodes or k < 1:
            return []
        k, tries = min(k, len(nodes)), self.settings.thompson_tries
        left, selected = dict(enumerate(nodes)), []
        at_once = max(1, DRAWS_AT_ONCE // (tries * len(nodes)))
        stacks = (
            posterior_draws(nodes, self.rng, min(at_once, k - done), tries).argmax(axis=-1)
            for done in range(0, k, at_once)
        )
        for winners in np.concatenate([*stacks]).tolist():
            pick = next((winner for winner in winners if winner in left), None)
            if pick is None:
                pick = list(left)[self.rng.integers(len(left))]
            selected.append(left.pop(pick))
        return selected


SELECTIONS = {
    "value": ByValue,
    "ucb": UpperConfidenceBound,
    "top1": Top1Probability,
    "thompson": GroupThompsonSampling,
}


class Frontier:
    """Unexpanded nodes, handed out in the order that a selection rule chooses."""

    def __init__(self, select: ByValue) -> None:
        self._select = select
        self._heap: list[tuple[float, int, Node]] = []

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            ranked = self._select.pointwise and node.score is not None
            estimate = self._select.estimates([node])[0] if ranked else 0.0
            heapq.heappush(self._heap, (-estimate, node.index, node))

    def pop(self) -> Node:
        if self._select.pointwise or len(self._heap) == 1:
            return heapq.heappop(self._heap)[-1]
        (chosen,) = self._select([entry[-1] for entry in self._heap], 1)
        self._heap = [entry for entry in self._heap if entry[-1] is not chosen]
        return chosen
