"""The one place where a solver's settings are put together from their layers."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from branchwise.engine.model_settings import POLICY_STATES, STATES_DISTANCE
from branchwise.errors import InputError
from branchwise.models.cards import PolicyCard, VerifierCard
from branchwise.models.revisions import small_file
from branchwise.search.settings import SearchSettings
from branchwise.search.tree_settings import SAMPLING_KEYS
from branchwise.solver.given import FORMAT_KEYS, TaskLike, resolve_task
from branchwise.solver.settings import SolverSettings
from branchwise.solver.thinking import thinking_defaults, without_reply_limits
from branchwise.tasks.format import Codec
from branchwise.tasks.task import Task

_THINKING = re.compile(rb"(?i)think|<\|channel")


class Resolved(NamedTuple):
    task: Task
    settings: SolverSettings
    cards: dict[str, VerifierCard]  # of the trained verifiers


def resolve_settings(policy: str, task: TaskLike, given: Mapping[str, Any]) -> Resolved:
    """Each layer overrides the last: the task, thinking, a verifier's card, and the caller."""
    posing = {key: given[key] for key in FORMAT_KEYS if key in given}
    named = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in given.items()
        if key not in posing
    }
    asked = SolverSettings.parse(named)
    cards = {name: VerifierCard.load(name) for name in asked.trained_verifiers}
    loaded = resolve_task(task, [PolicyCard.find(policy), *cards.values()], posing)
    defaults = {"method": "beam" if asked.verifier else "greedy", **loaded.search_defaults}
    if loaded.format.thinking or asked.limits_thinking or _always_thinks(policy, asked, loaded):
        defaults |= thinking_defaults(asked, loaded.search_defaults)
    if asked.embedder == POLICY_STATES:
        defaults["merge_distance"] = STATES_DISTANCE
    recorded = _recorded_search(cards)
    if "method" in named:  # the rest of what is recorded belongs to the recorded method
        recorded = {key: recorded[key] for key in recorded.keys() & SAMPLING_KEYS}
    if loaded.format.thinking and not all(card.task.get("thinking") for card in cards.values()):
        recorded = without_reply_limits(recorded)
    return Resolved(loaded, SolverSettings.parse(defaults | recorded | named), cards)


def _always_thinks(policy: str, settings: SolverSettings, task: Task) -> bool:
    """Its tokenizer is loaded only if its template speaks of thinking at all."""
    files = ("chat_template.jinja", "tokenizer_config.json") * settings.is_model(policy)
    if not _THINKING.search(next(filter(None, (small_file(policy, one) for one in files)), b"")):
        return False
    from branchwise.models.loading import load_tokenizer

    return Codec(task.format, load_tokenizer(policy, settings.trust_remote_code)).always_thinks


def _recorded_search(cards: Mapping[str, VerifierCard]) -> dict[str, Any]:
    """The first that a card records. A folder may say how to search, and nothing else."""
    for name, card in cards.items():
        allowed = SearchSettings.model_fields.keys() - {"options"}
        for key, value in card.search.items():
            if key not in allowed or (key in ("method", "aggregate") and ":" in str(value)):
                raise InputError(
                    f"the card of {name} sets {key!r:.60}. A model's folder may choose among the "
                    "built-in searches, and never what code runs or where anything is sent"
                )
    return next((card.search for card in cards.values() if card.search), {})
