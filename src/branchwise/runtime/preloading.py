"""Importing the libraries once for many stages, and not once for each.

The first stage leaves a server behind that does nothing but import. Each stage then runs in a fork
of the server, and the command that DVC started only waits for it. The server ends with its owner,
which is DVC or `branchwise flows`. Stages share nothing but the imported modules.
"""

import gc
import hashlib
import json
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from branchwise.runtime.process import die_with, has_started_cuda

SWITCH = "BRANCHWISE_PRELOAD"  # 0 turns it off
OWNER = "BRANCHWISE_PRELOAD_OWNER"  # the id of a process that runs DVC again and again
STAGE = "DVC_STAGE"
# Variables that begin so differ from stage to stage, and no library reads them on import.
OWN_TO_A_STAGE = ("DVC_", "PREFECT_", "BRANCHWISE_", "WANDB_RUN_", "PWD", "OLDPWD", "SH", "_")
POLL_SECONDS = 0.02
IDLE_SECONDS = 600  # after which the server gives up its memory
STANDARD_STREAMS = (0, 1, 2)
REFUSED = b"refused"  # in place of an exit status: the stage has to run in its own process


def preloaded(name: str, preload: Callable[[str], None]) -> str:
    """Returns, in the process that is to run a stage, that stage's name. `sys.argv` is its own.

    `preload` imports what the stage of that name needs.
    """
    wanted = os.environ.get(SWITCH) != "0" and sys.platform == "linux"
    if not wanted or not (owner := _owner()):
        return name
    address = _address(owner)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(address)
        except OSError:  # an earlier stage has started it
            pass
        else:
            listener.listen()
            if not (parent := os.fork()):
                if os.fork():  # so that ending this stage's descendants spares the server
                    os._exit(0)
                return _serve(listener, owner, preload)
            os.waitpid(parent, 0)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        request = json.dumps([name, sys.argv, sys.path, str(Path.cwd()), {**os.environ}]).encode()
        if server.connect_ex(address) or not _is_our_user(server):
            return name
        try:
            socket.send_fds(server, [request], STANDARD_STREAMS)
            status = server.recv(16)
        except OSError:  # the server ended before it took the request
            return name
        if status == REFUSED:
            return name
        sys.exit(int(status or 1))


def end_with_dvc() -> None:
    """A stage that outlived a killed DVC would collide with the next attempt."""

    def watch(dvc: psutil.Process) -> None:
        while _is_running(dvc):
            time.sleep(5 * POLL_SECONDS)
        _kill_family(psutil.Process())

    if dvc := _dvc():
        threading.Thread(target=watch, args=[dvc], daemon=True).start()


def _dvc() -> psutil.Process | None:
    with suppress(psutil.Error):
        if STAGE in os.environ:
            return next((p for p in psutil.Process().parents() if STAGE not in p.environ()), None)
    return None


def _kill_family(head: psutil.Process) -> None:
    for process in [*head.children(recursive=True), head]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _owner() -> psutil.Process | None:
    with suppress(psutil.Error, ValueError):
        if OWNER in os.environ:
            return psutil.Process(int(os.environ[OWNER]))
        return _dvc()
    return None


def _address(owner: psutil.Process) -> str:
    """A stage with other variables, code or libraries than a server has gets a new one."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(OWN_TO_A_STAGE)}
    libraries = [one for one in map(Path, sys.path) if one.name == "site-packages" and one.exists()]
    files = [*libraries, *Path(__file__).parents[1].rglob("*.py")]
    edited = max(file.stat().st_mtime_ns for file in files)
    shared = json.dumps([owner.pid, sys.executable, __file__, edited, variables], sort_keys=True)
    return "\0branchwise-" + hashlib.sha256(shared.encode()).hexdigest()


def _is_our_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())


def _serve(listener: socket.socket, owner: psutil.Process, preload: Callable[[str], None]) -> str:
    """Returns only in the stages' processes."""
    _detach(listener)
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Libraries ask torch for GPUs on import, and with this it answers without starting CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    attendants: set[int] = set()
    last_busy = time.monotonic()
    while _is_running(owner) and time.monotonic() - last_busy < IDLE_SECONDS:
        if attendants := {one for one in attendants if not os.waitpid(one, os.WNOHANG)[0]}:
            last_busy = time.monotonic()
        if not select.select([listener], [], [], 5 * POLL_SECONDS)[0]:
            continue
        with listener.accept()[0] as client:
            if not _is_our_user(client):
                continue
            request, streams, _, _ = socket.recv_fds(client, 1 << 20, len(STANDARD_STREAMS))
            if not request:
                continue
            name, sys.argv, sys.path[:], folder, variables = json.loads(request)
            with suppress(Exception):  # the stage meets it again, and says so in its own way
                os.chdir(folder)
                preload(name)
            gc.freeze()
            if has_started_cuda():
                with suppress(OSError):
                    client.send(REFUSED)
            elif attendant := os.fork():
                attendants.add(attendant)
            else:
                listener.close()
                _fork_stage(client, streams)
                signal.signal(signal.SIGINT, interrupt)
                os.chdir(folder)
                for key in [key for key in os.environ if key.startswith(OWN_TO_A_STAGE)]:
                    del os.environ[key]
                os.environ.update(variables)
                return str(name)
            for given in streams:
                os.close(given)
    os._exit(0)


def _detach(listener: socket.socket) -> None:
    """The server outlives the first stage, whose output must end and whose locks must open."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in STANDARD_STREAMS:
        os.dup2(nowhere, stream)
    os.closerange(len(STANDARD_STREAMS), listener.fileno())
    os.closerange(listener.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    if OWNER in os.environ:  # a flow ends the whole process group of each stage
        os.setsid()


def _fork_stage(client: socket.socket, streams: list[int]) -> None:
    """Returns in the stage. The caller stays to tell the client how that ended, and then exits."""
    attendant = os.getpid()
    if stage := os.fork():
        with suppress(OSError):
            client.send(str(_status_of(stage, client)).encode())
        os._exit(0)
    die_with(attendant)
    for stream, given in zip(STANDARD_STREAMS, streams, strict=True):
        os.dup2(given, stream)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _status_of(stage: int, client: socket.socket) -> int:
    """Waits for the stage, and kills it and all below it if its command is killed."""
    while not (ended := os.waitpid(stage, os.WNOHANG))[0]:
        if select.select([client], [], [], POLL_SECONDS)[0]:
            _kill_family(psutil.Process(stage))
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status
