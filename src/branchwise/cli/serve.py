"""`branchwise serve`."""

import functools
import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from branchwise.errors import InputError, needs_extra
from branchwise.progress import notice
from branchwise.server.limits import Limits
from branchwise.server.log import Log
from branchwise.solver.bundle import CODE
from branchwise.solver.shelf import Shelf
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem

with needs_extra("serve", "serve"):
    import uvicorn

    from branchwise.server.app import create_app
    from branchwise.server.catalogue import Catalogue
    from branchwise.server.guard import LOOPBACK
    from branchwise.server.rotation import Rotation
    from branchwise.server.service import Service

KEY_VARIABLE = "BRANCHWISE_API_KEY"
SECONDS_TO_SHUT_DOWN = 5  # that requests in flight are given


class Serving(NamedTuple):
    # Of a bundle or None, and perhaps for a `method` or an `other` of the workspace's searches.
    solver_for: Callable[..., Solver]
    searches: Sequence[str]
    name: str
    limits: Limits
    repeatable: bool
    trust: bool

    def catalogue(self, own: Solver, bundle: str | None) -> Catalogue:
        solvers = {self.name: own}
        for search in (search for search in self.searches if search != self.name):
            try:
                solvers[search] = own.with_search_of(self.solver_for(None, other=search))
            except InputError as error:
                notice(f"The search '{search}' is not served: {error}")
        defaults = functools.cache(lambda method: self.solver_for(bundle, method).settings)
        return Catalogue(solvers, defaults, self.repeatable)

    def successor(self, old: Service, folder: Path) -> Service:
        """It has answered once before it takes over."""
        from branchwise.models.loading import adapter_chain

        own, before = self.solver_for(str(folder)), old.catalogue.own
        codes = {one.bundle and one.bundle.contents.get(CODE) for one in (own, before)}
        if self.trust and len(codes) > 1:
            raise InputError("its code has changed, which only a restart of the server can load")
        for part in (part for part in own.parts if part.settings.is_model(part.policy)):
            adapter_chain(part.policy)  # which downloads a new base, while the engine still runs
        # transformers changes torch's defaults for the whole process while it loads a model.
        with old.workers.paused():
            for part in own.parts:
                _answer_once(part.variant(method="greedy", max_tokens=1))
        catalogue = self.catalogue(own, str(folder))
        return Service(catalogue, self.limits, old.metrics, old.log)


def _answer_once(solver: Solver) -> None:
    list(solver.run([Problem("1")], lambda _, tree: solver.search(tree)))


def run_serve(serving: Serving, bundle: str | None, log: Path | None, host: str, port: int) -> None:
    key = os.environ.get(KEY_VARIABLE)
    if host not in LOOPBACK and not key:
        raise InputError(f"set {KEY_VARIABLE} to serve on {host}")
    rotation = _first(serving, bundle, Log(log) if log else None)

    # What requests leave behind is freed soon, and cheaply, as the models are not looked through.
    gc.freeze()
    gc.set_threshold(5_000, 2, 2)
    # A request passes between threads many times, and each time waits this long for a busy search.
    sys.setswitchinterval(0.0005)
    names = ", ".join(map(repr, rotation.service.catalogue.solvers))
    notice(f"Serving {names} at http://{host}:{port}/v1")
    uvicorn.run(
        create_app(rotation, key),
        host=host,
        port=port,
        log_level="warning",
        timeout_graceful_shutdown=SECONDS_TO_SHUT_DOWN,
    )


def _first(serving: Serving, bundle: str | None, log: Log | None) -> Rotation:
    """Apart, so that no variable keeps the first models once others have taken over."""
    shelf = Shelf(Path(bundle)) if bundle else None
    promoted = shelf.promoted() if shelf else None
    name = str(promoted) if promoted else bundle
    (own := serving.solver_for(name)).load()
    service = Service(serving.catalogue(own, name), serving.limits, log=log)
    return Rotation(service, shelf if promoted else None, serving.successor)
