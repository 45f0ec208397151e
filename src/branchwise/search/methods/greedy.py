"""Greedy decoding: the likeliest token, every time."""

from branchwise.search.declaration import method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree


@method(reads=())
def greedy(tree: Tree) -> Search[list[Node]]:
    return (yield from tree.roll_out([tree.root], greedy=True))
