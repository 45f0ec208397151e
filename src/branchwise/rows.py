"""A result as `solve` writes it, and as journals, votes and reports read it."""

from typing import Literal, NotRequired, TypedDict

Status = Literal["ok", "unsure", "no_answer", "unfinished", "budget", "too_long", "unknown_tokens"]
# No right path was sampled; one was, and search dropped it; one was returned, and lost the vote;
# one won it, and was withheld.
Failure = Literal["unsampled", "pruned", "outvoted", "withheld"]
WHY_NO_ANSWER = {
    "unsure": "its confidence is below least_confidence",
    "no_answer": "no finished solution states one",
    "unfinished": "no path finished within depth and max_tokens",
    "budget": "the budget ran out before any path finished; raise it, or lower the widths",
    "too_long": "the question does not fit the model's context",
    "unknown_tokens": "the question has words that the model's tokenizer lacks",
}


class _Judged(TypedDict):
    answer: str | None
    score: float | None
    correct: bool | None
    reward: NotRequired[float]
    ungraded: NotRequired[str]


class LookRow(TypedDict):
    tokens: int
    confidence: float
    answer: str | None
    forced: int


class CandidateRow(_Judged):
    solution: str
    ballot: NotRequired[str]
    tokens: NotRequired[int]
    deviation: NotRequired[float]
    looks: NotRequired[list[LookRow]]


class TokensRow(TypedDict):
    sampled: int
    unique: int
    policy_forward: int
    verifier_forward: int


class SolveRow(_Judged):
    id: str
    question: str
    solution: str | None
    status: Status
    candidates: list[CandidateRow]
    tokens: TokensRow
    failure: Failure | None
    confidence: NotRequired[float]
    tier: NotRequired[str]
    tiers: NotRequired[dict[str, TokensRow]]
    group: NotRequired[str]
    seed: NotRequired[int]


def ballots_of(row: SolveRow) -> list[tuple[CandidateRow, str]]:
    """The candidates that vote, each with what it votes for."""
    ballots = ((one, one["answer"]) for one in row["candidates"])
    return [(one, one.get("ballot") or answer) for one, answer in ballots if answer is not None]
