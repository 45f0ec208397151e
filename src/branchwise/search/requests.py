"""What a search can ask of the engine. Each request says what is sent back."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from branchwise.search.node import Node


class Sampling(NamedTuple):
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    json_schema: str | None = None

    @property
    def of_any_back_end(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}

    @property
    def greedy(self) -> "Sampling":
        return Sampling(0.0, json_schema=self.json_schema)


class Draw(NamedTuple):
    parent: Node
    key: int  # the only source of this draw's randomness
    max_tokens: int
    sampling: Sampling


class Sample(NamedTuple):
    """Continue each draw's parent. Sent back: a list of Steps a draw.

    A draw always stops at the end of the solution or at `max_tokens`. With `step` it also stops
    at a separator; with `solution` it is cut into steps there; with `length` it is one Step.
    """

    draws: Sequence[Draw]
    until: Literal["step", "solution", "length"]


class TopTokens(NamedTuple):
    """The likeliest next tokens. Sent back: a list of one-token Steps a node, likeliest first."""

    nodes: Sequence[Node]
    counts: Sequence[int]


class Score(NamedTuple):
    """Sent back: a Value a node. Finished nodes go to the outcome model, if there is one."""

    nodes: Sequence[Node]


class Embed(NamedTuple):
    """Sent back: a unit vector a text."""

    texts: Sequence[str]
    nodes: Sequence[Node] = ()  # whose steps they are, which the policy's own states need


class Likelihood(NamedTuple):
    """Sent back: for each (prefix, continuation), the log-probability of each continuing token."""

    pairs: Sequence[tuple[Sequence[int], Sequence[int]]]


class Prefill(NamedTuple):
    """Cache the start of a prompt before it is needed. Nothing is sent back."""

    tokens: Sequence[int]
    for_verifiers: bool


class Pause(NamedTuple):
    """Let other searches go on. Nothing is sent back."""


Request = Sample | TopTokens | Score | Embed | Likelihood | Prefill | Pause
T = TypeVar("T")
Search = Generator[Request, Any, T]


def relayed(search: Search[T], relay: Callable[[Request], Search[Any]]) -> Search[T]:
    """The search, with each request left to `relay`, which may ask the engine in its own way."""
    reply = None
    while True:
        try:
            request = search.send(reply)
        except StopIteration as stop:
            result: T = stop.value
            return result
        reply = yield from relay(request)
