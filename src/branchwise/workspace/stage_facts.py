"""What branchwise knows of each built-in stage, beyond the files and settings in dvc.yaml.

It is a table, and no part of the stages' modules, so that reading it imports no torch.
"""

from collections.abc import Callable
from typing import NamedTuple

from branchwise.files import Row
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import evaluations
from branchwise.workspace.sections import candidates

ENGINE, SAMPLE = "branchwise.engine.build", {"method": "sample"}
SFT = "trl.trainer.sft_trainer"
CHECKS = "great_expectations"


class Facts(NamedTuple):
    """The functions take the settings, and the entry of the stage's `foreach`."""

    sharded: bool = False  # it keeps all its work in journals, so several processes can share it
    # Whether it runs a trainer, which several processes can share. None: it trains nothing at all.
    trains: Callable[[Params, str], object] | None = None
    grades: bool = True  # False: it takes solutions as they were labelled, whatever a grader says
    solvers: Callable[[Params, str], list[Row]] = lambda *_: []  # the settings of each one
    model: Callable[[Params, str], str | None] = lambda *_: None  # another that it loads
    borrowed: Callable[[Params, str], Row] = lambda *_: {}  # other entries that it reads, by name
    raw: Callable[[Params, str], str | None] = lambda *_: None  # a file in data/raw that it reads
    imports: tuple[str, ...] = ()  # that it makes only once it is under way


def _always(*_: object) -> bool:
    return True


def _rollouts(params: Params, _: str) -> list[Row]:
    return [params.rollouts.sampling | SAMPLE]


def _runs(params: Params, entry: str) -> list[Row]:
    plan = evaluations(params)
    runs = [plan[name].settings for name in plan if name.partition("/")[0] == entry]
    name = entry if entry in params.searches else params.recommended
    return [one for run in runs for one in params.plain_searches(name, run)]


def _tiers(params: Params, entry: str) -> Row:
    whole = params.search_settings(entry if entry in params.searches else params.recommended)
    rivals = candidates(whole)
    named = {tier for own in rivals.values() or [whole] for tier in own.get("escalate", ())}
    entries = (named & params.searches.keys()) - rivals.keys()
    return {tier: params.searches[tier] for tier in sorted(entries)}


_SEARCHING = Facts(sharded=True, solvers=_runs, borrowed=_tiers, imports=(ENGINE, "peft"))
_SAMPLING = Facts(sharded=True, grades=False, solvers=_rollouts, imports=(ENGINE,))
STAGES = {
    "trial": Facts(solvers=_rollouts, model=lambda p, _: p.base.model, imports=(ENGINE,)),
    "validate": Facts(grades=False, imports=(CHECKS,)),
    "base": Facts(
        grades=False, trains=lambda p, _: not p.base.model, model=lambda p, _: p.base.model
    ),
    "rung": Facts(
        trains=lambda *_: False,  # it also samples, in the same process
        solvers=lambda p, _: [p.finding_search, p.teaching_search | p.adapting.teacher],
        imports=(ENGINE, "peft"),
    ),
    "sft": Facts(
        grades=False, trains=lambda p, _: p.sft.epochs or p.sft.steps, imports=("peft", SFT)
    ),
    "reward_model": Facts(
        grades=False, trains=_always, model=lambda p, e: p.reward_models[e].model
    ),
    "rollouts": _SAMPLING,
    "pool": _SAMPLING,
    "label": Facts(sharded=True),
    "step_source": Facts(grades=False),
    "step_labels": Facts(
        sharded=True, solvers=lambda p, e: [p.step_labels[e].sampling | SAMPLE], imports=(ENGINE,)
    ),
    "verifier": Facts(grades=False, trains=lambda p, e: not p.is_probe(e), imports=("peft",)),
    "pairs": _SAMPLING._replace(
        solvers=lambda p, e: [p.pairs[e].search],
        model=lambda p, e: None if p.pairs[e].judge_url else p.pairs[e].judge,
    ),
    "embedder": Facts(
        grades=False,
        trains=_always,
        model=lambda p, e: p.embedders[e].model,
        raw=lambda p, e: p.embedders[e].tested_on,
    ),
    "choose": _SEARCHING,
    "search": _SEARCHING,
    "collect": Facts(sharded=True, solvers=lambda p, _: [p.collecting_search], imports=(CHECKS,)),
    "distil": Facts(grades=False, trains=_always, imports=(SFT,)),
    "reverify": Facts(grades=False, trains=lambda p, _: not all(map(p.is_probe, p.components))),
    "baseline": Facts(solvers=lambda p, e: [p.baselines[e].sampling | SAMPLE]),
}


def facts_of(script: str) -> Facts:
    return STAGES.get(script, Facts())
