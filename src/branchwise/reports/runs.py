"""A search run as it is stored: a row a problem and seed, optionally its trees, and a summary."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from branchwise.errors import InputError
from branchwise.files import Row, json_line, read_versioned, write_json, write_jsonl, write_text
from branchwise.reports.abstaining import abstaining
from branchwise.reports.curves import points_of, solved_by_rule
from branchwise.reports.statistics import accuracy_interval, mean_interval
from branchwise.reports.uncertainty import uncertainty_figures
from branchwise.rows import SolveRow, ballots_of
from branchwise.search.confidence import confidence
from branchwise.search.settings import SearchSettings
from branchwise.search.voting import parties, vote_weights
from branchwise.tasks.patterns import groups_of
from branchwise.tasks.samples import samples_of

FORMAT_VERSION = 1
RESULTS, TREES, SUMMARY = "results.jsonl", "trees.jsonl", "summary.json"
UNANSWERED = "unanswered-trees.jsonl"
A_MILLION = 1e6  # tokens, which a price is for
WRONG_SHOWN = 50  # in a report
CURVES = "curves.json"
_TOKEN_COUNTS = {
    "tokens": "sampled",
    "unique_tokens": "unique",
    "policy_forward": "policy_forward",
    "verifier_forward": "verifier_forward",
}


Entries = Mapping[int, Iterable[Row]]  # by seed, what a journal holds: `row`, `tree` and `seconds`


def save_run(
    folder: Path,
    about: Row,
    journals: Entries,
    equivalent: Callable[[str, str], bool],
    with_trees: bool,
    reward: Callable[[Sequence[SolveRow]], list[float]] | None = None,
) -> None:
    """Figures are means over problems and seeds. Those of accuracy leave out what is ungraded."""

    def entries() -> Iterable[tuple[int, Row]]:
        return ((seed, entry) for seed, journal in journals.items() for entry in journal)

    weights, tiers = about.get("settings", {}).get("calibration"), about.get("tiers")

    def row_of(seed: int, row: Any) -> Row:
        """A round's confidence is fitted only after its search."""
        if not (tiers or row.get("status") == "unsure"):
            row = {key: own for key, own in row.items() if key != "confidence"}
            row |= {"confidence": confidence(row, weights, equivalent)} if weights else {}
        return {**row, "seed": seed}

    rows: Iterable[Any] = (row_of(seed, entry["row"]) for seed, entry in entries())
    columns: dict[str, list[Any]] = defaultdict(list)
    abstention = abstaining(rows := [*rows]) if weights or tiers else {}
    spending = spending_of(rows, tiers) if tiers else {}
    if reward:
        columns["reward"] = reward(rows := list(rows))
        rows = (row | {"reward": own} for row, own in zip(rows, columns["reward"], strict=True))
    write_jsonl(folder / RESULTS, rows)
    trees = (entry["tree"] | {"seed": seed} for seed, entry in entries() if entry.get("tree"))
    if with_trees:
        write_jsonl(folder / TREES, trees)
    elif some := [*itertools.islice(trees, WRONG_SHOWN)]:
        write_jsonl(folder / UNANSWERED, some)

    asked = []
    for _, entry in entries():
        row: SolveRow = entry["row"]
        asked.append({"question": row["question"], "group": row.get("group")})
        if not reward:
            figures = {"accuracy": bool(row["correct"])}
            figures["coverage"] = any(one["correct"] for one in row["candidates"])
            for name, figure in [*figures.items(), ("precision", precision(row, equivalent))]:
                columns[name].append(np.nan if row["correct"] is None else figure)
        for name, count in _TOKEN_COUNTS.items():
            columns[name].append(entry["row"]["tokens"][count])
        columns["replayed_tokens"].append(entry.get("replayed", 0))
        columns["seconds"].append(entry["seconds"])
    problems, measure = len(asked) // len(journals), "reward" if reward else "accuracy"
    by_seed = np.reshape(np.array(columns[measure], dtype=float), (len(journals), problems))
    if (unknown := np.isnan(by_seed)).all():
        raise InputError("no problem of this run could be graded: none has a gold answer")
    summary = {"format_version": FORMAT_VERSION} | about | {"problems": problems}
    summary |= dict.fromkeys(["accuracy", "accuracy_low", "accuracy_high", "coverage", "precision"])
    summary |= {name: float(np.nanmean(values)) for name, values in columns.items()}
    summary["seconds"] *= problems
    summary["ungraded"] = int(unknown.sum())
    summary["by_seed"] = np.nanmean(by_seed, axis=1).tolist()
    known = ~unknown.all(axis=0)
    each, groups = (
        np.nanmean(by_seed[:, known], axis=0),
        np.array(groups_in(asked[:problems]))[known].tolist(),
    )
    summary[f"{measure}_low"], summary[f"{measure}_high"] = (
        mean_interval(each, groups)[1:] if reward else accuracy_interval(each, groups)
    )
    summary["similarity_degree"] = similarity_degree(entry["siblings"] for _, entry in entries())
    if doubt := uncertainty_figures(entry["row"] for _, entry in entries()):
        summary["uncertainty"] = doubt
    if price := about.get("price"):
        summary["cost"] = price * summary["tokens"] / A_MILLION
    write_json(folder / SUMMARY, summary | abstention | spending)


def spending_of(rows: Iterable[Row], tiers: Row) -> Row:
    """The `tiers`, each with the shares of the problems that it was asked and has answered."""
    rows, figures = [*rows], {}
    for name, tier in tiers.items():
        asked = [row["tiers"][name]["sampled"] for row in rows if name in row["tiers"]]
        own = [row for row in rows if row["tier"] == name and row["status"] == "ok"]
        figures[name] = tier | {"asked": len(asked) / len(rows), "answered": len(own) / len(rows)}
        figures[name]["tokens"] = sum(asked) / len(rows)
        verdicts = [row["correct"] for row in own if row["correct"] is not None]
        figures[name]["accuracy"] = fmean(verdicts) if verdicts else None
    costs = [one["price"] * one["tokens"] / A_MILLION for one in figures.values() if one["price"]]
    return {"tiers": figures} | ({"cost": sum(costs)} if costs else {})


def groups_in(rows: Sequence[Row]) -> list[int]:
    """Of solve rows: a number that the variants of one problem share."""
    return groups_of([row["question"] for row in rows], [row.get("group") or "" for row in rows])


def voting_curves(
    journals: Entries,
    equivalent: Callable[[str, str], bool],
    settings: SearchSettings,
    score_range: tuple[float, float],
) -> Row:
    """Of a run whose candidates are independent samples. Its seeds make one pool.

    A problem with an ungraded sample is left out of the `points`, and has None under `solved`.
    """
    asked, pools = [], []
    for entries in zip(*journals.values(), strict=True):
        asked.append({key: entries[0]["row"].get(key) for key in ("question", "group")})
        pools.append([sample for entry in entries for sample in samples_of(entry["row"])])
    kept = [at for at, own in enumerate(pools) if all(one.correct is not None for one in own)]
    if not (problems := [pools[at] for at in kept]):
        return {"format_version": FORMAT_VERSION, "points": [], "solved": {}}
    weigh = functools.partial(vote_weights, settings=settings, score_range=score_range)
    solved = solved_by_rule(problems, equivalent, weigh)
    points = points_of(solved, problems, groups_in([asked[at] for at in kept]))
    by_place = {r: dict(zip(kept, own.round(4).tolist(), strict=True)) for r, own in solved.items()}
    chances = {
        r: [own.get(at) for at in range(len(pools))] for r, own in by_place.items() if r != "pass"
    }
    return {"format_version": FORMAT_VERSION, "points": points, "solved": chances}


def save_curves(
    folder: Path,
    journals: Entries,
    equivalent: Callable[[str, str], bool],
    settings: SearchSettings,
    score_range: tuple[float, float],
) -> None:
    write_text(
        folder / CURVES, json_line(voting_curves(journals, equivalent, settings, score_range))
    )


def load_curves(folder: Path) -> list[Row]:
    file = folder / CURVES
    return read_versioned(file, FORMAT_VERSION)["points"] if file.is_file() else []


def load_solved(folder: Path) -> Row:
    """By rule, each problem's chance of a right answer with 1, 2, ... samples."""
    file = folder / CURVES
    return read_versioned(file, FORMAT_VERSION).get("solved", {}) if file.is_file() else {}


def load_summary(folder: Path) -> Row:
    return read_versioned(folder / SUMMARY, FORMAT_VERSION)


def precision(row: SolveRow, equivalent: Callable[[str, str], bool]) -> float:
    """UVM's: whether the plain majority is right. Answers that tie share the win.

    So the order of the candidates, which a verifier may have decided, does not matter.
    """
    votes = ballots_of(row)
    voters, joined = [one for one, _ in votes], parties([ballot for _, ballot in votes], equivalent)
    most = max((sizes := Counter(joined)).values(), default=0)
    winners = [one["correct"] for one, p in zip(voters, joined, strict=True) if sizes[p] == most]
    return fmean([one for one in winners if one is not None] or [0])


def similarity_degree(ratios: Iterable[float | None]) -> float | None:
    """Fetch's N / C, steps sampled a state kept, averaged over the problems that have a tree."""
    known = [ratio for ratio in ratios if ratio is not None]
    return fmean(known) if known else None
