"""What search finds on training problems, as data for the next models (TS-LLM, section 3.3)."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from branchwise.data.rollouts import rollout_row
from branchwise.data.settings import CollectSettings
from branchwise.files import Row
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.resuming import journalled
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem


def collect(
    solver: Solver,
    problems: Sequence[Problem],
    settings: CollectSettings,
    scratch: Path,
    earlier: Iterable[Row] = (),
) -> tuple[list[Row], int]:
    """The distinct finished paths, right or wrong, and the tokens sampled to find them.

    `earlier` has the labelled paths of the rounds before, which count towards `enough`.
    """
    known: dict[str, set[str]] = defaultdict(set)
    if enough := settings.enough:
        for row in earlier:
            if row["label"] == 1:
                known[row["question"]].add(row["solution"])
        problems = [problem for problem in problems if len(known[problem.question]) < enough]

    def work(problem: Problem, tree: Tree) -> Search[Row]:
        right = _Right(solver, problem, tree)
        if enough:
            tree.is_enough = lambda: len(known[problem.question] | {*right.so_far()}) >= enough
        returned = yield from solver.search(tree)
        leaves = [*returned, *right.leaves.values()] if settings.paths == "returned" else tree.nodes
        distinct = {leaf.state: leaf for leaf in leaves if leaf.finished}.values()
        about = {"id": problem.id, "question": problem.question, "split": "train"}
        return {"rows": [about | rollout_row(solver, n) for n in distinct], "sampled": tree.sampled}

    count = min(settings.problems or len(problems), len(problems))
    chosen = random.Random(solver.seed).sample(problems, count)
    entries = list(journalled(solver, chosen, work, scratch, "collecting"))
    return [row for entry in entries for row in entry["rows"]], sum(e["sampled"] for e in entries)


class _Right:
    """The right solutions in a growing tree. Each leaf is graded once."""

    def __init__(self, solver: Solver, problem: Problem, tree: Tree) -> None:
        self.solver, self.problem, self.tree = solver, problem, tree
        self.leaves: dict[str, Node] = {}  # by their text
        self._seen = 0

    def so_far(self) -> dict[str, Node]:
        new = [node for node in self.tree.nodes[self._seen :] if node.finished]
        self._seen = len(self.tree.nodes)
        for leaf, verdict in zip(new, self.solver.judge.grade(self.problem, new), strict=True):
            if verdict.correct:
                self.leaves.setdefault(self.solver.judge.text(leaf), leaf)
        return self.leaves


def best_solutions(
    labelled: Iterable[Row], keep: int, checkable: bool, seed: int, favour_hard: bool = False
) -> list[Problem]:
    """Up to `keep` distinct solutions a problem: right ones, or those of the highest reward.

    Among equals, later rounds come first. With `favour_hard` their number follows the share of a
    problem's paths that are wrong, as in DART-Math (Tong et al. 2024), and too few are repeated.
    """
    rows, misses = [], defaultdict(list)
    for row in labelled:
        misses[row["question"]].append(1 - row["label"])
        if row["label"] == 1 or not checkable:
            rows.append(row)
    random.Random(seed).shuffle(rows)
    solutions: dict[str, dict[str, None]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: (-row.get("reward", 0), -row.get("round", 0))):
        solutions[row["question"]][row["solution"]] = None

    def kept(question: str) -> tuple[str, ...]:
        if not favour_hard:
            return (*solutions[question],)[:keep]
        count = max(1, math.ceil(round(keep * fmean(misses[question]), 9)))
        return (*itertools.islice(itertools.cycle(solutions[question]), count),)

    return [Problem(question, solutions=kept(question)) for question in solutions]
