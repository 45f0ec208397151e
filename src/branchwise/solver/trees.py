"""A result's search tree, to walk through or to look at in a notebook."""

from collections import defaultdict
from collections.abc import Iterator
from html import escape
from typing import Any, Literal

MOST_SHOWN = 500
KeepTree = bool | Literal["without candidates"]  # of such a search, nothing else would be left


class SavedTree(dict[str, Any]):
    """The fields of a saved tree. A node is a dict, and is known by its place in `nodes`."""

    def children(self, index: int = 0) -> list[int]:
        return [at for at, node in enumerate(self["nodes"]) if node["parent"] == index]

    def path(self, index: int) -> list[int]:
        """From the root to that node."""
        path = [index]
        while (parent := self["nodes"][path[-1]]["parent"]) is not None:
            path.append(parent)
        return path[::-1]

    def walk(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each node with its depth, before its children."""
        below = defaultdict(list)
        for index, node in enumerate(self["nodes"]):
            below[node["parent"]].append(index)
        stack = [(0, root) for root in reversed(below[None])]
        while stack:
            depth, index = stack.pop()
            yield depth, self["nodes"][index]
            stack += [(depth + 1, child) for child in reversed(below[index])]

    def _repr_html_(self) -> str:
        """An outline with each step's value, and the chosen path in bold."""
        path = [] if self["chosen"] is None else self.path(self["chosen"])
        chosen = {id(self["nodes"][index]) for index in path}
        lines = []
        for (depth, node), _ in zip(self.walk(), range(MOST_SHOWN), strict=False):
            value = "" if node["value"] is None else f"{node['value']:.2f} "
            text = value + escape(" ".join(node["text"].split()))
            lines.append("  " * depth + (f"<b>{text}</b>" if id(node) in chosen else text))
        if (more := len(self["nodes"]) - MOST_SHOWN) > 0:
            lines.append(f"… and {more} more nodes; `branchwise view` shows them all")
        return "<pre>" + "\n".join(lines) + "</pre>"
