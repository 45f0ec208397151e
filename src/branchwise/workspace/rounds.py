"""The settings of iteration, and where each round keeps its data and models."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt

from branchwise.data.settings import CollectSettings
from branchwise.settings import Settings
from branchwise.training.settings import SftSettings, ValueTraining
from branchwise.workspace import layout

Mode = Literal["restart", "continue", "keep"]


class Home(NamedTuple):
    """A round's folder is laid out like the workspace, which is round 0."""

    root: Path = Path()

    @property
    def labels(self) -> Path:
        return self.root / layout.LABELS

    @property
    def policy(self) -> Path:
        return self.root / layout.POLICY

    @property
    def verifiers(self) -> Path:
        return self.root / layout.VERIFIERS


class Round(Settings):
    after: str
    """`.` for the first models, or else the folder of an earlier round, such as `rounds/r1`."""
    mode: Mode | None = None
    """This round's own `iteration.reverify.mode`."""


class DistilSettings(SftSettings):
    """What is left unset is as in `sft`."""

    start: Literal["base", "policy"] = "base"
    """The model that is trained. `base` learns the original solutions again beside the found ones.
    `policy` is the first fine-tuned model, and learns only the found ones, which is quicker."""
    keep: PositiveInt = 5
    """The most found solutions per problem. They are distinct and right, and the newest come
    first."""
    favour_hard: bool = False
    """Whether a problem gets only its part of `keep`: the share of its found paths that are wrong,
    and one solution at least. If it has fewer, they are repeated."""


class ReverifySettings(ValueTraining):
    """What is left unset is each verifier's own."""

    mode: Mode = "restart"
    """`restart` trains from the new policy on all rollouts. `continue` trains the old verifier on
    the new rollouts alone. `keep` trains nothing, which suits a probe only if the policy has
    changed little, as under an adapter."""


class EvaluateSettings(Settings):
    cross: bool = True
    """Whether to also run the old policy with the new verifiers, and the reverse."""


class IterationSettings(Settings):
    collect: CollectSettings = CollectSettings()
    """The search of the training problems."""
    distil: DistilSettings = DistilSettings()
    """The training of the new policy. What is left unset is as in `sft`."""
    reverify: ReverifySettings = ReverifySettings()
    """The training of the new verifiers. What is left unset is each verifier's own."""
    evaluate: EvaluateSettings = EvaluateSettings()
    """The runs on held-out problems."""


def overridden(settings: Any, changes: Settings) -> Any:
    """`settings`, with those of its keys that `changes` sets."""
    given = changes.model_dump(include=set(type(settings).model_fields), exclude_unset=True)
    if "epochs" in given:
        given.setdefault("steps", None)  # which would win otherwise
    return settings.parse(settings.model_dump() | given, "iteration")
