"""One budget for many problems: each further sample goes where it is likeliest to matter."""

import math
from collections.abc import Iterator, Sequence

from branchwise.search.stopping import lead_probability, top_votes
from branchwise.search.tree import Tree

MOST_SAMPLES = 64  # of one problem, unless `n` says otherwise
SHARE_A_ROUND = 0.25  # of the problems; a smaller one would choose better, and fill no batch


def promise(tree: Tree) -> float:
    """The chance that the leading answer would lose in the end, for each token spent so far.

    A further sample weighs less in a larger vote, and costs more where solutions are long.
    """
    return (1 - lead_probability(*top_votes(*tree.votes()))) / tree.sampled


def rounds(trees: Sequence[Tree], budget: int) -> Iterator[dict[int, int]]:
    """How many solutions to draw for which trees. Draw them before asking for the next round.

    A round fits the budget even if each solution runs to its limit.
    """
    promises = dict.fromkeys(range(len(trees)), math.inf)
    while promises:
        unsampled = [index for index in promises if not trees[index].root.draws]
        ranked = sorted(promises, key=lambda index: -promises[index])
        counts, left = {}, budget
        for index in unsampled or ranked[: math.ceil(SHARE_A_ROUND * len(trees))]:
            tree = trees[index]
            wanted = 1 if unsampled else min(tree.settings.wave, _samples_left(tree))
            if count := tree.affordable(min(wanted, left // tree.max_tokens)):
                counts[index], left = count, left - count * tree.max_tokens
        if not counts:
            return
        budget += sum(trees[index].sampled for index in counts)
        yield counts
        budget -= sum(trees[index].sampled for index in counts)
        for index in counts:
            tree = trees[index]
            if _samples_left(tree) and tree.tokens_left > 0 and not tree.settled():
                promises[index] = promise(tree)
            else:
                del promises[index]


def _samples_left(tree: Tree) -> int:
    return (tree.settings.n or MOST_SAMPLES) - tree.root.draws
