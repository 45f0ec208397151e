"""Work pools, deployments, schedules and triggers, from params.yaml."""

from contextlib import suppress
from typing import Any

from prefect import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import RunDeployment
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectAlreadyExists
from prefect.workers.process import ProcessWorker

from branchwise.errors import InputError
from branchwise.flows import prefix
from branchwise.flows.dispatch import stage
from branchwise.flows.evaluate import EVENT, evaluate
from branchwise.flows.pipeline import iterate, pipeline
from branchwise.flows.retrain import EVENT as DATA_EVENT
from branchwise.flows.retrain import retrain
from branchwise.workspace.settings import FlowSettings


def deploy(settings: FlowSettings) -> None:
    """Again and again to the same effect. A pool that exists, of whatever type, is kept."""
    name = prefix(settings)
    schedules = {str(flow): _schedule(flow, cron) for flow, cron in settings.schedules.items()}
    with get_client(sync_client=True) as client:

        def deployment(flow: Any, pool: str, **options: Any) -> Any:
            with suppress(ObjectAlreadyExists):
                template = ProcessWorker.get_default_base_job_template()
                client.create_work_pool(
                    WorkPoolCreate(name=pool, type="process", base_job_template=template)
                )
            return client.create_deployment(
                client.create_flow(flow),
                name=pool,
                work_pool_name=pool,
                entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
                description=flow.description,
                parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
                schedules=schedules.get(flow.name, []),
                **options,
            )

        for flow in (pipeline, iterate):
            deployment(flow, name, concurrency_limit=1)
        gate = deployment(evaluate, name, concurrency_limit=1)
        retraining = deployment(retrain, name, concurrency_limit=1)
        for kind in ("cpu", "gpu") if settings.distributed else ():
            deployment(stage, f"{name}-{kind}")

        def on(event: str, title: str, action: RunDeployment) -> None:
            for old in client.read_automations_by_name(title := f"{name}: {title}"):
                client.delete_automation(old.id)
            trigger = EventTrigger(
                expect={event}, match={"prefect.resource.id": f"branchwise.{name}"}
            )
            client.create_automation(AutomationCore(name=title, trigger=trigger, actions=[action]))

        checkpoint = {"checkpoint": "{{ event.payload.checkpoint }}"}
        on(
            EVENT,
            "evaluate a new checkpoint",
            RunDeployment(deployment_id=gate, parameters=checkpoint),
        )
        on(DATA_EVENT, "retrain on new data", RunDeployment(deployment_id=retraining))


def _schedule(flow: str, cron: str) -> list[DeploymentScheduleCreate]:
    try:
        return [DeploymentScheduleCreate(schedule=CronSchedule(cron=cron, timezone="UTC"))]
    except ValueError:
        raise InputError(f"flows.schedules.{flow}: '{cron}' is not a cron expression") from None
