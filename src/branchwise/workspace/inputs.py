"""What a stage depends on: the one answer, for DVC, for resuming and for lineage.

dvc.yaml names a stage's files and settings. The rest is what DVC cannot see: the code that the
stage can reach, the models that it names outside the workspace, and the libraries that decide a
label. The stage `inputs` writes that into a small file for each stage, and DVC depends on those.
"""

import functools
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.files import Row, fingerprint, read_versioned, write_json
from branchwise.models.revisions import model_version
from branchwise.settings import Settings
from branchwise.solver.settings import SolverSettings
from branchwise.sources import UNFOLLOWED, code_hashes
from branchwise.tasks.registry import GRADING_CODE, code_of_task
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import Stage
from branchwise.workspace.params import Params, SearchRun, candidates, read_yaml
from branchwise.workspace.run_plan import evaluations

FORMAT_VERSION = 1
# These take solutions as they come, or as they were labelled, whatever a grader would say now.
NOT_GRADING = {"base", "sft", "rollouts", "pool", "pairs", "verifier", "reverify", "embedder"}
NOT_GRADING |= {"distil", "reward_model", "validate", "step_source"}
LABELLING_LIBRARIES = {
    "branchwise.tasks.grading.symbolic_worker": ("math-verify", "latex2sympy2-extended", "sympy"),
    "branchwise.tasks.gym": ("reasoning-gym",),
}
# How fast the models run. After a lack of memory, say, these may change and work still resumes.
PACE_KEYS = {
    "free_rows",
    "keep_draws",
    "batch",
    "cache_mb",
    "memory_share",
    "concurrency",
    "timeout",
    "retries",
    "urls",
}


class Inputs(NamedTuple):
    files: dict[str, str]  # hashes, by path
    settings: Row  # by dotted key
    unseen: Row  # `code`, `libraries` and `models`

    @property
    def key(self) -> str:
        """In two parts, of which only the second changes with branchwise itself."""
        others = fingerprint(self.files, _without_pace(self.settings), apart_from_us(self.unseen))
        return f"{others}-{fingerprint(self.unseen['code'])[:8]}"


def inputs_of(stage: Stage, params: Params, root: Path = Path()) -> Inputs:
    raw = read_yaml(root / layout.PARAMS)
    paths = [path for path in sorted(stage.deps) if not Path(path).is_relative_to(layout.INPUTS)]
    return Inputs(
        {path: fingerprint(root / path, memo=root / layout.HASHES) for path in paths},
        {key: functools.reduce(dict.get, key.split("."), raw) for key in sorted(stage.params)},
        unseen_inputs(stage, params, root),
    )


def write_inputs(stages: Iterable[Stage], params: Params, root: Path = Path()) -> list[Path]:
    """The files of those stages that depend on one."""
    written = []
    for stage in stages:
        if (path := layout.inputs_of(stage.name)).as_posix() in stage.deps:
            write_json(root / path, unseen_inputs(stage, params, root))
            written.append(root / path)
    return written


def stored_inputs(stage: Stage, root: Path) -> Row | None:
    path = root / layout.inputs_of(stage.name)
    return read_versioned(path, FORMAT_VERSION) if path.is_file() else None


def apart_from_us(unseen: Row) -> Row:
    """Without the code of branchwise itself."""
    ours = re.compile(r"branchwise(\.|$)")
    return unseen | {"code": {k: v for k, v in unseen["code"].items() if not ours.match(k)}}


def unseen_inputs(stage: Stage, params: Params, root: Path = Path()) -> Row:
    solvers = [SearchRun.parse(settings) for settings in _searches(stage, params)]
    grades = stage.script not in NOT_GRADING or any(one.early_stop != "none" for one in solvers)
    roots = [*stage.code, *_settings_classes(stage.params)]
    roots += [name for solver in solvers for name in solver.code]
    roots += UNFOLLOWED if solvers else ()  # its methods put a solver's settings together
    if solvers or "task" in stage.params:
        roots += code_of_task(params.task, params.data.splits, with_grader=grades)
    code = code_hashes(roots, root, without=() if grades else GRADING_CODE)
    libraries = [name for module in code for name in LABELLING_LIBRARIES.get(module, ())]
    earlier = (stored_inputs(stage, root) or {}).get("models", {})
    return {
        "format_version": FORMAT_VERSION,
        # A model that is out of reach, as in a colleague's clone, counts as unchanged.
        "models": {
            name: model_version(name, root, root / layout.HASHES) or earlier.get(name)
            for name in sorted({*_outside_models(stage, params, solvers)})
        },
        "libraries": {name: _version(name) for name in libraries},
        "code": code,
    }


def _searches(stage: Stage, params: Params) -> list[Row]:
    """The settings of each solver that the stage builds."""
    entry, sample = stage.entry, {"method": "sample"}
    match stage.script:
        case "trial" | "rollouts" | "pool":
            return [params.rollouts.sampling | sample]
        case "step_labels":
            return [params.step_labels[entry].sampling | sample]
        case "baseline":
            return [params.baselines[entry].sampling | sample]
        case "pairs":
            return [params.pairs[entry].search]
        case "collect":
            return [params.collecting_search]
        case "search":
            plan = evaluations(params)
            runs = [plan[name].settings for name in plan if name.partition("/")[0] == entry]
            return [one for run in runs for one in candidates(run).values() or [run]]
    return []


def _outside_models(stage: Stage, params: Params, solvers: Iterable[SolverSettings]) -> list[str]:
    names: list[str | None] = [name for solver in solvers for name in solver.models]
    match stage.script:
        case "base" | "trial":
            names.append(params.base.model)
        case "reward_model":
            names.append(params.reward_models[stage.entry].model)
        case "embedder":
            names.append(params.embedders[stage.entry].model)
        case "pairs" if not params.pairs[stage.entry].judge_url:
            names.append(params.pairs[stage.entry].judge)
    if "reward" in stage.params:
        names.append(params.reward.model)
    entries = {*params.verifiers, *params.heads, *params.embedders, *params.reward_models}
    return [name for name in names if name and name not in entries and not layout.is_output(name)]


def _settings_classes(keys: Iterable[str]) -> Iterator[str]:
    """Their defaults are as much an input as what params.yaml sets."""
    for section in {key.partition(".")[0] for key in keys} & Params.model_fields.keys():
        annotation = Params.model_fields[section].annotation
        for kind in (annotation, *typing.get_args(annotation)):
            if not typing.get_args(kind) and isinstance(kind, type) and issubclass(kind, Settings):
                yield f"{kind.__module__}:{kind.__name__}"


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _without_pace(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {key: _without_pace(value) for key, value in settings.items() if key not in PACE_KEYS}
