"""Diverse verifier tree search (Beeching et al. 2024): independent beams of one."""

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree


@method(keeps_beam=True, needs_verifier=True, reads=[*SELECTING, *WIDTHS, "beam"])
def dvts(tree: Tree) -> Search[list[Node]]:
    subtrees = tree.affordable(tree.settings.n or tree.settings.beam)
    tips = [tree.root, *(tree.new_root() for _ in range(subtrees - 1))]
    solutions: list[Node] = []
    while tips:
        candidates = yield from tree.expand(tips)
        kept = [child for tip in tips for child in tree.select(tip.children, 1)]
        tree.prune({*candidates} - {*kept})
        solutions += [node for node in kept if node.finished]
        tips = [node for node in kept if not node.finished]
    return solutions
