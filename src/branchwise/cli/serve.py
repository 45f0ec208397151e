"""`branchwise serve`."""

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable

from branchwise.errors import InputError, needs_extra
from branchwise.progress import notice
from branchwise.server.limits import Limits
from branchwise.solver.solver import Solver

with needs_extra("serve", "serve"):
    import uvicorn

    from branchwise.server.app import create_app
    from branchwise.server.catalogue import Catalogue
    from branchwise.server.guard import LOOPBACK
    from branchwise.server.service import Service

KEY_VARIABLE = "BRANCHWISE_API_KEY"
SECONDS_TO_SHUT_DOWN = 5  # that requests in flight are given


def run_serve(
    solver_for: Callable[..., Solver],
    searches: Iterable[str],
    host: str,
    port: int,
    name: str,
    limits: Limits,
    repeatable: bool,
) -> None:
    """`solver_for` a `method`, or for one of the workspace's `searches`, is as in `solve`."""
    key = os.environ.get(KEY_VARIABLE)
    if host not in LOOPBACK and not key:
        raise InputError(f"set {KEY_VARIABLE} to serve on {host}")
    own = solver_for()
    own.load()
    solvers = {name: own}
    for search in (search for search in searches if search != name):
        try:
            solvers[search] = own.with_search_of(solver_for(search=search))
        except InputError as error:
            notice(f"The search '{search}' is not served: {error}")
    defaults = functools.cache(lambda method: solver_for(method=method).settings)
    service = Service(Catalogue(solvers, defaults, repeatable), limits)

    # What requests leave behind is freed soon, and cheaply, as the models are not looked through.
    gc.freeze()
    gc.set_threshold(5_000, 2, 2)
    # A request passes between threads many times, and each time waits this long for a busy search.
    sys.setswitchinterval(0.0005)
    notice(f"Serving {', '.join(map(repr, solvers))} at http://{host}:{port}/v1")
    uvicorn.run(
        create_app(service, key),
        host=host,
        port=port,
        log_level="warning",
        timeout_graceful_shutdown=SECONDS_TO_SHUT_DOWN,
    )
