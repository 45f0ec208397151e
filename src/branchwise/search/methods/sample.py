"""Independent samples: self-consistency, best-of-N or weighted voting, by the aggregation."""

import math

from pydantic import PositiveInt

from branchwise.search.declaration import SAMPLING, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.stopping import wave_size
from branchwise.search.tree import Tree
from branchwise.settings import Settings

SAMPLES = 16


class Options(Settings):
    file_budget: PositiveInt | None = None
    """For `sample`, the most tokens sampled for all problems together. They go to those whose
    vote is most in doubt."""
    with_greedy: bool = False
    """For `sample`, whether the first of the `n` solutions is the greedy one."""


@method(options=Options, independent=True, reads=[*SAMPLING, "wave"])
def sample(tree: Tree) -> Search[list[Node]]:
    settings = tree.settings
    # A budget without n asks for as many as it pays for.
    wanted = settings.n or (math.inf if settings.budget else SAMPLES)
    may_stop = settings.early_stop != "none" or tree.is_enough
    wave = wave_size(settings) if may_stop else (settings.n or SAMPLES)
    solutions: list[Node] = []
    if tree.options.with_greedy:
        solutions += yield from tree.roll_out([tree.root], greedy=True)
    while len(solutions) < wanted and tree.tokens_left > 0 and not tree.settled():
        count = tree.affordable(min(wave, wanted - len(solutions)))
        solutions += yield from tree.roll_out([tree.root] * count)
    return solutions
