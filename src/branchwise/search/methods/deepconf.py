"""DeepConf (Fu et al. 2025): a warm-up sets a bar, and later traces that fall below it are dropped.

Any verifier judges a trace after each step. With `confidence`, the score is the paper's.
"""

import math

import numpy as np
from pydantic import Field, PositiveInt

from branchwise.search.declaration import SELECTING, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.settings import Settings

TRACES = 64


class Options(Settings):
    warm_up: PositiveInt = 16
    """The number of traces that set the bar. Later ones are drawn in waves of this size too."""
    keep_share: float = Field(0.9, gt=0, le=1)
    """The share of the warm-up's traces that the bar lets pass. The paper uses 0.9 and 0.1."""


@method(options=Options, restarts=True, needs_verifier=True, reads=[*SELECTING])
def deepconf(tree: Tree) -> Search[list[Node]]:
    settings = tree.settings
    left = settings.n or (math.inf if settings.budget else TRACES)
    bar = None
    voters: list[Node] = []
    while left and tree.tokens_left > 0 and not tree.settled():
        count = tree.affordable(min(tree.options.warm_up, left))
        left -= count
        lowest = yield from _traces(tree, count, -math.inf if bar is None else bar)
        if bar is None and lowest:
            bar = float(np.quantile([*lowest.values()], 1 - tree.options.keep_share))
        voters += [trace for trace in lowest if bar is not None and lowest[trace] >= bar]
    return voters


def _traces(tree: Tree, count: int, bar: float) -> Search[dict[Node, float]]:
    """Those of so many traces that finish above the bar, each with its lowest score."""
    widths, lowest = {tree.root: count}, {tree.root: math.inf}
    finished: dict[Node, float] = {}
    while widths and tree.tokens_left > 0 and not tree.settled():
        children = yield from tree.expand([*widths], [*widths.values()])
        widths, scores = {}, tree.select.estimates(children) if children else []
        for child, score in zip(children, scores, strict=True):
            assert child.parent
            twins = [child, *child.merged]
            lowest |= dict.fromkeys(twins, min(lowest[child.parent], score))
            if lowest[child] < bar:
                tree.prune([child])
            elif child.finished:
                finished |= dict.fromkeys(twins, lowest[child])
            else:
                widths[child] = len(twins)
            yield from tree.give_way(len(twins))
    return finished
