"""How `hours` becomes sizes. The trial and the rungs write them into params.yaml."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from branchwise.files import Row, read_versioned
from branchwise.rows import SolveRow
from branchwise.search.methods.sample import SAMPLES
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.rungs import Rung, records
from branchwise.workspace.sections import SearchRun

STAGE_SECONDS = 1.5  # that DVC and a stage take to start, with nothing to do
LOADING_SECONDS, VLLM_SECONDS = 3, 40  # for a model to load
STAGES_BEFORE, STAGES_AFTER = 6, 8  # the rungs, without `choose`
VALIDATION_SHARE = 0.25  # of the time, for all that is sampled of the validation problems
ROLLOUT_SHARE = 0.12  # that is left for the verifier's training problems, at least
LEAST_VALIDATION, LEAST_TEST, LEAST_ROLLOUTS = 40, 500, 20  # problems
LEAST_CANDIDATES = 3
ROLLOUT_SAMPLES = range(6, 17)  # of a problem; more than the least only once all are sampled


class Splits(NamedTuple):
    """How many problems each has."""

    train: int
    validation: int


class Pace(NamedTuple):
    """The seconds that a problem takes: once for its question, and then for each sample."""

    question: float
    sample: float

    @classmethod
    def of(cls, rows: Sequence[SolveRow], seconds: float) -> Self:
        sampled = sum(row["tokens"]["sampled"] for row in rows)
        forwarded = max(sum(row["tokens"]["policy_forward"] for row in rows), sampled, 1)
        samples = max(sum(len(row["candidates"]) for row in rows), 1)
        rate = seconds / forwarded
        return cls(rate * (forwarded - sampled) / len(rows), rate * sampled / samples)

    def seconds(self, samples: Iterable[float]) -> float:
        """Of one problem, in runs that draw so many samples each."""
        return sum(self.question + count * self.sample for count in samples if count > 0)


def _validation_runs(params: Params) -> list[SearchRun]:
    """Those that are sure to run."""
    entries = (params.plain_searches(n, params.search_settings(n)) for n in params.searches)
    distinct = {repr(one): one for own in entries for one in own}
    return [run for run in map(SearchRun.parse, distinct.values()) if not run.least_auroc]


def _choosing_samples(params: Params) -> list[float]:
    """What the rollouts and the candidates draw of a validation problem. Votes share draws."""
    stored = SearchRun.parse(params.rollouts.sampling).temperature
    draws: dict[object, float] = {stored: params.rollouts.validation_samples}
    for number, run in enumerate(_validation_runs(params)):
        if run.method == "sample":
            draws[run.temperature] = max(draws.get(run.temperature, 0), run.n or SAMPLES)
        elif run.method != "greedy":  # which the rungs have drawn
            draws[str(number)] = run.beam * run.width
    return [*draws.values()]


def held_out_sizes(params: Params, pace: Pace) -> dict[str, int]:
    """The most problems of each split that the time pays for."""
    each = pace.seconds([*_choosing_samples(params), *[1] * (1 + len(params.rungs))])
    affordable = int(VALIDATION_SHARE * 3600 * params.hours / max(each, 1e-6))
    return {"validation": max(affordable, LEAST_VALIDATION), "test": max(affordable, LEAST_TEST)}


def spent(climbed: Mapping[str, Rung]) -> float:
    """The seconds of the trial, and of those among these rungs that have run."""
    trials = (read_versioned(file, 1) for file in layout.TRIALS.glob("*.json"))
    return float(sum(one.get("took", 0) for one in [*trials, *records(climbed).values()]))


def _seconds_left(params: Params, spent: float, rungs_to_come: int) -> float:
    """For sampling and training."""
    stages = STAGES_BEFORE + len(params.rungs) + STAGES_AFTER + len(params.searches)
    loadings = 3 + len(params.searches) + rungs_to_come
    loading = VLLM_SECONDS if params.rollouts.sampling.get("backend") == "vllm" else LOADING_SECONDS
    return 3600 * params.hours - spent - STAGE_SECONDS * stages - loading * loadings


def rollouts_are_open(params: Params) -> bool:
    """Whether the time has yet to set one of their sizes."""
    return params.rollouts.problems is None or len(_rollout_samples(params)) > 1


def _rollout_samples(params: Params) -> Sequence[int]:
    """Those that the time may pick from."""
    is_set = "samples" in params.rollouts.model_fields_set
    return [params.rollouts.samples] if is_set else ROLLOUT_SAMPLES


def rung_seconds(params: Params, name: str, spent: float, pace: Pace, splits: Splits) -> float:
    """What a rung leaves unused passes to those after it."""
    shares = [rung.share for rung in params.rungs.values()][[*params.rungs].index(name) :]
    whole = 3600 * params.hours
    choosing = splits.validation * pace.seconds(_choosing_samples(params))
    rollouts = splits.train * pace.seconds([min(_rollout_samples(params))])
    reserved = min(choosing, VALIDATION_SHARE * whole) + min(rollouts, ROLLOUT_SHARE * whole)
    left = _seconds_left(params, spent, len(shares)) - reserved
    return max(left, 0) * shares[0] / sum(shares)


def after_rungs(params: Params, spent: float, pace: Pace, splits: Splits) -> Row:
    """The changes to params.yaml with which the verifier and the choice fit the time left.

    The last candidates of the recommended search go first, and then samples of validation.
    """
    changes: Row = {}
    name, sizes = params.recommended, _rollout_samples(params)

    def affordable(params: Params, samples: int = min(sizes)) -> int:
        choosing = splits.validation * pace.seconds(_choosing_samples(params))
        left = _seconds_left(params, spent, 0) - choosing
        return int(left / max(pace.seconds([samples]), 1e-6))

    rivals = dict(params.searches[name].get("choose", {}))
    while affordable(params) < LEAST_ROLLOUTS and len(rivals) > LEAST_CANDIDATES:
        rivals.popitem()
        searches = params.searches | {name: params.searches[name] | {"choose": rivals}}
        params = params.model_copy(update={"searches": searches})
        votes = [run.n or SAMPLES for run in _validation_runs(params) if run.method == "sample"]
        samples = min(max(votes, default=1), params.rollouts.validation_samples)
        rollouts = params.rollouts.model_copy(update={"validation_samples": samples})
        params = params.model_copy(update={"rollouts": rollouts})
        changes = {f"searches.{name}.choose": rivals, "rollouts.validation_samples": samples}
    wanted = min(params.rollouts.problems or splits.train, splits.train)
    samples = max((n for n in sizes if affordable(params, n) >= wanted), default=min(sizes))
    problems = params.rollouts.problems or max(affordable(params, samples), LEAST_ROLLOUTS)
    return changes | {"rollouts.problems": problems, "rollouts.samples": samples}
