"""The whole pipeline, and iteration. Each DVC stage is a task."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture, wait
from prefect.runtime import flow_run
from prefect.states import Completed, State
from prefect.task_runners import ThreadPoolTaskRunner

from branchwise.errors import InputError
from branchwise.execution.leases import Cancelled, workspace_lock
from branchwise.execution.machine import Machine
from branchwise.execution.remote import RAW_POINTER, runs_anywhere
from branchwise.flows import workspace_root
from branchwise.flows.dispatch import run_elsewhere
from branchwise.reports import tables
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import Stage, needed_for, stale_stages
from branchwise.workspace.dvc_internals import read_stages, versions
from branchwise.workspace.editing import change_params
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import validation_scores

THREADS = 64  # most tasks wait, for their parents or for a device


@flow(task_runner=ThreadPoolTaskRunner(THREADS))
def pipeline(targets: list[str] | None = None, overrides: dict[str, Any] | None = None) -> None:
    """Bring `targets` (by default, all stages) up to date.

    `overrides` are written to params.yaml first, as `{"searches.beam.width": 6}`.
    """
    with in_workspace(overrides) as machine:
        reproduce(machine, targets or [])
        publish()


@flow(task_runner=ThreadPoolTaskRunner(THREADS))
def iterate(
    max_rounds: int = 5, min_gain: float = 0.0, overrides: dict[str, Any] | None = None
) -> None:
    """Add rounds to params.yaml, until one gains no more than `min_gain` on validation."""
    with in_workspace(overrides) as machine:
        while True:
            reproduce(machine, [])
            params = Params.load(workspace_root() / layout.PARAMS)
            chain = params.last_chain
            scores = validation_scores(params, workspace_root())
            if chain:
                *earlier, last = (scores[name] for name in [None, *chain])
                get_run_logger().info(f"{chain[-1]}: {last:.4f} on validation, after {earlier}")
                if last <= max(earlier) + min_gain or len(chain) >= max_rounds:
                    break
            after = params.home(chain[-1] if chain else None).root.as_posix()
            name = next(f"r{n}" for n in range(len(chain) + 1, 999) if f"r{n}" not in params.rounds)
            change_params(workspace_root(), {f"rounds.{name}": {"after": after}})
        publish()


@contextmanager
def in_workspace(overrides: dict[str, Any] | None = None) -> Iterator[Machine]:
    """One run at a time has the workspace. However it ends, its processes end with it."""
    os.environ.setdefault("WANDB_RUN_GROUP", str(flow_run.name))
    with workspace_lock(workspace_root()):
        machine = Machine(workspace_root(), change_params(workspace_root(), overrides or {}).flows)
        try:
            yield machine
        finally:
            machine.cancelled.set()


def reproduce(machine: Machine, targets: list[str]) -> None:
    settings = machine.settings

    @task(
        cache_policy=NO_CACHE,
        retries=settings.retries,
        retry_delay_seconds=[settings.retry_seconds * 2**n for n in range(settings.retries or 1)],
        retry_condition_fn=lambda _, __, state: not isinstance(state.data, InputError | Cancelled),
    )
    def run(name: str, parents_ran: list[bool]) -> State[bool]:
        stage = stages[name]
        # DVC is asked again only if a parent has run, and so may have changed an input.
        is_due = machine.is_stale(stage) if any(parents_ran) else name in stale
        ran = is_due and _run(machine, stage)
        return Completed(name="Completed" if ran else "Skipped", data=ran)

    stages = read_stages(workspace_root())
    needed_for([*settings.gpus], stages)  # refuses a misspelt name
    stages = needed_for(targets, stages)
    if first := stages.pop(layout.INPUTS.name, None):  # it decides what else is out of date
        machine.reproduce(first, get_run_logger().info)
    if (machine.root / RAW_POINTER).exists():
        machine.dvc(get_run_logger().info, "repro", str(RAW_POINTER))  # which notes new files
    stale = stale_stages(machine.root)
    futures: dict[str, PrefectFuture[Any]] = {}
    for name, stage in stages.items():
        parents: Any = [futures[parent] for parent in stage.parents if parent in stages]
        futures[name] = run.with_options(name=name, task_run_name=name).submit(name, parents)
    wait([*futures.values()])
    for future in sorted(futures.values(), key=lambda future: not future.state.is_failed()):
        future.result()


def _run(machine: Machine, stage: Stage) -> bool:
    log = get_run_logger().info
    params = Params.load(machine.root / layout.PARAMS)
    if machine.settings.distributed and runs_anywhere(stage, params):
        run_elsewhere(machine, stage, log)
    else:
        machine.reproduce(stage, log)
    return True


def publish() -> None:
    if (workspace_root() / layout.METRICS).is_file():
        header, *rows = tables.results(json.loads((workspace_root() / layout.METRICS).read_bytes()))
        create_table_artifact([dict(zip(header, row, strict=True)) for row in rows], "results")
    create_table_artifact(
        versions(workspace_root()), "versions", "The DVC hashes of the data and the models."
    )
