"""From a server's feedback, or any other new data, to a promoted bundle."""

from prefect import flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.states import Completed, State
from prefect.task_runners import ThreadPoolTaskRunner

from branchwise.execution.machine import BRANCHWISE, check, verdict_in
from branchwise.flows.pipeline import THREADS, in_workspace, publish, reproduce

EVENT = "branchwise.data.arrived"


@flow(task_runner=ThreadPoolTaskRunner(THREADS))
def retrain() -> State[None]:
    """Learn from the log, run the pipeline, and promote the result if it is clearly better."""
    with in_workspace() as machine:
        settings, log = machine.settings, get_run_logger().info
        if (machine.root / settings.log).is_dir():
            command = [
                *BRANCHWISE,
                "learn",
                f"--least={settings.least_feedback}",
                "--",
                settings.log,
            ]
            check(machine.run(command, log, gpus=0), "learn")
        reproduce(machine, [])
        publish()
        ended = machine.run([*BRANCHWISE, "promote"], log, gpus=1)
    if verdict := verdict_in(ended):
        create_markdown_artifact(verdict, "gate")
        return Completed(name="Refused" if ended.status else "Promoted")
    check(ended, "promote")
    return Completed(name="Unchanged")
