"""Handing a stage, or its shards, to the workers of the CPU and GPU pools."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from prefect import flow, get_client, get_run_logger
from prefect.client.schemas.objects import StateType
from prefect.exceptions import PrefectHTTPStatusError
from prefect.runtime import flow_run
from prefect.states import Cancelling, Completed, Crashed, Failed, State

from branchwise.errors import InputError
from branchwise.execution.leases import Cancelled
from branchwise.execution.machine import Log, Machine, StageError
from branchwise.execution.remote import Exchange, offer, receive, work
from branchwise.flows import prefix, workspace_root
from branchwise.workspace.dvc_graph import Stage
from branchwise.workspace.stage_facts import facts_of

POLL_SECONDS = 1.0
START_SECONDS = 120  # more, for a job's first sign of life
TRIES_WHILE_BUSY = 5
REFUSED = "Refused"  # the state of a job whose input was bad, and that no retry would help


@flow(flow_run_name="{name} {shard}")
def stage(name: str, exchange: str, shard: str = "") -> State[None]:
    """Runs on a worker, in its own clone."""
    log = get_run_logger().info
    root = workspace_root()
    try:
        work(root, name, Exchange(root, exchange), shard or None, str(flow_run.id), log)
    except InputError as error:
        return Failed(name=REFUSED, message=str(error))
    return Completed()


def run_elsewhere(machine: Machine, stage: Stage, log: Log) -> None:
    exchange = Exchange(machine.root, uuid.uuid4().hex)
    count = machine.settings.shards if facts_of(stage.script).sharded else 1
    try:
        offer(machine, stage, exchange, log)
        shards = [f"{number}/{count}" for number in range(count) if count > 1]
        with ThreadPoolExecutor(count) as threads:
            [*threads.map(lambda shard: _job(machine, stage, exchange, shard, log), shards)]
        _job(machine, stage, exchange, "", log)
        receive(machine, stage, log)
    finally:
        exchange.clear()


def _job(machine: Machine, stage: Stage, exchange: Exchange, shard: str, log: Log) -> None:
    """A job whose worker is lost goes to the pool again."""
    pool = "gpu" if machine.gpus(stage) else "cpu"
    patience = machine.settings.lost_after
    parameters = {"name": stage.name, "exchange": exchange.name, "shard": shard}
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(f"stage/{prefix(machine.settings)}-{pool}")
        for _ in range(machine.settings.retries + 1):
            run = _create(client, deployment.id, parameters)
            sign, seen = None, time.monotonic()
            while not (state := client.read_flow_run(run.id).state or Crashed()).is_final():
                if machine.cancelled.wait(POLL_SECONDS):
                    client.set_flow_run_state(run.id, Cancelling())
                    raise Cancelled
                latest = exchange.get(f"alive-{run.id}")
                if latest != sign or state.type == StateType.SCHEDULED:
                    sign, seen = latest, time.monotonic()
                elif time.monotonic() - seen > patience + (0 if sign else START_SECONDS):
                    client.set_flow_run_state(run.id, Crashed(message="No sign of life."), True)
            if state.is_completed():
                return
            if not state.is_crashed():
                kind = InputError if state.name == REFUSED else StageError
                raise kind(f"{stage.name} {shard} on a worker: {state.message}")
            log(f"the worker with {stage.name} {shard} is lost")
    raise StageError(f"{stage.name} {shard} lost every worker that took it")


def _create(client: Any, deployment: uuid.UUID, parameters: dict[str, str]) -> Any:
    """A server on SQLite refuses this whenever a worker's poll writes at the same moment."""
    options = {"parameters": parameters, "idempotency_key": uuid.uuid4().hex}
    for _ in range(TRIES_WHILE_BUSY):
        with suppress(PrefectHTTPStatusError):
            return client.create_flow_run_from_deployment(deployment, **options)
    return client.create_flow_run_from_deployment(deployment, **options)
