"""The public interface of a policy that takes and gives only text."""

from collections.abc import Callable
from typing import NamedTuple


class Request(NamedTuple):
    """What a back end is asked to write: the assistant's next turn, or the rest of it."""

    messages: list[dict[str, str]]  # each with a `role` and its `content`
    begun: str  # the start of the turn, which only a back end that `continues` is given
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int
    is_enough: Callable[[str], bool]  # of the new text so far; any more would be thrown away


class Reply(NamedTuple):
    text: str
    finished: bool = True  # False if it was cut short
    tokens: int | None = None  # unknown, it is taken to be a quarter of the characters


class Backend:
    """Subclass it, and name it as `backend=module:Class`. Several threads call `reply`."""

    continues = False  # whether it can go on from a begun turn, which step search needs

    def __init__(self, policy: str) -> None:
        self.policy = policy

    def reply(self, request: Request) -> str | Reply:
        raise NotImplementedError
