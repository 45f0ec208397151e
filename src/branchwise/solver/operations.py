"""What a search costs in arithmetic, so that models of different sizes can be compared."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from branchwise.models.cards import VerifierCard
from branchwise.models.loading import adapter_chain, load_config
from branchwise.models.size import billions_of_weights
from branchwise.rows import SolveRow
from branchwise.solver.solver import Solver
from branchwise.verifiers.model import BACKBONE


def operations(solver: Solver, rows: Sequence[SolveRow], reads: bool = True) -> float | None:
    """The mean for a problem: two for each weight and each distinct token that a model reads.

    The opening that all prompts share is read once, and so counts as nothing. It is None where a
    model's size is not known, as behind a server or for a public reward model. Without
    `reads`, the question counts as read already.
    """
    if solver.tiers:
        return _of_tiers(solver, rows)
    settings = solver.settings
    trained = settings.trained_verifiers
    if not settings.is_model(solver.policy) or {*settings.models} - {*trained, settings.embedder}:
        return None
    backbones = [str(Path(name, BACKBONE)) for name in trained if not VerifierCard.load(name).probe]
    billions = sum(
        billions_of_weights(
            load_config(adapter_chain(name)[0], settings.trust_remote_code),
            settings.trust_remote_code,
            with_lm_head=name == solver.policy,
        )
        for name in [solver.policy, *backbones]
    )
    prompts = [solver.pose(row["question"]).tokens for row in rows]
    columns = zip(*prompts, solver.pose("?").tokens, strict=False)
    opening = len([*itertools.takewhile(lambda tokens: len({*tokens}) == 1, columns)])
    question = (fmean(map(len, prompts)) - opening) * reads
    return 2e9 * billions * (question + fmean(row["tokens"]["unique"] for row in rows))


def _of_tiers(solver: Solver, rows: Sequence[SolveRow]) -> float | None:
    """A tier on the same models as an earlier one finds the question read."""
    total, seen = 0.0, set()
    for name, tier in solver.tiers.items():
        if own := [row | {"tokens": row["tiers"][name]} for row in rows if name in row["tiers"]]:
            if (each := operations(tier, own, tier.models not in seen)) is None:
                return None
            total += each * len(own) / len(rows)
        seen.add(tier.models)
    return total
