"""The tiers of a solver that escalates: which models they share, and how they are run."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from branchwise.errors import InputError
from branchwise.solver.escalation import Ascent
from branchwise.solver.models import Models
from branchwise.solver.trees import KeepTree
from branchwise.tasks.problem import Problem

if TYPE_CHECKING:
    from branchwise.solver.solver import Solver

BATCHES_AT_ONCE = 8  # of one tier; fewer would leave its batches half empty for longer


def shared_models(tiers: Mapping[str, "Solver"]) -> dict[str, Models]:
    """For each tier, the models that it can run on, with as few loaded as possible."""
    if len(tiers) < 2 or any(one.tiers or one.settings.shares_budget for one in tiers.values()):
        raise InputError("escalate takes two searches or more, without escalate or file_budget")
    if any(one.settings.least_confidence for one in tiers.values()):
        raise InputError("least_confidence is a setting of the escalation, and not of a tier")
    hosts = sorted(tiers.values(), key=lambda one: not one.settings.has_verifier)
    return {
        name: next(one.models for one in hosts if one.models.can_serve(tier.models))
        for name, tier in tiers.items()
    }


def check_confidences(solver: "Solver") -> None:
    below, least = solver.settings.escalate_below, solver.settings.least_confidence
    if len(below) != len(solver.parts) - 1:
        raise InputError(
            f"escalate_below needs a threshold for each tier of `escalate` but the last, and "
            f"has {len(below)} for {len(solver.tiers)} tiers; `dvc repro` fits them"
        )
    for one, threshold in zip(solver.parts, [*below, 0], strict=True):
        if (least or 0 < threshold < 1) and not one.settings.calibration:
            key = "least_confidence" if least else "escalate_below"
            raise InputError(f"{key} needs a search with a confidence: see `calibrate`")


def ascents(
    solver: "Solver", problems: Iterable[Problem], keep_tree: KeepTree = False
) -> Iterator[Ascent]:
    """What each tier that is asked makes of each problem, as soon as the last has ended."""
    solver.load()
    tiers = [*solver.tiers.items()]
    waiting: list[list[Ascent]] = [[] for _ in tiers]

    def run(level: int, batches: int) -> Iterator[Ascent]:
        name, tier = tiers[level]
        if len(waiting[level]) < max(batches * tier.settings.batch, 1):
            return
        own, waiting[level] = waiting[level], []
        handed = (one.handed[tier.models] for one in own)
        for position, result in tier.results([one.problem for one in own], keep_tree, handed):
            (ascent := own[position]).results[name] = result
            if ascent.goes_on(solver.settings.escalate_below):
                waiting[level + 1].append(ascent)
            else:
                yield ascent

    for index, problem in enumerate(problems):
        waiting[0].append(Ascent(index, problem))
        for level in range(len(tiers)):
            yield from run(level, BATCHES_AT_ONCE)
    for level in range(len(tiers)):
        yield from run(level, 0)
