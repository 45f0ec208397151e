"""What a policy can be taught: the file's solutions, its bare answers, and what search finds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.resuming import journalled, settle_ungraded
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task, Verdict

# Ways to reply with a gold alone, the shortest first.
REPLIES = ("{}", "The answer is {}.", "\\boxed{{{}}}", "<answer>{}</answer>", "```\n{}\n```")
REPLIES_TRIED = 20  # problems
WHOLE_REPLY = 20  # characters; a longer gold is the work itself, such as a query or a program


class Limit(NamedTuple):
    seconds: float
    searches: int | None = None  # a problem that is searched again counts again
    doublings: int = 0  # of the samples of a problem that stays unsolved


def golds_are_replies(problems: Sequence[Problem]) -> bool:
    """Whether there is nothing to write before a gold."""
    lengths = [len(problem.gold) for problem in problems if problem.gold]
    has_solutions = any(problem.solutions for problem in problems)
    return bool(lengths) and not has_solutions and median(lengths) >= WHOLE_REPLY


def bare_answers(task: Task, problems: Sequence[Problem]) -> list[Problem]:
    """With the gold as their only solution, written as the grader takes it. None may be."""
    answered = [problem for problem in problems if problem.gold]
    tried = answered[:REPLIES_TRIED]

    def accepted(reply: str) -> int:
        return sum(
            bool(v.correct) for v in task.grade(tried, [reply.format(p.gold) for p in tried])
        )

    counts = {reply: accepted(reply) for reply in REPLIES}
    reply = max(counts, key=counts.__getitem__)
    if 2 * counts[reply] <= len(tried):
        return []
    return [replace(problem, solutions=(reply.format(problem.gold),)) for problem in answered]


def guessing_chances(problems: Sequence[Problem]) -> dict[str, float]:
    """By question, the share of the other problems that have the same gold."""
    golds = {problem.question: (problem.gold or "").casefold() for problem in problems}
    counts = Counter(golds.values())
    return {q: (counts[gold] - 1) / len(golds) if gold else 0.0 for q, gold in golds.items()}


def beyond_luck(right: int, wrong: int, chance: float) -> bool:
    """Whether guessing explains at most half of the right samples.

    Each wrong one stands for a guess that missed, and one more is assumed.
    """
    return right > 0 and 2 * (wrong + 1) * chance <= right * (1 - chance)


def find_solutions(
    solver: Solver,
    problems: Sequence[Problem],
    chances: dict[str, float],
    scratch: Path,
    label: str,
    most_seconds: float,
) -> Journal:
    """Search each problem until it is solved, so that the tokens go to the hard ones.

    A row has the `solutions` that are right and not by luck, and the count of `wrong` ones.
    """

    def work(problem: Problem, tree: Tree) -> Search[Row]:
        verdicts: dict[Node, Verdict] = {}

        def solved() -> bool:
            new = [node for node in tree.nodes if node.finished and node not in verdicts]
            verdicts.update(zip(new, solver.judge.grade(problem, new), strict=True))
            counts = Counter(verdict.correct for verdict in verdicts.values())
            return beyond_luck(counts[True], counts[False], chances[problem.question])

        tree.is_enough = solved
        leaves = yield from solver.search(tree)
        right = [node for node, one in verdicts.items() if one.correct] if solved() else []
        wrong = sum(one.correct is False for one in verdicts.values())
        return {
            "question": problem.question,
            "solutions": [*dict.fromkeys(solver.judge.text(node).strip() for node in right)],
            "wrong": wrong + sum(not leaf.finished for leaf in leaves),
            "ungraded": next(filter(None, (one.ungraded for one in verdicts.values())), None),
            "sampled": tree.sampled,
        }

    journal = journalled(solver, problems, work, scratch, label, most_seconds)
    count = solver.task.count_ungraded(len(journal), "problems")
    settle_ungraded(journal, count, lambda entry: [entry["ungraded"]])
    return journal


def find_within(
    solver: Solver,
    problems: Sequence[Problem],
    chances: dict[str, float],
    scratch: Path,
    label: str,
    limit: Limit,
) -> tuple[list[Row], int]:
    """The last row of each problem that was searched, and the number of searches.

    Once all are searched, the unsolved ones get twice the samples, for as long as that solves any.
    The store replays their earlier samples, so a new row counts their tokens and seconds too.
    """
    rows: dict[str, Row] = {}
    searches, samples = 0, solver.settings.n if solver.settings.traits.independent else None
    for doubling in range(1 + limit.doublings):
        seconds = limit.seconds - sum(row["seconds"] for row in rows.values())
        due = problems if limit.searches is None else problems[: limit.searches - searches]
        if seconds <= 0 or not due:
            break
        named = f"{label} with {samples} samples" if doubling else label
        found = [*find_solutions(solver, due, chances, scratch, named, seconds)]
        rows |= {row["question"]: row for row in found}
        searches += len(found)
        if len(found) < len(problems) or not (samples and any(row["solutions"] for row in found)):
            break
        problems = [problem for problem in problems if not rows[problem.question]["solutions"]]
        solver = solver.variant(n=(samples := 2 * samples))
    return [*rows.values()], searches
