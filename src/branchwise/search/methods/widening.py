"""Best-first search that draws a few children at a time, and returns to a node for more.

An easy problem ends after one narrow descent. Only where the descents fail does the tree widen.
"""

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree

ROUNDS = 200
LEAST_PROMISE = 1e-12  # as a promise of 0 could not fade


@method(needs_verifier=True, reads=[*SELECTING, *WIDTHS, "rounds", "fading", "good_enough"])
def widening(tree: Tree) -> Search[list[Node]]:
    settings = tree.settings
    yield from tree.score([tree.root])
    promise = {tree.root: tree.probability(tree.root.value)}
    seen: set[int] = set()
    solutions: list[Node] = []
    for _ in range(settings.rounds or ROUNDS):
        node = max(promise, key=promise.__getitem__)
        promise[node] *= settings.fading
        drawn = yield from tree.expand([node])
        tree.prune(child for child in drawn if child.state in seen)
        children = [child for child in drawn if child.state not in seen]
        seen.update(member.state for child in children for member in child.members())
        chances = map(tree.probability, tree.select.estimates(children) if children else [])
        for child, chance in zip(children, chances, strict=True):
            if child.finished:
                solutions.append(child)
            else:
                promise[child] = max(chance, LEAST_PROMISE)
        if not promise[tree.root]:  # some verifiers have no opinion of an empty solution
            promise[tree.root] = settings.fading * max(promise.values())
        good = [one for one in solutions if tree.probability(one.value) >= settings.good_enough]
        if len(good) >= (settings.n or 1):
            break
    return solutions
