"""REBASE (Wu et al. 2024): each level's samples are divided among its nodes by their scores."""

import numpy as np
from pydantic import Field

from branchwise.search.declaration import SELECTING, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.settings import Settings


class Options(Settings):
    rebase_temperature: float = Field(0.2, gt=0)
    """The temperature of the softmax that divides a level's samples."""


@method(options=Options, needs_verifier=True, reads=[*SELECTING, "width", "beam"])
def rebase(tree: Tree) -> Search[list[Node]]:
    samples = tree.affordable(tree.settings.n or tree.settings.beam * tree.settings.width)
    widths = {tree.root: samples}
    solutions: list[Node] = []
    while widths:
        children = yield from tree.expand([*widths], [*widths.values()])
        finished = [child for child in children if child.finished]
        solutions += finished
        samples -= sum(1 + len(child.merged) for child in finished)
        going_on = [child for child in children if not child.finished]
        widths = _divide(tree, going_on, samples) if going_on else {}
        tree.prune({*going_on} - {*widths})
    return solutions


def _divide(tree: Tree, nodes: list[Node], samples: int) -> dict[Node, int]:
    """Shares by softmax, rounded by largest remainder so that they add up."""
    scores = np.array([tree.probability(score) for score in tree.select.estimates(nodes)])
    weights = np.exp((scores - scores.max()) / tree.options.rebase_temperature)
    shares = samples * weights / weights.sum()
    counts = shares.astype(int)
    counts[np.argsort(counts - shares, kind="stable")[: samples - counts.sum()]] += 1
    return {node: count for node, count in zip(nodes, counts.tolist(), strict=True) if count}
