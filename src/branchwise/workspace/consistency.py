"""The checks on params.yaml that span its sections."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from branchwise.engine.backend import Backend
from branchwise.engine.model_settings import POLICY_STATES, PROMPTED
from branchwise.engine.settings import backend_named
from branchwise.errors import InputError
from branchwise.settings import unknown
from branchwise.solver.goals import Goal
from branchwise.solver.settings import SolverSettings
from branchwise.tasks.registry import load_task
from branchwise.workspace import layout
from branchwise.workspace.rounds import overridden
from branchwise.workspace.sections import SearchRun, Sections, candidates

_OF_A_CANDIDATE = {
    "escalate",
    "thinking",
    "price",
    "least_auroc",
    *Goal.model_fields,
}  # beyond a solver's keys


def check(params: Sections) -> None:
    if load_task(params.task).checkable == bool(params.reward.model):
        raise ValueError("reward.model and a task without answers (alignment) go together")
    if params.reward.model and any(not entry.file for entry in params.step_labels.values()):
        raise ValueError("step_labels from rollouts need a task with answers")
    _refer("recommended", "search", params.recommended, params.searches)
    _refer("gate.split", "split", params.gate.split, params.data.splits)
    if params.trials and (params.reward.model or not params.base.model):
        raise ValueError("trials need a pretrained base.model, and a task with answers")
    for split in params.pools:
        _refer("pools", "held-out split", split, params.data.splits - {"train"})
    _check_iteration(params)
    _check_rungs(params)
    if both := params.verifiers.keys() & (params.heads.keys() | {PROMPTED}):
        raise ValueError(f"verifiers.{min(both)}: that name is taken")
    for name, verifier in params.verifiers.items():
        _refer(f"verifiers.{name}", "step_labels entry", verifier.step_labels, params.step_labels)
        if params.learns_forced(name) and not verifier.is_probe:
            raise ValueError(f"verifiers.{name}: forced answers are learned with backbone: policy")
    for name, head in params.heads.items():
        _refer(f"heads.{name}", "verifier", head.verifier, params.verifiers)
    for name, embedder in params.embedders.items():
        _refer(f"embedders.{name}", "pairs entry", embedder.pairs, params.pairs)

    samplers: dict[str, Any] = {"rollouts": params.rollouts}
    samplers |= {f"step_labels.{name}": entry for name, entry in params.step_labels.items()}
    samplers |= {f"baselines.{name}": entry for name, entry in params.baselines.items()}
    for key, sampler in samplers.items():
        SolverSettings.parse(sampler.sampling, f"{key}.sampling")
        # A step whose rollouts a budget had cut off would be labelled wrong.
        unpaid = {"budget"} if key.startswith("step_labels") else set()
        if fixed := sampler.sampling.keys() & {"method", "n", "verifier", *unpaid}:
            raise ValueError(f"{key}.sampling: {min(fixed)} cannot be set here")
    for name, pairs in params.pairs.items():
        key = f"pairs.{name}.search"
        _check_solver(params, key, SolverSettings.parse(pairs.search, key))
    SearchRun.parse(params.search, "search")
    for name in params.searches:
        run = params.run(name)
        _refer(f"searches.{name}", "split", run.split, params.data.splits)
        _refer(f"searches.{name}.versus", "search", run.versus, params.searches)
        _check_search(params, name)
    _check_remote(params)


def _check_search(params: Sections, name: str) -> None:
    run, whole = params.run(name), params.search_settings(name)
    has_policy = params.without_escalation(name, whole).get("policy")
    if has_policy and name == params.recommended and (params.rounds or params.baselines):
        raise ValueError(f"searches.{name}.policy: rounds and baselines run it with their own")
    rivals = {f"searches.{name}.choose.{rival}": own for rival, own in candidates(whole).items()}
    for key, given in zip(rivals, run.choose.values(), strict=True):
        changes = {key: value for key, value in given.items() if key not in _OF_A_CANDIDATE}
        SolverSettings.parse({"method": rivals[key]["method"]} | changes, key)
    for key, settings in (rivals or {f"searches.{name}": whole}).items():
        own = SearchRun.parse(settings, key)
        if own.wanted and params.reward.model:
            raise ValueError(f"{key}: {min(own.wanted)} needs a task with answers")
        if own.wanted:
            with _blamed_on(key):
                own.check_goal(own, bool(own.escalate))
        if own.least_confidence and not (own.calibrate or own.calibration or own.escalate):
            raise ValueError(f"{key}: least_confidence needs calibrate: true")
        if own.least_auroc and not (own.trained_verifiers and key != next(iter(rivals), key)):
            raise ValueError(
                f"{key}: least_auroc is for a candidate with a trained verifier, and not the first"
            )
        if own.escalate:
            _check_tiers(params, f"{key}.escalate", own, params.tiers(name, settings))
        else:
            _check_solver(params, key, own)


def _check_tiers(params: Sections, key: str, run: SearchRun, tiers: dict[str, Any]) -> None:
    if params.reward.model or len(tiers) < 2 or len(tiers) < len(run.escalate):
        raise ValueError(f"{key}: it needs two or more different searches, and a task with answers")
    if len(run.escalate_below) not in (0, len(tiers) - 1):
        raise ValueError(f"{key}_below: it has a threshold for each tier but the last")
    if len({"price" in one for one in tiers.values()}) > 1:
        raise ValueError(f"{key}: give every tier a price, or none")
    for tier, settings in tiers.items():
        for own in map(SearchRun.parse, candidates(settings).values() or [settings]):
            if own.escalate or own.shares_budget:
                raise ValueError(f"{key}: the tier '{tier}' cannot have escalate or file_budget")
            is_single = own.method == "greedy" or own.n == 1
            if is_single and not own.has_verifier and tier != [*tiers][-1]:
                raise ValueError(
                    f"{key}: the tier '{tier}' has one solution, and so needs a verifier to say "
                    "how sure it is, such as a probe or self-certainty"
                )
            _check_solver(params, f"{key}.{tier}", own)


def _check_remote(params: Sections) -> None:
    """A server has one policy, and would pass it off as each of several."""
    fine_tunes = params.sft.epochs or params.sft.steps
    several = {
        "iteration.collect.search": params.rounds and params.collecting_search,
        f"searches.{params.recommended}": (params.rounds or params.baselines)
        and params.without_escalation(
            params.recommended, params.search_settings(params.recommended)
        ),
        "rollouts.sampling": fine_tunes and params.sft.checkpoints > 1 and params.rollouts.sampling,
    }
    for key, settings in several.items():
        if settings and not _host(settings).loads_weights:
            raise ValueError(f"{key}: a server would not have each policy that this is run with")


def _host(settings: dict[str, Any]) -> type[Backend]:
    return backend_named(settings.get("backend", "torch"))


def _check_iteration(params: Sections) -> None:
    names = [*params.searches, *params.rounds, *params.baselines, *params.rungs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"'{twice[0]}' names more than one search, round, baseline or rung")
    earlier = ["."]
    for name, entry in params.rounds.items():
        _refer(f"rounds.{name}.after", "earlier round", entry.after, earlier)
        earlier.append(params.home(name).root.as_posix())
    for name, baseline in params.baselines.items():
        _refer(f"baselines.{name}.critic", "verifier", baseline.critic, params.components)
        if params.is_probe(baseline.critic):
            raise ValueError(f"baselines.{name}.critic: a probe has no backbone to train")
        if not baseline.distils and not _host(baseline.sampling).has_states:
            raise ValueError(f"baselines.{name}: {baseline.method} samples on the torch back end")
    if params.reward.model and params.iteration.collect.enough:
        raise ValueError("iteration.collect.enough counts right solutions, so it needs answers")
    distilling = overridden(params.sft, params.iteration.distil)
    distils = params.rounds or any(one.distils for one in params.baselines.values())
    if distils and not (distilling.epochs or distilling.steps):
        raise ValueError("iteration.distil: set epochs or steps, as sft has none")
    if params.rounds:
        key = "iteration.collect.search"
        _check_solver(params, key, SolverSettings.parse(params.collecting_search, key))
        for verifier in params.verifiers.values():
            overridden(verifier, params.iteration.reverify)


def _check_rungs(params: Sections) -> None:
    if not params.rungs:
        return
    if params.reward.model or not params.base.model:
        raise ValueError("rungs need a pretrained base.model, and a task with answers")
    before = layout.BASE
    for name, rung in params.rungs.items():
        if rung.after != before.as_posix():
            raise ValueError(f"rungs.{name}.after: it has to be {before.as_posix()}")
        before = layout.RUNGS / name
    if params.adapting.teacher and not isinstance(params.adapting.teacher.get("policy"), str):
        raise ValueError("adapting.teacher: name its model as `policy`")
    if not _host(params.finding_search).loads_weights:
        raise ValueError("rollouts.sampling: a server would not have the models that rungs train")
    searches = {"search": params.finding_search, "teacher": params.teaching_search}
    for key, search in searches.items():
        settings = SolverSettings.parse(search, f"adapting.{key}")
        if settings.trained_verifiers:
            raise ValueError(f"adapting.{key}: verifiers are trained only after the rungs")
        _check_solver(params, f"adapting.{key}", settings)


def _check_solver(params: Sections, key: str, settings: SolverSettings) -> None:
    for verifier in settings.trained_verifiers:
        _refer(key, "verifier", verifier, params.components)
    if settings.embedder and "/" not in settings.embedder and settings.embedder != POLICY_STATES:
        _refer(key, "embedder", settings.embedder, params.embedders)
    with _blamed_on(key):
        settings.check(params.components)


@contextmanager
def _blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ValueError(f"{key}: {error}") from None


def _refer(key: str, kind: str, name: str | None, known: Any) -> None:
    if name is not None and name not in known:
        raise ValueError(f"{key}: {unknown(kind, name, known)}")
