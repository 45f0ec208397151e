"""How many sampled steps repeat a sibling, and how many of those each search merges.

Run it in a workspace of the mawps-fetch recipe. Two steps count as the same if each states one
calculation, and the calculations have the same numbers and operators. Steps that state none, or
several, count as the same only if they are identical, so the share in other words is a lower bound.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from embedder import calculation_in

from branchwise.files import Row, read_jsonl
from branchwise.reports.runs import TREES
from branchwise.reports.tables import markdown
from branchwise.workspace import layout


def broods(trees: Path) -> Iterator[list[Row]]:
    """The steps of each expansion that the search could go on from, each with its merged state."""
    for tree in read_jsonl(trees):
        nodes, children = tree["nodes"], defaultdict(list)
        states = [
            index if node["merged_into"] is None else node["merged_into"]
            for index, node in enumerate(nodes)
        ]
        for node, state in zip(nodes, states, strict=True):
            if node["parent"] is not None and not node["finished"]:
                children[states[node["parent"]]].append({"text": node["text"], "state": state})
        yield from children.values()


def counted(trees: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for brood in broods(trees):
        state_of = {step["text"].strip(): step["state"] for step in brood}
        stated = {text: found for text in state_of if (found := calculation_in(text))}
        counts["steps"] += len(brood)
        counts["identical"] += len(brood) - len(state_of)
        counts["reworded"] += len(stated) - len({*map(tuple, stated.values())})
        for a, b in itertools.combinations(stated, 2):
            kind = "same" if stated[a] == stated[b] else "different"
            counts[kind] += 1
            counts[f"{kind} merged"] += state_of[a] == state_of[b]
    return counts


def main() -> None:
    shares = {
        "identical to a sibling": ("identical", "steps"),
        "a sibling in other words": ("reworded", "steps"),
        "reworded pairs merged": ("same merged", "same"),
        "different pairs merged": ("different merged", "different"),
    }
    rows = [["run", *shares]]
    for trees in sorted(layout.RUNS.glob(f"*/{TREES}")):
        counts = counted(trees)
        cells = (f"{counts[a] / max(1, counts[b]):.1%} of {counts[b]}" for a, b in shares.values())
        rows.append([trees.parent.name, *cells])
    print(markdown(rows))


if __name__ == "__main__":
    main()
