"""Saved search trees, as a page to walk through."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from branchwise.errors import InputError
from branchwise.files import Row, check_version, read_jsonl
from branchwise.reports.pages import write_page
from branchwise.reports.runs import RESULTS, TREES, UNANSWERED
from branchwise.rows import WHY_NO_ANSWER
from branchwise.search.export import FORMAT_VERSION

MAX_TREE_BYTES = 64 << 20


class _Node(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    parent: int | None
    text: str
    value: float | None
    deviation: float | None
    prior: float | None
    visits: int
    q: float | None
    finished: bool
    pruned: bool
    rollout: bool
    merged_into: int | None


class _Tree(BaseModel):
    format_version: int
    id: str
    method: str
    correct: bool | None = None
    seed: int | None = None
    status: str = "ok"
    tier: str | None = None
    chosen: int | None
    right: list[int] = []
    solutions: list[int]
    nodes: list[_Node] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        named = [
            self.chosen,
            *self.solutions,
            *self.right,
            *(node.merged_into for node in self.nodes),
        ]
        parents = ((at, node.parent) for at, node in enumerate(self.nodes))
        if any(not 0 <= (index or 0) < len(self.nodes) for index in named) or any(
            parent is not None and not 0 <= parent < at for at, parent in parents
        ):
            raise ValueError("it refers to a node that it does not have")
        return self


def write_viewer(source: Path, page: Path, limit: int, only_wrong: bool) -> int:
    """Returns how many trees the page holds."""
    wanted = (tree for tree in _read(source) if tree.correct is False or not only_wrong)
    if not (trees := [*map(_compact, itertools.islice(wanted, limit))]):
        raise InputError(f"{source} holds no tree{' with a wrong answer' * only_wrong}")
    _write(page, source.name, trees)
    return len(trees)


def write_trees_of(run: Path, rows: Sequence[Row], page: Path, report: str) -> None:
    """The trees of some of a run's rows: those that it saved, or else ones of their candidates."""
    wanted = {(row["id"], row["seed"]) for row in rows}
    files = filter(Path.is_file, [run / TREES, run / UNANSWERED])
    saved = (tree for file in files for tree in _read(file))
    kept = {(tree.id, tree.seed): tree for tree in saved if (tree.id, tree.seed) in wanted}
    own = (row for row in read_jsonl(run / RESULTS) if (row["id"], row["seed"]) in wanted)
    trees = (kept.get((row["id"], row["seed"])) or _of_candidates(row) for row in own)
    _write(page, f"Wrong answers of {run.name}", [*map(_compact, trees)], report)


def _of_candidates(row: Row) -> _Tree:
    """Each candidate as a path of its lines, with its score on the last."""
    blank: Row = dict.fromkeys(["value", "deviation", "prior", "q", "merged_into"])
    blank |= {"visits": 0, "finished": False, "pruned": False, "rollout": True}
    nodes, ends, chosen = (
        [blank | {"parent": None, "text": row["question"], "rollout": False}],
        [],
        None,
    )
    for candidate in row["candidates"]:
        for number, line in enumerate(candidate["solution"].splitlines(keepends=True) or [""]):
            nodes.append(blank | {"parent": len(nodes) - 1 if number else 0, "text": line})
        nodes[-1] |= {"value": candidate["score"], "finished": candidate["answer"] is not None}
        ends.append(len(nodes) - 1)
        chosen = chosen or (ends[-1] if candidate["solution"] == row["solution"] else None)
    about = {key: row[key] for key in ("id", "correct", "seed", "status")}
    right = [end for end, one in zip(ends, row["candidates"], strict=True) if one["correct"]]
    about |= {"method": "candidates", "right": right, "tier": row.get("tier")}
    return _Tree(format_version=FORMAT_VERSION, nodes=nodes, solutions=ends, chosen=chosen, **about)


def _compact(tree: _Tree) -> Row:
    return tree.model_dump(exclude={"nodes"}) | {"nodes": [[*vars(n).values()] for n in tree.nodes]}


def _write(page: Path, title: str, trees: Sequence[Row], report: str = "") -> None:
    data = {"fields": [*_Node.model_fields], "trees": trees, "reasons": WHY_NO_ANSWER}
    write_page(page, "viewer.html", title=title, data=data, report=quote(report))


def _read(source: Path) -> Iterator[_Tree]:
    if not source.is_file():
        raise InputError(f"{source}: no such file; save trees with `solve --trees` or save_trees")
    with source.open(encoding="utf-8-sig") as file:
        for number in itertools.count(1):
            try:
                if not (line := file.readline(MAX_TREE_BYTES)):
                    return
                if len(line) == MAX_TREE_BYTES:
                    raise InputError(f"{source}, line {number}: over {MAX_TREE_BYTES >> 20} MB")
                if line.strip():
                    tree = _Tree.model_validate_json(line)
                    check_version(tree.format_version, FORMAT_VERSION, source)
                    yield tree
            except UnicodeDecodeError:
                raise InputError(f"{source}: not UTF-8 text; save it as UTF-8") from None
            except ValidationError as error:
                fault = error.errors()[0]
                why = f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip()
                raise InputError(f"{source}, line {number}: not a saved tree: {why}") from None
