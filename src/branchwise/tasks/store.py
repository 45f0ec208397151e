"""Problems as the pipeline stores them: JSON Lines, each row with the place that it came from."""

from collections.abc import Iterable
from pathlib import Path

from branchwise.files import Row, check_version, read_jsonl, write_jsonl
from branchwise.tasks.problem import Problem

FORMAT_VERSION = 1


def save_problems(path: Path, problems: Iterable[tuple[str, Problem]]) -> None:
    write_jsonl(path, (_row(place, problem) for place, problem in problems))


def _row(place: str, problem: Problem) -> Row:
    """Empty fields that 0.1 lacked are left out, so that its problems keep their hash."""
    fields = {k: v for k, v in vars(problem).items() if v or k not in ("accepted", "data", "group")}
    return {"format_version": FORMAT_VERSION, **fields, "source": place}


def load_located(path: Path) -> list[tuple[str, Problem]]:
    rows = read_jsonl(path)
    if rows:
        check_version(rows[0].get("format_version"), FORMAT_VERSION, path)
    return [(row["source"], _problem(row)) for row in rows]


def _problem(row: Row) -> Problem:
    solutions, accepted = tuple(row["solutions"]), tuple(row.get("accepted", ()))
    data, group = row.get("data", {}), row.get("group", "")
    return Problem(row["question"], row["gold"], row["id"], solutions, accepted, data, group)


def load_problems(path: Path) -> list[Problem]:
    return [problem for _, problem in load_located(path)]
