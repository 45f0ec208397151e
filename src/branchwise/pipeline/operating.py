"""Settings of how a workspace is run. No stage depends on them."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from branchwise.settings import Settings
from branchwise.tasks.splits import Name


class Compute(Settings):
    processes: PositiveInt = 1  # that share a sampling or searching stage, on one machine
    trainers: PositiveInt | None = None  # processes of one training; None: one a visible device
    fsdp: bool = False  # they divide the weights among them, where DDP gives each a copy


class FlowSettings(Settings):
    name: Name | None = None  # of the pools and deployments; None: the workspace's folder
    schedules: dict[Literal["pipeline", "iterate", "evaluate"], str] = {}  # cron, in UTC
    retries: NonNegativeInt = 2
    retry_seconds: float = Field(10, ge=0)  # doubled each time
    cpu_slots: PositiveInt = 2  # stages without a GPU at once, on a machine
    devices: tuple[int | str, ...] | None = None  # None: all that are visible
    gpus: dict[str, NonNegativeInt] = {}  # by stage, in place of `meta.gpus` in dvc.yaml

    # Several machines
    distributed: bool = False
    shards: PositiveInt = 1
    lost_after: float = Field(120, gt=0)  # seconds without a sign of life from a worker


class TrackingSettings(Settings):
    mode: Literal["offline", "online", "disabled"] | None = None  # None: WANDB_MODE, or offline
    project: str = "branchwise"
    entity: str | None = None
    timeout: float = Field(120, gt=0)


class GateSettings(Settings):
    accuracy_margin: float = Field(0.02, ge=0)  # a share of the problems; or in units of reward
    token_margin: float = Field(0.1, ge=0)  # a share of the old tokens
    split: str = "validation"  # adopting a checkpoint is a choice, so it is not made on test
    limit: PositiveInt | None = None
