"""Pairs of sibling steps from real searches, labelled the same or not (Fetch, section 3.1.2)."""

import itertools
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from branchwise.data.pair_judge import judge_pairs
from branchwise.data.settings import PairSettings
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice
from branchwise.search import keys
from branchwise.search.node import Node
from branchwise.search.requests import Draw, Likelihood, Sample, Search
from branchwise.search.tree import Tree
from branchwise.solver.resuming import journalled
from branchwise.solver.solver import Solver
from branchwise.tasks.cells import cell, text_of
from branchwise.tasks.problem import Problem
from branchwise.tasks.records import read_table

Pair = tuple[Node, Node]
_COLUMNS = ("a", "b", "label")
_LABELS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def mine_pairs(
    solver: Solver, problems: Sequence[Problem], settings: PairSettings, scratch: Path
) -> list[Row]:
    """Rows with `question`, the steps `a` and `b`, and `label`: 1 for the same state."""

    def work(problem: Problem, tree: Tree) -> Search[Row]:
        yield from solver.search(tree)
        pairs = sibling_pairs(tree, settings.per_expansion)
        rows: list[Row] = [
            {"question": problem.question, "a": a.step.text.strip(), "b": b.step.text.strip()}
            for a, b in pairs
        ]
        if settings.route == "consistency":
            for row, delta in zip(rows, (yield from deltas(tree, pairs, settings)), strict=True):
                row.update(delta=delta, label=consistency_label(delta, settings))
        return {"pairs": rows}

    journal = journalled(solver, problems[: settings.problems], work, scratch, "pairs")
    rows = _distinct(row for entry in journal for row in entry["pairs"])
    if settings.route == "prompting":
        verdicts = judge_pairs([(row["a"], row["b"]) for row in rows], settings, scratch)
        rows = [row | {"label": verdict} for row, verdict in zip(rows, verdicts, strict=True)]
    decided = [row for row in rows if row["label"] is not None]
    same = sum(row["label"] == 1 for row in decided)
    notice(f"{len(decided)} pairs, {same} of them the same; {len(rows) - len(decided)} undecided")
    return decided


def read_pairs(path: Path) -> list[Row]:
    """Pairs of steps that someone else has labelled."""
    rows = []
    for record in read_table(path, _COLUMNS):
        cells = {name: text_of(record, cell(record, name, None, [name])) or "" for name in _COLUMNS}
        if missing := [name for name in _COLUMNS if not cells[name]]:
            raise InputError(f"{record.place}: it has nothing in the column `{missing[0]}`")
        label = _LABELS.get(cells["label"].lower(), cells["label"].replace(",", "."))
        if not re.fullmatch(r"(?i)\d*\.?\d+(e[-+]?\d+)?", label) or float(label) > 1:
            raise InputError(f"{record.place}: a label goes from 0 to 1, and is {label!r:.40}")
        rows.append({"a": cells["a"], "b": cells["b"], "label": float(label)})
    if not rows:
        raise InputError(f"{path} has no pairs")
    return rows


def sibling_pairs(tree: Tree, most: int) -> list[Pair]:
    """Up to `most` pairs of different steps from each expansion."""
    broods: dict[Node, dict[str, Node]] = defaultdict(dict)
    for node in tree.nodes:
        mergeable = not (node.finished or node.rollout) and node.length < tree.max_tokens
        if node.parent and mergeable and (text := node.step.text.strip()):
            broods[node.parent].setdefault(text, node)
    rng = random.Random(tree.root.key)
    pairs: list[Pair] = []
    for brood in broods.values():
        candidates = list(itertools.combinations(brood.values(), 2))
        pairs += rng.sample(candidates, min(most, len(candidates)))
    return pairs


def deltas(tree: Tree, pairs: Sequence[Pair], settings: PairSettings) -> Search[list[float]]:
    """Equation 4: how much swapping the two steps changes the probability of what follows.

    A continuation's probability is taken per token, as the exponential of its mean log-probability.
    """
    draws = []
    for node in dict.fromkeys(itertools.chain(*pairs)):
        room = tree.max_tokens - node.length
        room = min(room, tree.settings.step_tokens) if settings.horizon == "step" else room
        for number in range(settings.continuations):
            draws.append(Draw(node, keys.branch(~node.key, number), room, tree.sampling))
    continuations = defaultdict(list)
    for draw, steps in zip(draws, (yield Sample(draws, settings.horizon)), strict=True):
        continuations[draw.parent].append([token for step in steps for token in step.tokens])

    # A continuation of the shorter step is cut so that it also fits after the longer.
    wanted = [
        (node.tokens(), tokens[: tree.max_tokens - max(a.length, b.length)])
        for a, b in pairs
        for tokens in continuations[a] + continuations[b]
        for node in (a, b)
    ]
    chances = [math.exp(fmean(logprobs)) for logprobs in (yield Likelihood(wanted))]
    changes = [abs(one - other) for one, other in zip(chances[::2], chances[1::2], strict=True)]
    size = 2 * settings.continuations
    return [fmean(changes[start : start + size]) for start in range(0, len(changes), size)]


def consistency_label(delta: float, settings: PairSettings) -> float | None:
    if delta < settings.same_below:
        return 1.0
    return 0.0 if delta > settings.different_above else None


def _distinct(rows: Iterable[Row]) -> list[Row]:
    first: dict[frozenset[str], Row] = {}
    for row in rows:
        first.setdefault(frozenset([row["a"], row["b"]]), row)
    return list(first.values())
