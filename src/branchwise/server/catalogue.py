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
        effort, method = request.effort, request.method
        if effort and not method and (fitted := _fitted_for(effort, solver.settings)):
            solver, effort = solver.variant(**fitted), None
        method = method or ("greedy" if effort == "none" else None)
        bases: list[SearchSettings] = [part.settings for part in solver.parts]
        if method and (solver.tiers or method != solver.settings.method):
            if method not in METHODS:
                raise Refusal(400, unknown("method", method, METHODS), param="method")
            solver, bases = self.own.main, [self._defaults(method)]
        if (request.budget or 0) > most_tokens:
            raise Refusal(400, f"the largest budget is {most_tokens}", param="budget")

        # Harnesses send a temperature of 0 to be repeatable. Siblings would then all be alike.
        if cold := given.get("temperature") == 0:
            del given["temperature"]
            if (last := bases[-1]).temperature and last.method != "greedy":
                notes.append(
                    f"temperature 0 gives a repeatable search, at temperature {last.temperature}; "
                    "for greedy decoding, ask for the method greedy"
                )
        seed, effort = request.seed, None if request.budget else effort
        if seed is None:
            seed = solver.seed if cold or self._repeatable else secrets.randbits(31)

        def changed(seed: int) -> Solver:
            return solver.with_tiers(
                part.variant(seed, **_settings(base, effort, given, most_tokens))
                for part, base in zip(solver.parts, bases, strict=True)
            )

        solvers = [changed(seed + number) for number in range(request.n)]
        if warning := ignoring(solvers[0].parts[-1].settings, given):
            notes.append(warning)
        return Plan(solvers, notes)


def _fitted_for(effort: str, settings: SearchSettings) -> dict[str, Any] | None:
    efforts: Mapping[Any, dict[str, Any]] = settings.efforts
    return efforts.get({"none": "minimal", "xhigh": "max"}.get(effort, effort))


def _settings(
    base: SearchSettings, effort: str | None, given: dict[str, Any], most_tokens: int
) -> dict[str, Any]:
    settings = base.model_dump(include=SearchSettings.model_fields.keys() - {"escalate_below"})
    settings |= _for_effort(effort, base, most_tokens) | given
    if settings["budget"] is None and base.traits.independent:
        settings["n"] = settings["n"] or SAMPLES  # the cap is no wish to spend it all
    return settings | {"budget": min(settings["budget"] or most_tokens, most_tokens)}


def _for_effort(effort: str | None, base: SearchSettings, most_tokens: int) -> dict[str, Any]:
    if effort is None or base.method == "greedy":
        return {}
    budget = max(1, round(most_tokens * EFFORTS.get(effort, 1)))
    # Sampling then draws as many solutions as the budget pays for.
    return {"budget": budget} | ({"n": None} if base.traits.independent else {})
