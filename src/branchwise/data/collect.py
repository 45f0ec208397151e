"""What search finds on training problems, as data for the next models (TS-LLM, section 3.3)."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from branchwise.data.journalled import journalled
from branchwise.data.rollouts import rollout_row
from branchwise.data.settings import CollectSettings
from branchwise.files import Row
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem


def collect(
    solver: Solver, problems: Sequence[Problem], settings: CollectSettings, scratch: Path
) -> tuple[list[Row], int]:
    """The distinct finished paths, right or wrong, and the tokens sampled to find them."""

    def work(problem: Problem, tree: Tree) -> Search[Row]:
        returned = yield from solver.search(tree)
        leaves = returned if settings.paths == "returned" else tree.nodes
        distinct = {leaf.state: leaf for leaf in leaves if leaf.finished}.values()
        about = {"id": problem.id, "question": problem.question, "split": "train"}
        return {"rows": [about | rollout_row(solver, n) for n in distinct], "sampled": tree.sampled}

    count = min(settings.problems or len(problems), len(problems))
    chosen = random.Random(solver.seed).sample(problems, count)
    entries = list(journalled(solver, chosen, work, scratch, "collecting"))
    return [row for entry in entries for row in entry["rows"]], sum(e["sampled"] for e in entries)


def best_solutions(labelled: Iterable[Row], keep: int, checkable: bool, seed: int) -> list[Problem]:
    """Up to `keep` distinct solutions a problem: right ones, or those of the highest reward.

    Among equals, later rounds come first.
    """
    rows = [row for row in labelled if row["label"] == 1 or not checkable]
    random.Random(seed).shuffle(rows)
    solutions: dict[str, dict[str, None]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: (-row.get("reward", 0), -row.get("round", 0))):
        solutions[row["question"]][row["solution"]] = None
    return [Problem(question, solutions=(*own,)[:keep]) for question, own in solutions.items()]
