"""One stage as several processes, each of which does its share of the problems.

A shard runs the stage's own code. Its journals give it only its share to do, and it ends where
the stage first reads one. The stage proper then takes over all that the shards have done, and
does whatever they have not. So every problem is done, and appears once.
"""

import math
import os
from typing import NamedTuple

from branchwise.runtime.process import visible_devices
from branchwise.runtime.workers import fork_workers, usable_cores

SHARD_VARIABLE = "BRANCHWISE_SHARD"  # such as 0/4
SHARERS_VARIABLE = "BRANCHWISE_GPU_SHARERS"  # the most shards that use one GPU
RANK_VARIABLE = "BRANCHWISE_TRAINING"  # set for the processes of one training


class ShardDone(BaseException):
    """Ends a shard, and leaves the stage's outputs unwritten."""


class Shard(NamedTuple):
    number: int
    total: int
    local: int = 1  # how many of them share this machine

    def __str__(self) -> str:
        return "/".join(map(str, self))


def current_shard() -> Shard | None:
    text = os.environ.get(SHARD_VARIABLE)
    return Shard(*map(int, text.split("/"))) if text else None


def processes_on_this_clock() -> int:
    """Their seconds run side by side, so each counts for only its share."""
    return shard.local if (shard := current_shard()) else 1


def processes_on_a_device() -> int:
    return int(os.environ.get(SHARERS_VARIABLE, 1))


def training_rank() -> int:
    return int(os.environ.get("RANK", 0)) if RANK_VARIABLE in os.environ else 0


def split(processes: int) -> None:
    """Fork into shards. Each returns at once, and the caller when all of them have ended.

    Call it before any model is loaded. Each shard gets its share of the cores and of the GPUs.
    """
    if (processes := min(processes, usable_cores())) == 1:
        return
    outer, devices = current_shard() or Shard(0, 1), visible_devices()
    if (local := fork_workers(processes)) is None:
        if current_shard():
            raise ShardDone
        return
    number = outer.number + outer.total * local
    os.environ[SHARD_VARIABLE] = str(Shard(number, outer.total * processes, processes))
    if devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices[local % len(devices) :: processes])
        os.environ[SHARERS_VARIABLE] = str(math.ceil(processes / len(devices)))
