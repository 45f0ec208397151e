"""Every run that the pipeline evaluates: `searches`, and those of each rung, round and baseline."""

from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row, fingerprint, read_versioned
from branchwise.settings import unknown
from branchwise.solver.choosing import Showing, choose
from branchwise.solver.goals import Goal
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.rounds import Home
from branchwise.workspace.rungs import policy_of
from branchwise.workspace.sections import SearchRun, candidates, layered

START = Home()
ON_VALIDATION = {"split": "validation", "only": None, "seeds": None, "save_trees": False}
ALL_ANSWERS = {"least_confidence": 0}  # as a confidence is fitted on the unsure ones too
_SHARED_BY_GREEDY = {"max_tokens", "finish_at_limit"}
_SHARED_BY_GREEDY |= {"thinking_budget", "least_thinking", "json_schema"}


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
        run = params.run(name)
        policy = Path(run.policy) if run.policy else START.policy
        plan[name] = Evaluation(layout.RUNS / name, settings, policy, versus=run.versus)
    search = params.without_escalation(params.recommended, plan[params.recommended].settings)
    withholding = search | {"save_trees": False}
    search = withholding | (ALL_ANSWERS if search.get("least_confidence") else {})
    validation = search | ON_VALIDATION
    shared = _SHARED_BY_GREEDY | params.ENGINE_KEYS
    plainly = params.search if "thinking" in search else search  # whose limits suit the task
    greedy = {key: plainly[key] for key in plainly.keys() & shared} | {"method": "greedy"}
    greedy |= {key: search[key] for key in search.keys() & {"split", "only"}}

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
            "search": (withholding, new.policy, new.verifiers, number, before),
            "validation": (validation, new.policy, new.verifiers, number),
            "greedy-validation": (greedy | ON_VALIDATION, new.policy, new.verifiers, number),
        }
        if params.iteration.evaluate.cross and not params.recommends_probe:
            runs["old-policy"] = search, old.policy, new.verifiers, number, before
            runs["old-verifiers"] = search, new.policy, old.verifiers, number, before
        add(name, layout.ROUND_REPORTS, runs)

    plain = next((n for n, one in plan.items() if one.settings["method"] == "greedy"), None)
    for name in params.rungs:
        runs = {"greedy": (greedy, policy_of(name), START.verifiers, 0, plain)}
        add(name, layout.RUNG_REPORTS, runs)
    for name in params.baselines:
        models = layout.BASELINES / name, START.verifiers, 0
        runs = {"greedy": (greedy, *models, plain), "search": (search, *models, params.recommended)}
        if params.recommends_probe:
            del runs["search"]
        add(name, layout.BASELINE_REPORTS, runs)
    return plan


def evaluation_named(params: Params, name: str, round: str | None = None) -> Evaluation:
    """One of the runs. An entry of `searches` may take a round's models, also as ROUND/SEARCH."""
    plan, (owner, _, search) = evaluations(params), name.partition("/")
    if name not in plan and owner in params.rounds and search in params.searches:
        name, round = search, owner
    if name not in plan:
        raise InputError(unknown("search", name, plan))
    if not round:
        return plan[name]
    home = params.home(round)
    policy = plan[name].policy if params.run(name).policy else home.policy
    settings = params.without_escalation(name, plan[name].settings)
    return plan[name]._replace(settings=settings, policy=policy, verifiers=home.verifiers)


def choice_of(name: str, root: Path = Path()) -> Row:
    """What validation has said of an entry of `searches`, if it has run."""
    if (file := root / layout.choice_of(name)).is_file():
        return read_versioned(file, 1)
    # A workspace that awaits its upgrade has only the run's own record of that.
    summary = _summary(root / layout.RUNS / name)
    kept = {key: summary[key] for key in ("chosen", "choices", "validation") if key in summary}
    weights = summary.get("settings", {}).get("calibration")
    return kept | ({"calibration": weights} if weights else {})


def decided(params: Params, root: Path = Path()) -> Params:
    """With all that validation has said of each search."""
    searches = {
        name: settled(params, name, entry, choice_of(name, root))
        for name, entry in params.searches.items()
    }
    return params.model_copy(update={"searches": searches})


def settled(params: Params, name: str, entry: Row, choice: Row, is_tier: bool = False) -> Row:
    """Of the entry `name` or a part of it. A `choose` that has not run takes its first."""
    if rivals := candidates(entry):
        entry = rivals.get(choice.get("chosen", "")) or next(iter(rivals.values()))
        entry = {key: value for key, value in entry.items() if key != "least_auroc"}
    run = SearchRun.parse(layered(params.search, entry))
    if run.escalate:
        choices = choice.get("tiers", {})
        entry = entry | {
            "escalate": {
                tier: settled(params, name, own, choices.get(tier, {}), is_tier=True)
                for tier, own in params.tiers(name, entry).items()
            }
        }
    if run.is_fitted and "fitted" in choice:
        entry = without_goal(entry) | choice["fitted"]
    if (run.calibrate or is_tier) and "calibration" in choice:
        entry = entry | {"calibration": choice["calibration"]}
    return entry


def without_goal(settings: Row) -> Row:
    return {key: value for key, value in settings.items() if key not in Goal.model_fields}


def round_calibration(params: Params, round: str, root: Path = Path()) -> Any:
    run = evaluations(params)[f"{round}/search"]
    fitted = _summary(root / run.folder).get("settings", {}).get("calibration")
    return fitted or run.settings.get("calibration")


def _summary(folder: Path) -> Row:
    return read_versioned(file, 1) if (file := folder / "summary.json").is_file() else {}


def validation_scores(params: Params, root: Path = Path()) -> dict[str | None, float]:
    """Of the recommended search, by round that is evaluated. None stands for the first models."""
    scores: dict[str | None, float] = {}
    for name, evaluation in evaluations(params).items():
        owner, _, run = name.partition("/")
        is_its_search = run in ("validation", "start-validation")
        if is_its_search and (figures := _summary(root / evaluation.folder)):
            score = figures["reward"] if figures["accuracy"] is None else figures["accuracy"]
            scores[owner if run == "validation" else None] = score
    return scores


def best_round(params: Params, root: Path = Path()) -> str | None:
    """A tie goes to the earlier round."""
    scores = validation_scores(params, root)
    return choose({name: Showing(score) for name, score in scores.items()}) if scores else None


def run_of(root: Path) -> str | None:
    """The name of the pipeline's last run, which Weights & Biases has too."""
    return fingerprint(metrics)[:8] if (metrics := root / layout.METRICS).is_file() else None
