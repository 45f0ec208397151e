"""The one answer to whether two pieces of work are the same.

Everything counts, unless a setting is declared Harmless. A word that means different things on
different machines, such as `auto`, counts as what it comes to.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from branchwise.engine.model_settings import OfScores
from branchwise.engine.settings import BACKENDS, EngineSettings
from branchwise.files import fingerprint, json_line
from branchwise.models.revisions import model_version, weights_version
from branchwise.settings import Harmless
from branchwise.solver.settings import SolverSettings
from branchwise.sources import code_hashes
from branchwise.tasks.format import StepFormat
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task

# The rest of a step format only makes the prompt, which is part of each draw's key.
_POSING = {"prompt", "system", "examples", "shots"}


def sampler_identity(policy: str, format: StepFormat, settings: SolverSettings) -> str:
    """Of the model that draws, as it runs here. With a draw's key, it decides the draw."""
    from branchwise.engine.build import precision
    from branchwise.models.loading import adapter_chain

    host, memo = settings.host, _memo(settings)
    unread = EngineSettings.marked(Harmless) | EngineSettings.marked(OfScores) | {"dtype"}
    parts = adapter_chain(policy) if settings.is_model(policy) else []
    return fingerprint(
        [weights_version(str(part), memo) for part in parts] or policy,
        precision(policy, settings.trained_verifiers, settings) if host.loads_weights else None,
        host.identity(policy, settings.host_options),
        settings.model_dump(include=EngineSettings.model_fields.keys() - unread),
        format.model_dump(exclude=_POSING if host.takes_tokens else None),
    )


def sampling_code(settings: SolverSettings) -> str:
    """The code that makes draws. A pipeline's outputs leave it out, as DVC watches it for them."""
    backend = BACKENDS.get(settings.backend, settings.backend)
    return fingerprint(_engine_code(), code_hashes([backend]))


@functools.cache
def _engine_code() -> dict[str, str]:
    return code_hashes(["branchwise.engine.build:load_engine"])


def run_identity(
    sampler: str,
    settings: SolverSettings,
    task: Task,
    seed: int,
    problems: Sequence[Problem],
    *more: Any,
) -> str:
    """Of all that the results on `problems` depend on. `sampler` is the sampler's identity."""
    from branchwise.models.loading import pick_device, pick_dtype

    grader, memo = task.grader, _memo(settings)
    own = [f"{kind.__module__}:{kind.__name__}" for kind in (type(task), type(grader))]
    code = ["branchwise.solver.solver:Solver", *own, getattr(grader, "name", ""), *settings.code]
    return fingerprint(
        [sampler, seed, *more],
        [json_line(vars(problem)) for problem in problems],
        settings.model_dump(exclude=SolverSettings.marked(Harmless)),
        pick_dtype(settings.dtype, pick_device(settings.device)),  # of the verifiers
        [type(task).__qualname__, repr(task.made_with), task.format.model_dump()],
        [getattr(grader, "name", type(grader).__qualname__), repr(getattr(grader, "limits", None))],
        [model_version(name, memo=memo) for name in settings.models],
        code_hashes(filter(None, code)),
    )


def _memo(settings: SolverSettings) -> Path | None:
    """Where the hashes of large files are remembered."""
    return Path(settings.keep_draws, "hashes") if settings.keep_draws else None
