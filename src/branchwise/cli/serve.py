"""`branchwise serve`."""

import functools
import os
from collections.abc import Callable

from branchwise.errors import InputError, needs_extra
from branchwise.progress import notice
from branchwise.solver.solver import Solver

with needs_extra("serve", "serve"):
    import uvicorn

    from branchwise.server.app import create_app
    from branchwise.server.guard import LOOPBACK
    from branchwise.server.service import Limits, Service

KEY_VARIABLE = "BRANCHWISE_API_KEY"


def run_serve(
    solver_for: Callable[[str | None], Solver], host: str, port: int, name: str, limits: Limits
) -> None:
    """`solver_for` a method is the solver that `solve` would use."""
    key = os.environ.get(KEY_VARIABLE)
    if host not in LOOPBACK and not key:
        raise InputError(f"set {KEY_VARIABLE} to serve on {host}")
    defaults = functools.cache(lambda method: solver_for(method).settings)
    service = Service(solver_for(None), name, limits, defaults)
    notice(f"Serving '{name}' at http://{host}:{port}/v1")
    uvicorn.run(create_app(service, key), host=host, port=port, log_level="warning")
