"""What a back end declares, and the public interface of one that takes and gives only text."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel

from branchwise.engine.model_settings import ModelSettings
from branchwise.tasks.format import Codec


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
    top_tokens: int = 0  # the number of likeliest tokens wanted at each position

    @classmethod
    def of(cls, question: str, max_tokens: int) -> "Request":
        """For a whole reply, by greedy decoding."""
        turns = [{"role": "user", "content": question}]
        return cls(turns, "", max_tokens, 0, None, 1, 0, lambda _: False)


class Reply(NamedTuple):
    text: str
    finished: bool = True  # False if it was cut short
    tokens: int | None = None  # unknown, it is taken to be a quarter of the characters
    # For each of its tokens: where that begins in the text, and the highest log-probabilities.
    tops: Sequence[tuple[int, Sequence[float]]] = ()


class Site(NamedTuple):
    """What a back end is loaded with."""

    name: str  # of the policy
    codec: Codec
    context: int
    settings: ModelSettings
    options: Any  # an instance of its own Options
    layers: tuple[int, ...] = ()  # of the policy, whose states probes will read


class Backend:
    """Subclass it, and name it as `backend=module:Class`. Several threads call `reply`."""

    Options: ClassVar[type[BaseModel] | None] = None  # its fields become settings
    continues = False  # whether it can go on from a begun turn, which step search needs
    is_paid = False  # if so, a run says beforehand how many tokens it may sample

    # What the built-in back ends differ in.
    takes_tokens: ClassVar[bool] = False  # so it needs the policy's tokenizer
    loads_weights: ClassVar[bool] = False  # so it can run any policy, and not only a server's own
    has_states: ClassVar[bool] = False  # its hidden states are in this process
    served_scores: ClassVar[tuple[str, ...]] = ()  # verifiers that its likeliest tokens can serve

    def __init__(self, policy: str, options: Any = None) -> None:
        self.policy, self.options = policy, options

    def reply(self, request: Request) -> str | Reply:
        raise NotImplementedError

    @classmethod
    def load(cls, site: Site) -> Any:
        """An instance, which takes and gives text; or else a Policy of the engine."""
        return cls(site.name, site.options) if cls.Options else cls(site.name)

    @classmethod
    def identity(cls, name: str, options: Any) -> Any:
        """What tells its model from another, beyond the policy's name and the settings."""
        return None
