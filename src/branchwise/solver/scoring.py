"""Scoring solutions that were written elsewhere, as a search would score its own."""

from collections.abc import Sequence

from branchwise.search.node import Step
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.tasks.format import Codec


def steps_of(solution: str, codec: Codec) -> list[Step]:
    texts = codec.split(solution)
    *inner, last = map(Step, codec.steps(texts, foreign=True), texts)
    return [*inner, last._replace(finished=True)]


def scoring(
    tree: Tree, solutions: Sequence[str], codec: Codec, context: int
) -> Search[list[float | None]]:
    """An empty solution has no score, and nor has one that does not fit the models' context."""
    room = context - len(tree.root.step.tokens)
    leaves = [tree.graft(steps_of(one, codec))[-1] if one else None for one in solutions]
    yield from tree.score([leaf for leaf in leaves if leaf and leaf.length <= room])
    return [leaf.value if leaf and leaf.score else None for leaf in leaves]
