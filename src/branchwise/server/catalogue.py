"""The searches that a server lists as its models, and the one that a request asks for."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from branchwise.search.declaration import METHODS
from branchwise.search.methods.sample import SAMPLES
from branchwise.search.settings import SearchSettings
from branchwise.search.usage import ignoring
from branchwise.server.guard import Refusal
from branchwise.server.schemas import Generation
from branchwise.settings import unknown
from branchwise.solver.solver import Solver

# Each reasoning effort's share of the largest budget. Any higher one gets it all.
EFFORTS = {"minimal": 1 / 64, "low": 1 / 16, "medium": 1 / 4}


class Plan(NamedTuple):
    solvers: list[Solver]  # one for each of the n searches of a prompt, with its own seed
    notes: list[str]  # where the server did not do just as it was told


class Catalogue:
    def __init__(
        self,
        solvers: Mapping[str, Solver],
        defaults: Callable[[str], SearchSettings],
        repeatable: bool = False,
    ) -> None:
        """The first solver is the server's own, and the others share its engine.

        `defaults` gives the settings of a method that a request names. If `repeatable`, a request
        without a seed gets the server's.
        """
        self.solvers, self._defaults, self._repeatable = solvers, defaults, repeatable
        self.own = next(iter(solvers.values()))

    def named(self, model: str) -> Solver:
        if model not in self.solvers:
            message = f"this server has only {', '.join(map(repr, self.solvers))}"
            raise Refusal(404, message, "model_not_found", "model")
        return self.solvers[model]

    def plan(self, request: Generation, most_tokens: int) -> Plan:
        solver, given, notes = self.named(request.model), request.settings(), []
        method = request.method or ("greedy" if request.effort == "none" else None)
        base: SearchSettings = solver.settings
        if method not in (None, base.method):
            if method not in METHODS:
                raise Refusal(400, unknown("method", method, METHODS), param="method")
            solver, base = self.own, self._defaults(method)
        if (request.budget or 0) > most_tokens:
            raise Refusal(400, f"the largest budget is {most_tokens}", param="budget")

        # Harnesses send a temperature of 0 to be repeatable. Siblings would then all be alike.
        if cold := given.get("temperature") == 0:
            del given["temperature"]
            if base.temperature and base.method != "greedy":
                notes.append(
                    f"temperature 0 gives a repeatable search, at temperature {base.temperature}; "
                    "for greedy decoding, ask for the method greedy"
                )
        settings = base.model_dump(include=set(SearchSettings.model_fields))
        settings |= _for_effort(request, base, most_tokens) | given
        if settings["budget"] is None and base.traits.independent:
            settings["n"] = settings["n"] or SAMPLES  # the cap is no wish to spend it all
        settings["budget"] = min(settings["budget"] or most_tokens, most_tokens)

        seed = request.seed
        if seed is None:
            seed = solver.seed if cold or self._repeatable else secrets.randbits(31)
        solvers = [solver.variant(seed + number, **settings) for number in range(request.n)]
        if warning := ignoring(solvers[0].settings, given):
            notes.append(warning)
        return Plan(solvers, notes)


def _for_effort(request: Generation, base: SearchSettings, most_tokens: int) -> dict[str, Any]:
    if request.effort is None or request.budget or base.method == "greedy":
        return {}
    budget = max(1, round(most_tokens * EFFORTS.get(request.effort, 1)))
    # Sampling then draws as many solutions as the budget pays for.
    return {"budget": budget} | ({"n": None} if base.traits.independent else {})
