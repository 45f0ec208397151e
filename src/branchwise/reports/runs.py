"""A search run as it is stored: a row a problem and seed, optionally its trees, and a summary."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from branchwise.files import Row, json_line, read_versioned, write_json, write_jsonl, write_text
from branchwise.journal import Journal
from branchwise.reports.abstaining import abstaining
from branchwise.reports.curves import points_of, solved_by_rule
from branchwise.reports.statistics import mean_interval, wilson_interval
from branchwise.reports.uncertainty import uncertainty_figures
from branchwise.search.confidence import confidence
from branchwise.search.settings import SearchSettings
from branchwise.search.voting import parties, vote_weights
from branchwise.tasks.samples import samples_of

FORMAT_VERSION = 1
RESULTS, TREES, SUMMARY = "results.jsonl", "trees.jsonl", "summary.json"
CURVES = "curves.json"
_TOKEN_COUNTS = {
    "tokens": "sampled",
    "unique_tokens": "unique",
    "policy_forward": "policy_forward",
    "verifier_forward": "verifier_forward",
}


def save_run(
    folder: Path,
    about: Row,
    journals: Mapping[int, Journal],
    equivalent: Callable[[str, str], bool],
    with_trees: bool,
    reward: Callable[[Sequence[Row]], list[float]] | None = None,
) -> None:
    """`journals` are by seed. Figures are means over problems and seeds."""

    def entries() -> Iterable[tuple[int, Row]]:
        return ((seed, entry) for seed, journal in journals.items() for entry in journal)

    rows: Iterable[Row] = (entry["row"] | {"seed": seed} for seed, entry in entries())
    columns, abstention = defaultdict(list), {}
    if weights := about.get("settings", {}).get("calibration"):
        rows = [row | {"confidence": confidence(row, weights, equivalent)} for row in rows]
        abstention = abstaining([r["confidence"] for r in rows], [bool(r["correct"]) for r in rows])
    if reward:
        columns["reward"] = reward(rows := list(rows))
        rows = (row | {"reward": own} for row, own in zip(rows, columns["reward"], strict=True))
    write_jsonl(folder / RESULTS, rows)
    if with_trees:
        write_jsonl(folder / TREES, (entry["tree"] | {"seed": seed} for seed, entry in entries()))

    for _, entry in entries():
        row = entry["row"]
        if not reward:
            columns["accuracy"].append(bool(row["correct"]))
            columns["coverage"].append(any(one["correct"] for one in row["candidates"]))
            columns["precision"].append(majority_is_correct(row["candidates"], equivalent))
        for name, count in _TOKEN_COUNTS.items():
            columns[name].append(row["tokens"][count])
        columns["replayed_tokens"].append(entry.get("replayed", 0))
        columns["seconds"].append(entry["seconds"])
    problems = len(columns["tokens"]) // len(journals)
    summary = {"format_version": FORMAT_VERSION} | about | {"problems": problems}
    summary |= dict.fromkeys(["accuracy", "accuracy_low", "accuracy_high", "coverage", "precision"])
    summary |= {name: fmean(values) for name, values in columns.items()}
    summary["seconds"] *= problems
    measure = "reward" if reward else "accuracy"
    by_seed = np.reshape(columns[measure], (len(journals), problems))
    summary["by_seed"] = by_seed.mean(axis=1).tolist()
    summary[f"{measure}_low"], summary[f"{measure}_high"] = (
        mean_interval(by_seed.mean(axis=0))[1:]
        if reward
        else wilson_interval(summary["accuracy"], problems)
    )
    summary["similarity_degree"] = similarity_degree(entry["siblings"] for _, entry in entries())
    if doubt := uncertainty_figures(entry["row"] for _, entry in entries()):
        summary["uncertainty"] = doubt
    write_json(folder / SUMMARY, summary | abstention)


def save_curves(
    folder: Path,
    journals: Mapping[int, Journal],
    equivalent: Callable[[str, str], bool],
    settings: SearchSettings,
    score_range: tuple[float, float],
) -> None:
    """Of a run whose candidates are independent samples. Its seeds make one pool."""
    problems = [
        [sample for entry in entries for sample in samples_of(entry["row"])]
        for entries in zip(*journals.values(), strict=True)
    ]
    weigh = functools.partial(vote_weights, settings=settings, score_range=score_range)
    solved = solved_by_rule(problems, equivalent, weigh)
    chances = {rule: own.round(4).tolist() for rule, own in solved.items() if rule != "pass"}
    stored = {"format_version": FORMAT_VERSION, "points": points_of(solved, problems)}
    write_text(folder / CURVES, json_line(stored | {"solved": chances}))


def load_curves(folder: Path) -> list[Row]:
    file = folder / CURVES
    return read_versioned(file, FORMAT_VERSION)["points"] if file.is_file() else []


def load_solved(folder: Path) -> Row:
    """By rule, each problem's chance of a right answer with 1, 2, ... samples."""
    file = folder / CURVES
    return read_versioned(file, FORMAT_VERSION).get("solved", {}) if file.is_file() else {}


def load_summary(folder: Path) -> Row:
    return read_versioned(folder / SUMMARY, FORMAT_VERSION)


def majority_is_correct(candidates: Sequence[Row], equivalent: Callable[[str, str], bool]) -> bool:
    """UVM's precision: whether the plain majority is right. A tie goes to the earlier answer."""
    voters = [one for one in candidates if one["answer"] is not None]
    joined = parties([one["answer"] for one in voters], equivalent)
    return bool(voters and voters[joined.index(Counter(joined).most_common(1)[0][0])]["correct"])


def similarity_degree(ratios: Iterable[float | None]) -> float | None:
    """Fetch's N / C, steps sampled a state kept, averaged over the problems that have a tree."""
    known = [ratio for ratio in ratios if ratio is not None]
    return fmean(known) if known else None
