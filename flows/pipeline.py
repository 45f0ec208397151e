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
from branchwise.operations.exchange import runs_anywhere
from branchwise.operations.leases import Cancelled, workspace_lock
from branchwise.operations.local import Machine
from branchwise.pipeline import layout
from branchwise.pipeline.editing import change_params
from branchwise.pipeline.evaluations import validation_scores
from branchwise.pipeline.graph import Stage, needed_for, read_stages, versions
from branchwise.pipeline.params import Params
from branchwise.reports import tables
from flows import ROOT
from flows.dispatch import run_elsewhere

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
            params = Params.load(ROOT / layout.PARAMS)
            chain = params.last_chain
            scores = validation_scores(params, ROOT)
            if chain:
                *earlier, last = (scores[name] for name in [None, *chain])
                get_run_logger().info(f"{chain[-1]}: {last:.4f} on validation, after {earlier}")
                if last <= max(earlier) + min_gain or len(chain) >= max_rounds:
                    break
            after = params.home(chain[-1] if chain else None).root.as_posix()
            name = next(f"r{n}" for n in range(len(chain) + 1, 999) if f"r{n}" not in params.rounds)
            change_params(ROOT, {f"rounds.{name}": {"after": after}})
        publish()


@contextmanager
def in_workspace(overrides: dict[str, Any] | None = None) -> Iterator[Machine]:
    """One run at a time has the workspace. However it ends, its processes end with it."""
    os.environ.setdefault("WANDB_RUN_GROUP", str(flow_run.name))
    with workspace_lock(ROOT):
        machine = Machine(ROOT, change_params(ROOT, overrides or {}).flows)
        try:
            yield machine
        finally:
            machine.cancelled.set()


def reproduce(machine: Machine, targets: list[str]) -> None:
    settings, stale = machine.settings, machine.stale()

    @task(
        cache_policy=NO_CACHE,
        retries=settings.retries,
        retry_delay_seconds=[settings.retry_seconds * 2**n for n in range(settings.retries or 1)],
        retry_condition_fn=lambda _, __, state: not isinstance(state.data, InputError | Cancelled),
    )
    def run(name: str, parents_ran: list[bool]) -> State[bool]:
        ran = (name in stale or any(parents_ran)) and _run(machine, stages[name])
        return Completed(name="Completed" if ran else "Skipped", data=ran)

    stages = read_stages(ROOT)
    needed_for([*settings.gpus], stages)  # refuses a misspelt name
    stages = needed_for(targets, stages)
    futures: dict[str, PrefectFuture[Any]] = {}
    for name, stage in stages.items():
        parents: Any = [futures[parent] for parent in stage.parents]
        futures[name] = run.with_options(name=name, task_run_name=name).submit(name, parents)
    wait([*futures.values()])
    for future in sorted(futures.values(), key=lambda future: not future.state.is_failed()):
        future.result()


def _run(machine: Machine, stage: Stage) -> bool:
    log = get_run_logger().info
    if not (
        machine.settings.distributed and runs_anywhere(stage, Params.load(ROOT / layout.PARAMS))
    ):
        said = machine.reproduce(stage, log)
        return "Running stage" in said or "didn't change" not in said
    if "didn't change" in machine.dvc(log, "repro", "--single-item", "--dry", stage.name):
        return False
    run_elsewhere(machine, stage, log)
    return True


def publish() -> None:
    if (ROOT / layout.METRICS).is_file():
        header, *rows = tables.results(json.loads((ROOT / layout.METRICS).read_bytes()))
        create_table_artifact([dict(zip(header, row, strict=True)) for row in rows], "results")
    create_table_artifact(versions(ROOT), "versions", "The DVC hashes of the data and the models.")
