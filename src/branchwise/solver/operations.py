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


def operations(solver: Solver, rows: Sequence[SolveRow]) -> float | None:
    """The mean for a problem: two for each weight and each distinct token that a model reads.

    The opening that all prompts share is read once, and so counts as nothing. It is None where a
    model's size is not known, as behind a server or for a public reward model.
    """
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
    tokens = fmean(map(len, prompts)) - opening + fmean(row["tokens"]["unique"] for row in rows)
    return 2e9 * billions * tokens
