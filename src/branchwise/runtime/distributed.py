"""One training as several processes, which accelerate joins by DDP or FSDP. No torch here."""

import os
import socket
import sys

from branchwise.runtime.process import visible_devices
from branchwise.runtime.shards import RANK_VARIABLE
from branchwise.runtime.workers import fork_workers


def training_processes(processes: int | None, fsdp: bool) -> int:
    """None asks for one a device that CUDA_VISIBLE_DEVICES lists. Without that variable it is one
    process, or for FSDP one a device."""
    return processes or (
        len(visible_devices()) if fsdp or "CUDA_VISIBLE_DEVICES" in os.environ else 1
    )


def distribute(processes: int | None, fsdp: bool) -> None:
    """Fork into that many processes, which return. The caller exits when they have ended."""
    processes = training_processes(processes, fsdp)
    if processes <= 1 or RANK_VARIABLE in os.environ:
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if (rank := fork_workers(processes)) is None:
        sys.exit(0)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(processes)))
    os.environ[RANK_VARIABLE] = "fsdp" if fsdp else "ddp"


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if RANK_VARIABLE in os.environ else 1


def uses_fsdp() -> bool:
    return os.environ.get(RANK_VARIABLE) == "fsdp"


def wait_for_all() -> None:
    if world_size() > 1 and (distributed := sys.modules["torch"].distributed).is_initialized():
        distributed.barrier()


def leave_training() -> None:
    """End one of several processes, whose work is done. A process that is alone goes on.

    It skips Python's shutdown, which aborts now and then: a thread of Gloo that is still freeing
    a tensor asks for the interpreter's lock (pytorch/pytorch#190489).
    """
    if world_size() > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
