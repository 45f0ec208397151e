"""Saved search trees, as a page to walk through."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from branchwise.errors import InputError
from branchwise.files import check_version
from branchwise.reports.pages import write_page
from branchwise.search.saving import FORMAT_VERSION

MAX_TREE_BYTES = 64 << 20


class _Node(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    parent: int | None
    text: str
    value: float | None
    deviation: float | None
    prior: float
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
    chosen: int | None
    solutions: list[int]
    nodes: list[_Node] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        named = [self.chosen, *self.solutions, *(node.merged_into for node in self.nodes)]
        parents = ((at, node.parent) for at, node in enumerate(self.nodes))
        if any(not 0 <= (index or 0) < len(self.nodes) for index in named) or any(
            parent is not None and not 0 <= parent < at for at, parent in parents
        ):
            raise ValueError("it refers to a node that it does not have")
        return self


def write_viewer(source: Path, page: Path, limit: int, only_wrong: bool) -> int:
    """Returns how many trees the page holds."""
    wanted = (tree for tree in _read(source) if tree.correct is False or not only_wrong)
    trees = [
        tree.model_dump(exclude={"nodes"}) | {"nodes": [[*vars(n).values()] for n in tree.nodes]}
        for tree in itertools.islice(wanted, limit)
    ]
    if not trees:
        raise InputError(f"{source} holds no tree{' with a wrong answer' * only_wrong}")
    write_page(page, "viewer.html", title=source.name, trees=trees, fields=[*_Node.model_fields])
    return len(trees)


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
