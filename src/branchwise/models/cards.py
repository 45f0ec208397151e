"""The card stored beside a trained model: what it is, and what it was made to work with."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveInt

from branchwise.errors import InputError
from branchwise.files import check_version, fingerprint, read_versioned, write_json
from branchwise.settings import Settings

FORMAT_VERSION = 1
VERIFIER_VERSION = 2  # which added probes, calibration and a recorded search
CARD = "branchwise.json"


class Card(Settings):
    format_version: int = FORMAT_VERSION
    task: dict[str, Any]  # TaskSettings, with the whole step format spelled out

    def save(self, folder: Path) -> None:
        write_json(folder / CARD, self.model_dump(mode="json"))


class PolicyCard(Card):
    kind: Literal["policy"] = "policy"
    identity: str  # the Hub id of an unchanged model, or else a fingerprint of its weights

    @classmethod
    def find(cls, name: str | Path) -> Self | None:
        """None for a model that branchwise did not store."""
        path = Path(name) / CARD
        if not path.is_file():
            return None
        stored = read_versioned(path, VERIFIER_VERSION)
        if stored.get("kind") != "policy":
            raise InputError(f"{name} is a verifier, not a policy")
        check_version(stored["format_version"], FORMAT_VERSION, path)
        return cls.parse(stored, str(path))


class Uncertainty(Settings):
    """UVM's head (equation 8): `u` scales the learned branch, and `p0` the frozen prior."""

    components: int = 10
    """The size of the random index (UVM's m)."""
    u: float = 1.0
    """The scale of the learned branch."""
    p0: float = 1.0
    """The scale of the frozen random prior."""


VerifierKind = Literal["value", "token", "outcome", "process"]
Pooling = Literal["mean", "doubt", "last"]  # how a path's hidden states become one
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
Layers = Literal["auto"] | Annotated[tuple[PositiveInt, ...], Field(min_length=1)]  # from 1


class ProbeInputs(Settings):
    """What a probe reads, and of which model."""

    layers: tuple[int, ...]
    pools: tuple[Pooling, ...]
    hidden_size: int
    weights: str | None  # the policy's signature


class VerifierCard(Card):
    format_version: int = VERIFIER_VERSION
    kind: VerifierKind
    score_range: tuple[float, float]
    uncertainty: Uncertainty | None = None
    head_width: int | None = None  # of its head's hidden layer, if it has one
    policy: str  # the identity of the policy whose rollouts it learned from
    vocabulary: str
    probe: ProbeInputs | None = None  # None: it has a backbone of its own
    # With it, the head gives log-odds: a value is the sigmoid of slope × output + shift.
    calibration: tuple[float, float] | None = None
    search: dict[str, Any] = {}  # what `solve` does with it unless told otherwise

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        path = Path(folder) / CARD
        stored = read_versioned(path, VERIFIER_VERSION) if path.is_file() else {"kind": "policy"}
        if stored.get("kind") == "policy":
            raise InputError(f"{folder} is not a verifier folder (one with a verifier's {CARD})")
        return cls.parse(stored, str(path))


def vocabulary_fingerprint(tokenizer: Any) -> str:
    return fingerprint(tokenizer.get_vocab())


def policy_identity(name: str | Path) -> str:
    card = PolicyCard.find(name)
    return card.identity if card else str(name)
