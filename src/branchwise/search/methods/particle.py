"""Particle filtering (Puri et al. 2025), with entropic annealing (Giannone et al. 2025)."""

from collections import Counter

import numpy as np

from branchwise.search.declaration import SELECTING, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.settings import Settings

PARTICLES = 16
NEAREST_TO_CERTAIN = 1e-7


class Options(Settings):
    entropic: bool = False
    """Whether to soften the weights early on, if a few particles would take over."""


@method(options=Options, needs_verifier=True, reads=[*SELECTING])
def particle(tree: Tree) -> Search[list[Node]]:
    size = tree.affordable(tree.settings.n or PARTICLES)
    particles = Counter({tree.root: size})
    while going_on := {node: count for node, count in particles.items() if not node.finished}:
        children = yield from tree.expand([*going_on], [*going_on.values()])
        # A finished particle stays among the others, with its last weight.
        moved = Counter({node: count for node, count in particles.items() if node.finished})
        moved.update({child: 1 + len(child.merged) for child in children})
        particles = _resampled(tree, moved, size) if moved else moved
        tree.prune({*moved} - {*particles})
    return [*particles]


def _resampled(tree: Tree, particles: Counter[Node], size: int) -> Counter[Node]:
    nodes, counts = [*particles], np.array([*particles.values()])
    chances = np.array([tree.probability(score) for score in tree.select.estimates(nodes)])
    chances = chances.clip(NEAREST_TO_CERTAIN, 1 - NEAREST_TO_CERTAIN)
    odds = chances / (1 - chances)  # the softmax of the logits, before it is normalised
    if tree.options.entropic:
        odds **= 1 / annealing(odds, counts, _progress(tree, nodes))
        # Systematic resampling: evenly spaced points, which lose no particle by mere bad luck.
        edges = np.cumsum(counts * odds) / (counts @ odds) * size
        drawn = np.diff(np.floor(edges + tree.rng.random()).clip(max=size), prepend=0).astype(int)
    else:
        drawn = tree.rng.multinomial(size, counts * odds / (counts @ odds))
    return +Counter(dict(zip(nodes, drawn.tolist(), strict=True)))


def annealing(odds: np.ndarray, counts: np.ndarray, progress: float) -> float:
    """The temperature that keeps a few early favourites from taking all the particles."""
    effective_share = (counts @ odds) ** 2 / (counts @ odds**2) / counts.sum()
    if effective_share < 0.5 and progress < 0.5:
        return max(1.0, float((1 - progress) / effective_share))
    return 1.0


def _progress(tree: Tree, nodes: list[Node]) -> float:
    if tree.settings.depth:
        return max(node.steps for node in nodes) / tree.settings.depth
    return max(node.length for node in nodes) / tree.max_tokens
