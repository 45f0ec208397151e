"""Settings of how a workspace is run. No stage depends on them."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from branchwise.settings import Settings
from branchwise.tasks.splits import Name


class Compute(Settings):
    processes: PositiveInt = 1
    """The number of processes that a sampling, labelling or search stage is split across. Each gets
    its part of the cores and devices."""
    trainers: PositiveInt | None = None
    """The number of processes of one training. Unset, there is one per device in
    `CUDA_VISIBLE_DEVICES`. Without that variable there is one, or with `fsdp` one per GPU."""
    fsdp: bool = False
    """Whether those processes divide the weights among them. It needs `optimiser: adamw`, and
    embedders ignore it."""


class FlowSettings(Settings):
    name: Name | None = None
    """The name of the pools and deployments. Unset, it is that of the workspace's folder."""
    schedules: dict[Literal["pipeline", "iterate", "evaluate", "retrain"], str] = {}
    """A cron schedule in UTC for each deployment. Restart `branchwise flows` after a change."""
    log: str = "log"
    """The folder of `serve --log` from which `retrain` learns."""
    least_feedback: PositiveInt = 20
    """The fewest new rows of feedback that `retrain` trains for."""
    retries: NonNegativeInt = 2
    """How often a failed stage is tried again."""
    retry_seconds: float = Field(10, ge=0)
    """The first pause before a retry. It doubles each time."""
    cpu_slots: PositiveInt = 2
    """The number of stages without a GPU that one machine runs at once."""
    devices: tuple[int | str, ...] | None = None
    """The GPUs to use. Unset, it is all that are visible."""
    gpus: dict[str, NonNegativeInt] = {}
    """The number of GPUs for each stage, such as `{sft: 4}`, in place of `meta.gpus` in
    `dvc.yaml`."""

    # Several machines
    distributed: bool = False
    """Whether stages go to workers on other machines."""
    shards: PositiveInt = 1
    """The number of parts that sampling, labelling and search stages are split into for them."""
    lost_after: float = Field(120, gt=0)
    """The seconds of silence after which a worker is given up."""


class TrackingSettings(Settings):
    mode: Literal["offline", "online", "disabled"] | None = None
    """Unset, it is `WANDB_MODE`, or else `offline`."""
    project: str = "branchwise"
    """The project to log to."""
    entity: str | None = None
    """The team or user to log as."""
    timeout: float = Field(120, gt=0)
    """The seconds after which logging is given up."""


class GateSettings(Settings):
    accuracy_margin: float = Field(0.02, ge=0)
    """The loss that is tolerated, as a share of the problems or in units of reward."""
    token_margin: float = Field(0.1, ge=0)
    """The rise in tokens that is tolerated, as a share of the old tokens."""
    least_problems: NonNegativeInt = 20
    """The fewest problems on which a checkpoint can pass. Unless it is 0, none passes where neither
    side solves any."""
    split: str = "validation"
    """The problems that checkpoints run on. Adopting one is a choice, so it is not made on test."""
    limit: PositiveInt | None = None
    """The most problems that checkpoints run on."""
