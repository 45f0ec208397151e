"""The gate on a new checkpoint, started by hand, by an event or by a schedule."""

from pathlib import Path

from prefect import flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.states import Completed, Failed, State

from branchwise.errors import InputError
from branchwise.execution.machine import BRANCHWISE, Machine, check, verdict_in
from branchwise.files import fingerprint, write_text
from branchwise.flows import workspace_root
from branchwise.flows.pipeline import in_workspace
from branchwise.workspace import layout
from branchwise.workspace.changed_models import kind_of
from branchwise.workspace.params import Params
from branchwise.workspace.sections import SearchRun

EVENT = "branchwise.checkpoint.ready"  # its payload has the `checkpoint`


@flow
def evaluate(checkpoint: str = "", baseline: str = "") -> State[None]:
    """Compare a checkpoint with `baseline`, by default the workspace's own model of its kind.

    Without one, each folder in checkpoints/ that has not been evaluated yet.
    """
    with in_workspace() as machine:
        folders = (
            path for path in (workspace_root() / layout.CANDIDATES).glob("[!.]*") if path.is_dir()
        )
        new = [str(path) for path in sorted(folders) if not _verdict(str(path)).exists()]
        wanted = [checkpoint] if checkpoint else new
        failed = [one for one in wanted if not _gate(machine, one, baseline)]
    return Failed(message=f"Failed the gate: {', '.join(failed)}") if failed else Completed()


def _gate(machine: Machine, checkpoint: str, baseline: str) -> bool:
    params = Params.load(workspace_root() / layout.PARAMS)
    if not baseline and kind_of(workspace_root() / checkpoint) == "verifier":
        searches = params.plain_searches(
            params.recommended, params.search_settings(params.recommended)
        )
        used = [name for one in searches for name in SearchRun.parse(one).trained_verifiers]
        baseline = str(layout.VERIFIERS / next(iter([*used, *params.verifiers]), ""))
    command = [*BRANCHWISE, "compare", "--", baseline or str(layout.POLICY)]
    ended = machine.run([*command, checkpoint], get_run_logger().info, gpus=1)
    passed = ended.status == 0
    if not (text := verdict_in(ended)):
        try:
            check(ended, "compare")
        except InputError as error:  # a verdict too, or it would stop every later run
            text = f"**Failed**: {error}\n"
    write_text(_verdict(checkpoint), text)
    create_markdown_artifact(text, "gate")
    return passed


def _verdict(checkpoint: str) -> Path:
    path = workspace_root() / checkpoint
    return workspace_root() / layout.GATES / f"{path.name}-{fingerprint(path)[:8]}.md"
