"""`branchwise solve`."""

from collections import Counter
from pathlib import Path

from branchwise.cli import options
from branchwise.errors import printable
from branchwise.files import write_jsonl
from branchwise.journal import journal_beside
from branchwise.progress import notice
from branchwise.rows import WHY_NO_ANSWER
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.solver import Solver
from branchwise.tasks.cells import Columns
from branchwise.tasks.reading import read_gradable


def solve_one(solver: Solver, question: str, output: Path | None, trees: Path | None) -> None:
    result = solver.solve(question, keep_tree=trees is not None)
    if trees and result.tree:
        write_jsonl(trees, [result.tree])
    if output:
        write_jsonl(output, [result.row()])
    if result.status != "ok":
        print(f"No answer: {WHY_NO_ANSWER[result.status]}.")
        return
    told = "" if result.answer == result.solution else f"\n\nAnswer: {result.answer}"
    print(printable(f"{result.solution}{told}"))
    score = "" if result.score is None else f"score {result.score:.3f}, "
    score += "" if result.confidence is None else f"confidence {result.confidence:.2f}, "
    notice(
        f"{result.tier or solver.settings.method}: {score}{result.tokens.sampled} tokens sampled"
    )


def solve_file(
    solver: Solver,
    source: Path,
    columns: Columns,
    limit: int | None,
    output: Path | None,
    trees: Path | None,
) -> None:
    problems = [problem for _, problem in read_gradable(source, solver.task, columns)[:limit]]
    with journal_beside(output) as partial:
        solver.load()  # before the journal, so that a wrong model name costs no progress
        journal = solve_resumably(solver, problems, partial, "solving", trees is not None)
        if trees:
            write_jsonl(trees, (entry["tree"] for entry in journal))
        options.emit((entry["row"] for entry in journal), output)
        verdicts = Counter(entry["row"]["correct"] for entry in journal)
        tiers = Counter(e["row"].get("tier") for e in journal if e["row"]["status"] == "ok")
        statuses = Counter(entry["row"]["status"] for entry in journal)
    for status in filter(statuses.get, WHY_NO_ANSWER):
        notice(f"{statuses[status]} of {len(problems)} have no answer: {WHY_NO_ANSWER[status]}")
    if solver.tiers:
        notice("answered by " + ", ".join(f"'{name}' {tiers[name]}" for name in solver.tiers))
    if graded := verdicts[True] + verdicts[False]:
        notice(f"{verdicts[True]} of {graded} correct ({verdicts[True] / graded:.1%})")
