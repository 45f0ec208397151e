"""A Prefect server if none is named, the deployments, and a worker; or only a pool's worker."""

import functools
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from branchwise.errors import InputError
from branchwise.flows import API, LOGIN, new_login, prefix, require_login, workspace_root
from branchwise.progress import notice
from branchwise.runtime import preloading
from branchwise.workspace import layout
from branchwise.workspace.params import Params

LOGIN_FILE = Path(".prefect/login")
SECONDS_TO_START = 120


def main(port: int, kinds: str) -> int:
    settings = Params.load(workspace_root() / layout.PARAMS).flows
    name, root = prefix(settings), str(workspace_root().resolve())
    search_path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    os.environ.update(BRANCHWISE_WORKSPACE=root, PYTHONPATH=search_path)
    os.environ[preloading.OWNER] = str(os.getpid())
    os.environ.setdefault("PREFECT_WORKER_QUERY_SECONDS", "2")
    os.environ.setdefault(
        "PREFECT_CLIENT_RETRY_JITTER_FACTOR", "1"
    )  # or retries meet the same poll
    if kinds and not (os.environ.get(API) and settings.name):
        raise InputError(f"a worker needs {API}, and flows.name in params.yaml")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt), ExitStack() as running:
        if not os.environ.get(API):
            _start_server(running, port)
        if kinds:
            pools, limit = [f"{name}-{kind}" for kind in kinds.split(",")], ["--limit", "1"]
        else:
            from branchwise.flows.deployments import deploy  # Prefect reads its settings on import

            deploy(settings)
            pools, limit = [name], []
            notice(f"Deployed '{name}' at {os.environ[API].removesuffix('/api')}")
        for pool in pools:
            worker = ["worker", "start", "--type", "process", "--install-policy", "never"]
            running.enter_context(_prefect(*worker, "--pool", pool, *limit))
        return os.waitstatus_to_exitcode(os.wait()[1])  # when one ends, all do
    return 0


def _start_server(running: ExitStack, port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        raise InputError(f"port {port} is taken: give another --port, or set {API}") from None
    os.environ.setdefault("PREFECT_HOME", str(workspace_root().resolve() / ".prefect"))
    os.environ.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")
    # Its UI has the same origin. Any other page in the user's browser could start runs.
    os.environ.setdefault("PREFECT_SERVER_CORS_ALLOWED_ORIGINS", f"http://127.0.0.1:{port}")
    password = workspace_root().resolve() / LOGIN_FILE
    if not os.environ.get(LOGIN):
        notice(
            f"The server's login is in {LOGIN_FILE}. For the `prefect` command, set {LOGIN} to it"
        )
    require_login(os.environ.get(LOGIN) or _stored_login(password))
    os.environ[API] = url = f"http://127.0.0.1:{port}/api"
    options = ["--host", "127.0.0.1", "--port", str(port), "--analytics-off"]
    server = running.enter_context(_prefect("server", "start", *options))
    deadline = time.monotonic() + SECONDS_TO_START
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(0.2)
    raise OSError("the Prefect server did not start")


def _stored_login(file: Path) -> str:
    if not file.is_file():
        file.parent.mkdir(exist_ok=True)
        with open(file, "x", opener=functools.partial(os.open, mode=0o600)) as private:
            private.write(new_login())
    return file.read_text().strip()


@contextmanager
def _prefect(*arguments: str) -> Iterator["subprocess.Popen[bytes]"]:
    """It ends, with all that it started, when this process does."""
    supervisor = [sys.executable, "-m", "branchwise.execution.supervisor"]
    command = [*supervisor, sys.executable, "-m", "prefect", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        yield process
