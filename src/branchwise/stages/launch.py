"""From a stage's command to its `main`: warm imports, further processes, and plain errors."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from branchwise.errors import plain_errors
from branchwise.models.revisions import TRUST_VARIABLE
from branchwise.runtime.distributed import distribute, leave_training, training_processes
from branchwise.runtime.preloading import end_with_dvc, preloaded
from branchwise.runtime.process import tune_process
from branchwise.runtime.shards import ShardDone, split, training_rank
from branchwise.runtime.workers import fork_workers
from branchwise.workspace import layout
from branchwise.workspace.layout import TEMPLATE


def launch(name: str, entry: str | None = None) -> None:
    tune_process()
    end_with_dvc()
    with plain_errors():
        if entry is None:
            name = preloaded(name, _preload) if _is_our_script(name) else name
            entry = sys.argv[1] if len(sys.argv) > 1 else ""

        from branchwise.stages.runtime import StageRun
        from branchwise.workspace.stage_facts import facts_of

        run, facts = StageRun(name, entry), facts_of(name)
        compute = run.params.compute
        if run.params.base.trust_remote_code:
            homes = [
                layout.BASE.parent,
                layout.ROUNDS,
                layout.RUNGS,
                layout.PROGRESS,
                Path(run.params.base.model or layout.BASE),
            ]
            os.environ[TRUST_VARIABLE] = os.pathsep.join(str(one.resolve()) for one in homes)
        try:
            if facts.sharded or facts.trains:
                run.identify()  # once, and not in each process
            if facts.sharded:
                split(compute.processes)
            if facts.trains and facts.trains(run.params, entry):
                distribute(compute.trainers, compute.fsdp)
            elif name == "baseline" and run.params.baselines[entry].distils:
                _sample_apart(run)
                distribute(compute.trainers, compute.fsdp)
            _main(name)(run)
        except ShardDone:
            return
        if not training_rank():
            run.record_lineage()
        leave_training()


def _is_our_script(name: str) -> bool:
    """Whatever else a script of the user's does would not happen in a preloaded process."""
    running, ours = Path(sys.argv[0]), TEMPLATE / "stages" / f"{name}.py"
    return running.is_file() and ours.is_file() and running.read_bytes() == ours.read_bytes()


def _sample_apart(run: Any) -> None:
    """In a process of its own, as the trainers cannot be forked from one that has used a device."""
    from branchwise.stages.baseline import sample_for_rejection

    if training_processes(run.params.compute.trainers, run.params.compute.fsdp) > 1:
        run.identify()
        if fork_workers(1) is not None:
            sample_for_rejection(run.params, run.entry, run.scratch())
            os._exit(0)


def _main(name: str) -> Callable[[Any], None]:
    from branchwise.plugins import resolve

    modules = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    main: Callable[[Any], None] = resolve(
        "stage", name, {module: f"{__package__}.{module}:main" for module in modules}
    )
    return main


def _preload(name: str) -> None:
    from branchwise.sources import code_hashes
    from branchwise.workspace.stage_facts import facts_of

    for module in ("branchwise.stages.runtime", "dvc.repo.index", "dvc.dvcfile", "networkx"):
        importlib.import_module(module)
    if ":" not in name:  # the user's own code is never shared between stages
        _main(name)
        code_hashes([f"{__package__}.{name}:main"])  # which keeps what it has parsed
    for module in facts_of(name).imports:
        importlib.import_module(module)
