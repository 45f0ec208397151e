"""Self-consistency within the tree (TS-LLM's CoT-SC-Tree): walks that follow the priors."""

from branchwise.search.declaration import EXPANDING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.puct import weighted_choice
from branchwise.search.requests import Search
from branchwise.search.tree import Tree

WALKS = 16
ENOUGH_WALKS = 10_000  # of a complete tree; more would hardly move the vote


@method(needs_priors=True, reads=[*EXPANDING, *WIDTHS])
def tree_sample(tree: Tree) -> Search[list[Node]]:
    solutions = []
    for _ in range(tree.settings.n or WALKS):
        node = tree.root
        while node.expandable:
            if not node.children and not (yield from tree.expand([node], score=False)):
                break
            node = node.children[weighted_choice(tree, [child.prior for child in node.children])]
        solutions.append(node)
        if not tree.open and len(solutions) >= ENOUGH_WALKS:
            break
        yield from tree.give_way(node.depth + 1)
    return solutions
