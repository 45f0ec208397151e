"""One stage as several processes, each of which does its share of the problems.

A shard runs the stage's own code. Its journals give it only its share to do, and it ends where
the stage first reads one. The stage proper then takes over all that the shards have done, and
does whatever they have not. So every problem is done, and appears once.
"""

import os
import sys
from typing import NamedTuple

SHARD_VARIABLE = "BRANCHWISE_SHARD"  # such as 0/4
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


def training_rank() -> int:
    return int(os.environ.get("RANK", 0)) if RANK_VARIABLE in os.environ else 0


def split(processes: int) -> None:
    """Fork into shards. Each returns at once, and the caller when all of them have ended.

    Call it before any model is loaded. Each shard gets its share of the cores and of the GPUs.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if (processes := min(processes, cores)) == 1:
        return
    outer = current_shard() or Shard(0, 1)
    devices = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    children = []
    for local in range(processes):
        if child := os.fork():
            children.append(child)
            continue
        number = outer.number + outer.total * local
        os.environ[SHARD_VARIABLE] = str(Shard(number, outer.total * processes, processes))
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(cores // processes)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(cores // processes)
        if devices:
            own = devices[local % len(devices) :: processes]
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        return
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    if any(statuses):
        sys.exit(max(*statuses, 1))  # the shard has said why
    if current_shard():
        raise ShardDone
