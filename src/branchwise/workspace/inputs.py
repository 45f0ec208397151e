"""What a stage depends on: the one answer, for DVC, for resuming and for lineage.

dvc.yaml names a stage's files and settings. The rest is what DVC cannot see: the code that the
stage can reach, the models that it names outside the workspace, and the libraries that decide a
label. The stage `inputs` writes that into a small file for each stage, and DVC depends on those.
"""

import functools
import re
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.engine.settings import backend_named
from branchwise.files import Row, fingerprint, read_versioned, write_json
from branchwise.models.revisions import model_version
from branchwise.settings import Harmless, Settings
from branchwise.solver.settings import SolverSettings
from branchwise.sources import UNFOLLOWED, code_hashes
from branchwise.tasks.registry import GRADING_CODE, code_of_task
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import Stage
from branchwise.workspace.params import Params, read_yaml
from branchwise.workspace.sections import SearchRun
from branchwise.workspace.stage_facts import facts_of

FORMAT_VERSION = 1
_HARMLESS = SolverSettings.marked(Harmless)
LABELLING_LIBRARIES = {
    "branchwise.tasks.grading.symbolic_worker": ("math-verify", "latex2sympy2-extended", "sympy"),
    "branchwise.tasks.gym": ("reasoning-gym",),
}


class Inputs(NamedTuple):
    files: dict[str, str]  # hashes, by path
    settings: Row  # by dotted key
    unseen: Row  # `code`, `libraries` and `models`

    @property
    def key(self) -> str:
        """The name of a stage's progress. Its second part changes with branchwise's own code."""
        others = fingerprint(
            self.files, _without_harmless(self.settings), apart_from_us(self.unseen)
        )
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


def unseen_inputs(stage: Stage, params: Params, root: Path = Path(), whole: bool = True) -> Row:
    """`whole` is as for `code_hashes`."""
    facts = facts_of(stage.script)
    solvers = [SearchRun.parse(settings) for settings in facts.solvers(params, stage.entry)]
    grades = facts.grades or any(one.early_stop != "none" or one.exits_thinking for one in solvers)
    roots = [*stage.code, *_settings_classes(stage.params)]
    roots += [name for solver in solvers for name in solver.code]
    roots += UNFOLLOWED if solvers else ()  # its methods put a solver's settings together
    if solvers or "task" in stage.params:
        roots += code_of_task(params.task, params.data.splits, with_grader=grades)
    code = code_hashes(roots, root, without=() if grades else GRADING_CODE, whole=whole)
    libraries = [name for module in code for name in LABELLING_LIBRARIES.get(module, ())]
    stored = stored_inputs(stage, root) or {}
    earlier, served = stored.get("models", {}), _served_models(solvers, stored.get("served"))
    optional: Row = {
        "served": served,
        "entries": _without_harmless(facts.borrowed(params, stage.entry)),
    }
    if raw := facts.raw(params, stage.entry):  # as with a model, one that is not here is unchanged
        file = root / layout.RAW / raw
        optional["file"] = fingerprint(file) if file.is_file() else stored.get("file")
    return {key: value for key, value in optional.items() if value} | {
        "format_version": FORMAT_VERSION,
        # A model that is out of reach, as in a colleague's clone, counts as unchanged.
        "models": {
            name: model_version(name, root, root / layout.HASHES) or earlier.get(name)
            for name in sorted({*_outside_models(stage, params, solvers)})
        },
        "libraries": {name: _version(name) for name in libraries},
        "code": code,
    }


def _outside_models(stage: Stage, params: Params, solvers: Sequence[SearchRun]) -> list[str]:
    names = [facts_of(stage.script).model(params, stage.entry)]
    # The Hub must not hear of what is only a server's name for a model.
    names += [one.policy for one in solvers if one.policy and one.is_model(one.policy)]
    names += [name for solver in solvers for name in solver.models]
    if "reward" in stage.params:
        names.append(params.reward.model)
    entries = {*params.verifiers, *params.heads, *params.embedders, *params.reward_models}
    return [name for name in names if name and name not in entries and not layout.is_output(name)]


def _served_models(solvers: Iterable[SolverSettings], earlier: list[str] | None) -> list[str]:
    """What the servers say that they have. One that is down counts as unchanged."""
    try:
        servers = (one for one in solvers if getattr(one, "urls", ()))
        found = [_served(one.backend, one.host_options.model_dump_json()) for one in servers]
    except OSError:
        return earlier or []
    return sorted({*found})


@functools.cache
def _served(backend: str, options: str) -> str:
    host: Any = backend_named(backend)
    own = host.Options.model_validate_json(options)
    return fingerprint(host.identity("", own.model_copy(update={"retries": 0, "timeout": 10})))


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


def _without_harmless(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {
        key: _without_harmless(value) for key, value in settings.items() if key not in _HARMLESS
    }
