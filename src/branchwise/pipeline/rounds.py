"""The settings of iteration, and where each round keeps its data and models."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt

from branchwise.labelling.settings import CollectSettings
from branchwise.pipeline import layout
from branchwise.settings import Settings
from branchwise.training.settings import SftSettings, ValueTraining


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
    after: str  # `.` for the first models, or else the folder of an earlier round
    mode: Literal["restart", "continue"] | None = None  # in place of iteration.reverify.mode


class DistilSettings(SftSettings):
    """What is left unset is as in `sft`."""

    keep: PositiveInt = 5  # most found solutions a problem


class ReverifySettings(ValueTraining):
    """What is left unset is each verifier's own."""

    mode: Literal["restart", "continue"] = "restart"


class EvaluateSettings(Settings):
    cross: bool = True  # also the old policy with the new verifiers, and the reverse


class IterationSettings(Settings):
    collect: CollectSettings = CollectSettings()
    distil: DistilSettings = DistilSettings()
    reverify: ReverifySettings = ReverifySettings()
    evaluate: EvaluateSettings = EvaluateSettings()


def overridden(settings: Any, changes: Settings) -> Any:
    """`settings`, with those of its keys that `changes` sets."""
    given = changes.model_dump(include=set(type(settings).model_fields), exclude_unset=True)
    if "epochs" in given:
        given.setdefault("steps", None)  # which would win otherwise
    return settings.parse(settings.model_dump() | given, "iteration")
