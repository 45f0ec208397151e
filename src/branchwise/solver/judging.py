"""From a finished search to its result: grading the solutions, and the vote among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Generic

from branchwise.json_schemas import fits
from branchwise.rows import Failure, LookRow, Status
from branchwise.search.aggregation import aggregate
from branchwise.search.confidence import confidence
from branchwise.search.export import tree_record
from branchwise.search.node import Node
from branchwise.search.requests import T
from branchwise.search.tree import Tree
from branchwise.solver.results import Candidate, Result, Tokens
from branchwise.solver.thinking_exit import looks_on
from branchwise.solver.trees import KeepTree, SavedTree
from branchwise.tasks.format import Codec
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task, Verdict
from branchwise.tasks.thinking import split_thinking


@dataclass
class Done(Generic[T]):
    """Work on one problem that has ended."""

    index: int  # among the problems given
    problem: Problem
    tree: Tree
    output: T
    forwarded: tuple[int, int]  # by the policy, and by the verifiers


@dataclass(frozen=True)
class Judge:
    task: Task
    codec: Codec
    json_schema: str | None = None

    def text(self, node: Node) -> str:
        """A path's text. Decoded whole, since a character may span two nodes."""
        tokens = [token for step in node.path()[1:] for token in step.step.tokens]
        return self.codec.whole_text(tokens).strip() if tokens else ""

    def whole(self, node: Node) -> str | None:
        """The text of a path that is a solution: it is finished, and fits any schema."""
        if not node.finished:
            return None
        text, schema = self.text(node), self.json_schema
        return text if not schema or fits(schema, split_thinking(text).reply) else None

    def answer_of(self, node: Node) -> str | None:
        return None if (text := self.whole(node)) is None else self.task.answer_of(text)

    def grade(self, problem: Problem, leaves: Sequence[Node]) -> list[Verdict]:
        return self.grade_together([(problem, leaves)])[0]

    def grade_together(self, work: Sequence[tuple[Problem, Sequence[Node]]]) -> list[list[Verdict]]:
        problems = [problem for problem, leaves in work for _ in leaves]
        texts = [self.whole(leaf) for _, own in work for leaf in own]
        verdicts = iter(self.task.grade(problems, texts))
        return [[next(verdicts) for _ in leaves] for _, leaves in work]

    def result(
        self,
        done: Done[list[Node]],
        unanswered: Status,
        keep_tree: KeepTree = False,
        verdicts: Sequence[Verdict] = (),
    ) -> Result:
        """`unanswered` is its status if no solution is finished. `verdicts` may be known."""
        problem, tree, solutions = done.problem, done.tree, done.output
        candidates = self._candidates(done, verdicts or self.grade(problem, solutions))
        ballots = [candidate.ballot or candidate.answer for candidate in candidates]
        winner = aggregate(tree, solutions, ballots, self.task.equivalent)
        status: Status = "ok"
        if winner is not None:
            chosen = candidates[winner]
        else:
            (nothing,) = self.task.grade([problem], [None])
            failure = next(filter(None, (one.ungraded for one in candidates)), nothing.ungraded)
            chosen = Candidate(
                "", None, None, None if failure else nothing.correct, ungraded=failure
            )
            status = "no_answer" if any(node.finished for node in solutions) else unanswered
        record = None
        if keep_tree and not (keep_tree == "without candidates" and candidates):
            chosen_node = None if winner is None else solutions[winner]
            right = [
                node.index for node, one in zip(solutions, candidates, strict=True) if one.correct
            ]
            about = {"id": problem.id, "correct": chosen.correct, "status": status, "right": right}
            record = SavedTree(about | tree_record(tree, solutions, chosen_node))
        result = Result(
            id=problem.id,
            question=problem.question,
            solution=chosen.solution or None,
            answer=chosen.answer,
            score=chosen.score,
            correct=chosen.correct,
            status=status,
            candidates=candidates,
            tokens=Tokens(tree.sampled - tree.reused, tree.unique, *done.forwarded),
            similarity_degree=fmean(tree.redundancy) if tree.redundancy else None,
            failure=self._failure(done, candidates) if chosen.correct is False else None,
            tree=record,
            replayed=tree.replayed,
            replayed_seconds=tree.replayed_seconds,
            ungraded=chosen.ungraded,
            group=problem.group or None,
        )
        if not (weights := tree.settings.calibration):
            return result
        sure = confidence(result.row(), weights, self.task.equivalent)
        return withheld(replace(result, confidence=sure), tree.settings.least_confidence)

    def _failure(self, done: Done[list[Node]], candidates: Sequence[Candidate]) -> Failure:
        """Judged after the search. An unfinished path is right if a known solution begins so."""
        if any(candidate.correct for candidate in candidates):
            return "outvoted"
        problem, tree, solutions = done.problem, done.tree, {*done.output}
        continued = {node.parent.state for node in tree.nodes if node.parent}
        merged = {member for node in tree.nodes for member in node.merged}
        leaves = {
            n.state: n for n in tree.nodes[1:] if n.state not in continued and n not in merged
        }
        # The candidates are known to be wrong, and grading may be dear.
        others = [leaf for leaf in leaves.values() if leaf.finished and leaf not in solutions]
        if any(verdict.correct for verdict in self.grade(problem, others)):
            return "pruned"
        known = [solution + "\n" for solution in self.task.demonstrations(problem)]
        for leaf in leaves.values():
            if known and leaf.step.closed and not leaf.finished:
                start = self.text(leaf) + self.task.format.separator
                if any(solution.startswith(start) for solution in known):
                    return "pruned"
        return "unsampled"

    def _candidates(
        self, done: Done[list[Node]], verdicts: Sequence[Verdict]
    ) -> tuple[Candidate, ...]:
        problem, nodes = done.problem, done.output
        ballots = self.task.grader.ballots(problem, [verdict.answer for verdict in verdicts])
        return tuple(
            Candidate(
                solution=self.text(node),
                answer=verdict.answer,
                score=node.value if node.score else None,
                correct=verdict.correct,
                reward=verdict.part_marks,
                ballot=None if ballot == verdict.answer else ballot,
                tokens=node.length,
                deviation=node.score.deviation if node.score else None,
                ungraded=verdict.ungraded,
                looks=_looks(done.tree, node) if done.tree.settings.exits_thinking else None,
            )
            for node, verdict, ballot in zip(nodes, verdicts, ballots, strict=True)
        )


def withheld(result: Result, least_confidence: float) -> Result:
    """Without its answer, if that is less sure. It then counts as not solved."""
    if result.status != "ok" or (result.confidence or 0) >= least_confidence:
        return result
    correct = None if result.correct is None else False
    tree = result.tree and SavedTree(result.tree | {"status": "unsure", "correct": correct})
    result = replace(result, failure="withheld" if result.correct else result.failure, tree=tree)
    return replace(result, solution=None, answer=None, score=None, correct=correct, status="unsure")


def _looks(tree: Tree, leaf: Node) -> list[LookRow]:
    looks = looks_on(tree, leaf.tokens()[len(tree.root.step.tokens) :])
    return [
        LookRow(
            tokens=look.tokens,
            confidence=look.confidence,
            answer=look.answer,
            forced=len(look.forced.tokens) if look.forced else 0,
        )
        for look in looks
    ]
