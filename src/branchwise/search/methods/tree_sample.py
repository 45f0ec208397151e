"""Self-consistency within the tree (TS-LLM's CoT-SC-Tree): walks that follow the priors."""

from branchwise.search.methods.puct import weighted_choice
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree

WALKS = 16


def tree_sample(tree: Tree) -> Search[list[Node]]:
    solutions = []
    for _ in range(tree.settings.n or WALKS):
        node = tree.root
        while node.expandable:
            if not node.children and not (yield from tree.expand([node], score=False)):
                break
            node = node.children[weighted_choice(tree, [child.prior for child in node.children])]
        solutions.append(node)
    return solutions
