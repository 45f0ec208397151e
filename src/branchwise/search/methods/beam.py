"""Step-level beam search (TS-LLM's BFS; UVM's Algorithm 2)."""

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree


@method(keeps_beam=True, needs_verifier=True, reads=[*SELECTING, *WIDTHS, "beam"])
def beam(tree: Tree) -> Search[list[Node]]:
    size, wanted = tree.settings.beam, tree.settings.n or tree.settings.beam
    paths: list[Node] = [tree.root]
    solutions: list[Node] = []
    while paths:
        candidates = yield from tree.expand(paths)
        # A finished path keeps its place in the beam, unless more solutions are wanted.
        kept = tree.select(candidates, min(size, max(size, wanted) - len(solutions)))
        tree.prune({*candidates} - {*kept})
        solutions += [node for node in kept if node.finished]
        paths = [node for node in kept if not node.finished]
    return sorted(solutions, key=lambda node: -node.value)[:wanted]
