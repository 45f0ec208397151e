"""What a probe's training needs of its policy, in a workspace or without one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from branchwise.files import Row
from branchwise.models.cards import (
    ProbeInputs,
    VerifierCard,
    policy_identity,
    vocabulary_fingerprint,
)
from branchwise.models.identity import weights_signature
from branchwise.models.loading import text_config
from branchwise.search.tree_settings import SAMPLING_KEYS
from branchwise.solver.given import TaskLike
from branchwise.solver.solver import Solver
from branchwise.training.probe import PolicyStates
from branchwise.training.settings import VerifierSettings
from branchwise.verifiers.store import StateStore

LOADING_KEYS = {"dtype", "device", "device_map", "cache_mb", "trust_remote_code"}


def policy_states(
    policy: Path, sampling: Mapping[str, Any], stored: Path | None = None, task: TaskLike = None
) -> PolicyStates:
    loading = {key: sampling[key] for key in sampling.keys() & LOADING_KEYS}
    actor = Solver(policy, task=task, **loading).engine.policy
    (runner,) = actor.runners
    return PolicyStates(runner, actor.codec, StateStore(stored) if stored else None)


def probe_card(
    policy: Path,
    states: PolicyStates,
    task: Row,
    settings: VerifierSettings,
    vote: Mapping[str, Any],
) -> VerifierCard:
    """It records a weighted vote, with the `n` and the way of sampling that `vote` has."""
    search = {"method": "sample", "n": vote["n"], "aggregate": "weighted"}
    return VerifierCard(
        task=task,
        kind=settings.kind,
        score_range=settings.score_range,
        uncertainty=settings.uncertainty,
        policy=policy_identity(policy),
        vocabulary=vocabulary_fingerprint(states.codec.tokenizer),
        probe=ProbeInputs(
            layers=(),  # until they are chosen
            pools=settings.pools,
            hidden_size=text_config(states.runner.model).hidden_size,
            weights=weights_signature(policy),
        ),
        search=search | {key: vote[key] for key in sorted(vote.keys() & SAMPLING_KEYS)},
    )
