"""Scoring solutions that were written elsewhere, as a search would score its own."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from branchwise.search.node import Step
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.tasks.format import Codec
from branchwise.tasks.problem import Problem

if TYPE_CHECKING:
    from branchwise.solver.solver import Solver


def steps_of(solution: str, codec: Codec) -> list[Step]:
    texts = codec.split(solution)
    *inner, last = map(Step, codec.steps(texts, foreign=True), texts)
    return [*inner, last._replace(finished=True)]


def score_solutions(
    solver: "Solver", work: Sequence[tuple[str, Sequence[str]]]
) -> Iterator[tuple[int, list[float | None]]]:
    """For each question with its solutions, its position and their scores, as they are ready.

    An empty solution has no score, and nor has one that does not fit the models' context.
    """
    codec = solver.engine.policy.codec

    def score(problem: Problem, tree: Tree) -> Search[list[float | None]]:
        room = solver.engine.context - len(tree.root.step.tokens)
        leaves = [
            tree.graft(steps_of(one, codec))[-1] if one else None
            for one in work[int(problem.id)][1]
        ]
        yield from tree.score([leaf for leaf in leaves if leaf and leaf.length <= room])
        return [leaf.value if leaf and leaf.score else None for leaf in leaves]

    problems = (Problem(question, id=str(number)) for number, (question, _) in enumerate(work))
    return ((done.index, done.output) for done in solver.run(problems, score))
