"""One training as several processes, which accelerate joins by DDP or FSDP. No torch here."""

import os
import socket
import subprocess
import sys

from branchwise.shards import RANK_VARIABLE


def distribute(processes: int | None, fsdp: bool) -> None:
    """Run this script again as that many processes, and exit. In each of them, just return.

    None asks for one a device that CUDA_VISIBLE_DEVICES lists.
    """
    processes = processes or len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    if processes == 1 or RANK_VARIABLE in os.environ:
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    defaults = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // processes)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    environment = defaults | dict(os.environ) | {RANK_VARIABLE: "fsdp" if fsdp else "ddp"}
    sys.exit(subprocess.run([*launcher, *sys.argv], env=environment, check=False).returncode)


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if RANK_VARIABLE in os.environ else 1


def uses_fsdp() -> bool:
    return os.environ.get(RANK_VARIABLE) == "fsdp"


def wait_for_all() -> None:
    if world_size() > 1 and (distributed := sys.modules["torch"].distributed).is_initialized():
        distributed.barrier()
