"""Problems as the pipeline stores them: JSON Lines, each row with the place that it came from."""

from collections.abc import Iterable
from pathlib import Path

from branchwise.files import check_version, read_jsonl, write_jsonl
from branchwise.tasks.problem import Problem

FORMAT_VERSION = 1


def save_problems(path: Path, problems: Iterable[tuple[str, Problem]]) -> None:
    write_jsonl(
        path,
        ({"format_version": FORMAT_VERSION, **vars(p), "source": place} for place, p in problems),
    )


def load_located(path: Path) -> list[tuple[str, Problem]]:
    rows = read_jsonl(path)
    if rows:
        check_version(rows[0].get("format_version"), FORMAT_VERSION, path)
    return [
        (row["source"], Problem(row["question"], row["gold"], row["id"], tuple(row["solutions"])))
        for row in rows
    ]


def load_problems(path: Path) -> list[Problem]:
    return [problem for _, problem in load_located(path)]
