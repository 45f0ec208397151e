"""What solving a problem gives back."""

from dataclasses import asdict, dataclass, field
from typing import cast

from branchwise.rows import CandidateRow, Failure, LookRow, SolveRow, Status
from branchwise.solver.trees import SavedTree


@dataclass(frozen=True)
class Candidate:
    solution: str
    answer: str | None  # None if the path is unfinished, or states no answer
    score: float | None
    correct: bool | None
    reward: float | None = None  # only for part marks, between wrong and right
    ballot: str | None = None  # what it votes for, only if that is not its answer
    tokens: int | None = None  # its length
    deviation: float | None = None  # of its score, only if the verifier has uncertainty
    ungraded: str | None = None  # why the grader gave no verdict
    looks: list[LookRow] | None = None  # at its thinking, only with a `thinking_exit`

    def row(self) -> CandidateRow:
        optional = ("reward", "ballot", "tokens", "deviation", "ungraded", "looks")
        absent = [key for key in optional if getattr(self, key) is None]
        return cast(CandidateRow, {k: v for k, v in vars(self).items() if k not in absent})


@dataclass(frozen=True)
class Tokens:
    sampled: int = 0  # every token drawn, as Fetch counts
    unique: int = 0  # without repeats of the same step, as TS-LLM counts
    policy_forward: int = 0  # token positions actually computed
    verifier_forward: int = 0


@dataclass(frozen=True)
class Result:
    id: str
    question: str
    solution: str | None
    answer: str | None
    score: float | None
    correct: bool | None  # None without a gold answer, or if it is ungraded
    status: Status
    candidates: tuple[Candidate, ...] = ()
    tokens: Tokens = Tokens()
    similarity_degree: float | None = None  # Fetch's: steps sampled a merged state, on average
    failure: Failure | None = None  # None unless `correct` is False
    tree: SavedTree | None = field(default=None, repr=False)  # only if asked for
    replayed: int = field(default=0, repr=False)  # sampled tokens that came from the store
    replayed_seconds: float = field(default=0, repr=False, compare=False)  # that those had taken
    confidence: float | None = None  # the chance that it is right; only with a `calibration`
    ungraded: str | None = None  # why the grader gave no verdict
    group: str | None = None  # of variants of one problem, where the file names them
    tier: str | None = None  # that answered, only if the solver escalates
    tiers: dict[str, Tokens] | None = None  # what each that was asked has spent

    def row(self) -> SolveRow:
        """As `branchwise solve` writes it."""
        row = dict(vars(self))
        del row["tree"], row["similarity_degree"], row["replayed"], row["replayed_seconds"]
        row["tiers"] = self.tiers and {name: asdict(own) for name, own in self.tiers.items()}
        for key in ("confidence", "ungraded", "group", "tier", "tiers"):
            if row[key] is None:
                del row[key]
        candidates = [candidate.row() for candidate in self.candidates]
        return cast(SolveRow, row | {"candidates": candidates, "tokens": asdict(self.tokens)})
