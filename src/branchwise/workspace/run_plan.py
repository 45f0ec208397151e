"""Every run that the pipeline evaluates: `searches`, and those of each round and baseline."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.workspace import layout
from branchwise.workspace.params import Params, candidates
from branchwise.workspace.rounds import Home

START = Home()
_SHARED_BY_GREEDY = {"split", "only", "max_tokens", "finish_at_limit"}
_SHARED_BY_GREEDY |= {"thinking_budget", "least_thinking"}


class Evaluation(NamedTuple):
    folder: Path
    settings: dict[str, Any]  # of a SearchRun
    policy: Path = START.policy
    verifiers: Path = START.verifiers
    round: int = 0
    versus: str | None = None
    stands_for: str | None = None  # the split that its `file_budget` is meant for, if another


def evaluations(params: Params) -> dict[str, Evaluation]:
    """By name: that of a search, or OWNER/RUN."""
    plan = {}
    for name in params.searches:
        settings = params.search_settings(name)
        plan[name] = Evaluation(layout.RUNS / name, settings, versus=params.run(name).versus)
    search = plan[params.recommended].settings | {"save_trees": False}
    validation = search | {"split": "validation", "only": None, "seeds": None}
    shared = _SHARED_BY_GREEDY | params.ENGINE_KEYS
    greedy = {key: search[key] for key in search.keys() & shared} | {"method": "greedy"}

    def add(owner: str, reports: Path, runs: dict[str, tuple[Any, ...]]) -> None:
        for run, rest in runs.items():
            plan[f"{owner}/{run}"] = Evaluation(reports / owner / "runs" / run, *rest)

    for name in params.rounds:
        old, new, number = params.home_before(name), params.home(name), params.round_number(name)
        first, before = params.chain(name)[0], params.recommended
        runs: dict[str, tuple[Any, ...]] = {}
        if old == START:
            runs |= {"start-greedy": (greedy,), "start-validation": (validation,)}
        runs |= {
            "greedy": (greedy, new.policy, new.verifiers, number, f"{first}/start-greedy"),
            "search": (search, new.policy, new.verifiers, number, before),
            "validation": (validation, new.policy, new.verifiers, number),
        }
        if params.iteration.evaluate.cross and not params.recommends_probe:
            runs["old-policy"] = search, old.policy, new.verifiers, number, before
            runs["old-verifiers"] = search, new.policy, old.verifiers, number, before
        add(name, layout.ROUND_REPORTS, runs)

    plain = next((n for n, one in plan.items() if one.settings["method"] == "greedy"), None)
    for name in params.baselines:
        models = layout.BASELINES / name, START.verifiers, 0
        runs = {"greedy": (greedy, *models, plain), "search": (search, *models, params.recommended)}
        if params.recommends_probe:
            del runs["search"]
        add(name, layout.BASELINE_REPORTS, runs)
    return plan


def decided(params: Params, root: Path = Path()) -> Params:
    """With each `choose` settled, by its run or else for its first candidate, and calibrated."""
    searches = dict(params.searches)
    for name, entry in params.searches.items():
        file = root / layout.RUNS / name / "summary.json"
        summary = json.loads(file.read_bytes()) if file.is_file() else {}
        if rivals := candidates(entry):
            searches[name] = rivals.get(summary.get("chosen", "")) or next(iter(rivals.values()))
        if params.run(name).calibrate and (
            weights := summary.get("settings", {}).get("calibration")
        ):
            searches[name] = searches[name] | {"calibration": weights}
    return params.model_copy(update={"searches": searches})


def validation_scores(params: Params, root: Path = Path()) -> dict[str | None, float]:
    """Of the recommended search, by round that is evaluated. None stands for the first models."""
    scores: dict[str | None, float] = {}
    for name, evaluation in evaluations(params).items():
        owner, _, run = name.partition("/")
        summary = root / evaluation.folder / "summary.json"
        if run.endswith("validation") and summary.is_file():
            figures = json.loads(summary.read_bytes())
            score = figures["reward"] if figures["accuracy"] is None else figures["accuracy"]
            scores[owner if run == "validation" else None] = score
    return scores


def best_round(params: Params, root: Path = Path()) -> str | None:
    """A tie goes to the earlier round."""
    scores = validation_scores(params, root)
    return max(scores, key=scores.__getitem__, default=None)
