"""What the engine asks of a policy, and the cutting of tokens into steps that back ends share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from branchwise.engine.model_settings import Needs
from branchwise.engine.runner import Runner
from branchwise.engine.tops import Tops, marks_of
from branchwise.engine.trie import Cursor, Meter
from branchwise.search.node import Node, Step
from branchwise.search.requests import Sample, Sampling
from branchwise.tasks.format import Codec, Ending
from branchwise.verifiers.features import TOP_TOKENS

Pick = tuple[int, float]  # a token, and its log-probability
Completed = list[tuple[Any, list[list[Step]]]]  # owners, each with the answer to its request


@dataclass(slots=True, eq=False)
class Order:
    """One Sample request."""

    owner: Any
    request: Sample
    meter: Meter
    results: dict[int, list[Step]] = field(default_factory=dict)  # by the draw's number
    ended: list[list[int]] = field(default_factory=list)  # the sequences of those results
    cancelled: bool = False


@dataclass(slots=True, weakref_slot=True, eq=False)
class Draft:
    """One sequence in flight: the draws of a request that have agreed on every token so far.

    Positions count from the start of the prompt.
    """

    order: Order
    draws: list[int]  # their numbers in the request
    cursor: Cursor
    sampling: Sampling
    max_tokens: int
    start: int  # where the solution began
    step_start: int  # where the step began, perhaps in the parent
    emitted: int  # where the tokens begin that are in no Step yet
    steps: tuple[Step, ...] = ()
    drawn: int = 0
    logprob: float = 0.0

    @classmethod
    def of(cls, order: Order, draws: list[int]) -> Self:
        parent, _, max_tokens, sampling = order.request.draws[draws[0]]
        cursor = Cursor(parent.tokens(), order.meter)
        end = len(cursor.tokens)
        start = end - parent.length
        return cls(order, draws, cursor, sampling, max_tokens, start, end - parent.open_tokens, end)

    @property
    def seed(self) -> int:
        """For a sampler that takes one small seed a sequence."""
        return self.order.request.draws[self.draws[0]].key % (2**31 - 1)

    def append(self, codec: Codec, token: int, logprob: float) -> bool:
        """Add a token, and say whether the draft is done."""
        tokens, until = self.cursor.tokens, self.order.request.until
        tokens.append(token)
        self.drawn += 1
        self.logprob += logprob
        ending = codec.ending(tokens, self.step_start, self.start)
        if ending is Ending.OPEN and self.drawn < self.max_tokens:
            return False
        self.step_start = len(tokens)
        done = ending is Ending.SOLUTION or self.drawn == self.max_tokens or until == "step"
        if done or until == "solution":
            self.steps += (_step(codec, tuple(tokens[self.emitted :]), self.logprob, ending),)
            self.emitted, self.logprob = len(tokens), 0.0
        return done

    def cut(self, codec: Codec) -> None:
        """End it unfinished, where it is."""
        if rest := tuple(self.cursor.tokens[self.emitted :]):
            self.steps += (_step(codec, rest, self.logprob, Ending.OPEN),)

    def deliver(self) -> Completed:
        """Hand in the finished steps. Returns the request's answer if they complete it."""
        order = self.order
        order.results |= {draw: list(self.steps) for draw in self.draws}
        order.ended.append(self.cursor.tokens)
        if len(order.results) < len(order.request.draws):
            return []
        return [(order.owner, [order.results[number] for number in sorted(order.results)])]


class Policy(ABC):
    runners: Sequence[Runner] = ()  # its torch models in this process
    states: Runner | None = None  # gives probes the hidden states of a model that runs elsewhere
    most_rows: int | None = None  # that one client may have in a decoding step
    free_rows = 0  # that take a decoding step hardly longer than one does
    is_paid = False  # whether it is a server that gets a key
    tops: Tops | None = None  # once it keeps them
    reads_any_tops = True  # False if it knows them only of text that it has just drawn

    def __init__(self, codec: Codec, context: int) -> None:
        self.codec = codec
        self.context = context

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether any draw is in flight."""

    @abstractmethod
    def submit(self, order: Order) -> None: ...

    @abstractmethod
    def step(self) -> Completed:
        """Advance the draws in flight by a little."""

    @abstractmethod
    def cancel(self, owners: Collection[Any]) -> None: ...

    @abstractmethod
    def likeliest(self, cursors: Sequence[Cursor], count: int) -> list[list[Pick]]:
        """The next tokens after each sequence, likeliest first."""

    @abstractmethod
    def likelihoods(
        self, wanted: Sequence[tuple[Sequence[int], Sequence[int], Meter]]
    ) -> list[list[float]]:
        """The log-probability of each token of each continuation, after its prefix."""

    def lacks(self, needs: Needs) -> str | None:
        """Which of a search's needs this back end cannot meet."""
        return None

    def keep_tops(self) -> bool:
        """From now on, keep what `measures_along` gives, if this back end can."""
        if not self.lacks(Needs(True, TOP_TOKENS)):
            self.tops = self.tops or Tops(len(self.codec.tokenizer))
        return self.tops is not None

    def measures_along(self, tokens: list[int], start: int, meter: Meter, name: str) -> list[float]:
        """How sure it was at each position from `start` on. Mostly that came with the draws."""
        assert self.tops
        found, missing = self.tops.along(marks := marks_of(tokens), start, name)
        if not missing:
            return found
        for at, top in zip(missing, self._tops_at(tokens, missing, meter), strict=True):
            self.tops.keep(marks[at + 1], 1, [top])
        return self.tops.along(marks, start, name)[0]

    def _tops_at(self, tokens: list[int], positions: list[int], meter: Meter) -> list[list[float]]:
        """Of a text that was drawn elsewhere or earlier. Each position takes a request."""
        tops = self.likeliest([Cursor(tokens[:at], meter) for at in positions], TOP_TOKENS)
        return [[logprob for _, logprob in top] for top in tops]

    def close(self) -> None:  # noqa: B027
        """End any other process that holds the model."""

    def in_flight(self) -> Iterator[list[int]]:
        """The sequences that the prefix cache has to keep."""
        return iter(())

    def drafts(self, owner: Any) -> list[Draft]:
        """An owner's sequences in flight, where this back end shows them."""
        return []

    def top_tokens(self, wanted: Sequence[tuple[Node, int, Meter]]) -> list[list[Step]]:
        cursors = [Cursor(node.tokens(), meter) for node, _, meter in wanted]
        tops = self.likeliest(cursors, max(count for _, count, _ in wanted))
        broods = []
        for (node, count, _), cursor, picks in zip(wanted, cursors, tops, strict=True):
            path, steps = cursor.tokens[len(cursor.tokens) - node.length :], []
            for token, logprob in picks[:count]:
                ending = self.codec.ending([*path, token], node.length - node.open_tokens)
                steps.append(_step(self.codec, (token,), logprob, ending))
            broods.append(steps)
        return broods


def _step(codec: Codec, tokens: tuple[int, ...], logprob: float, ending: Ending) -> Step:
    closed, finished = ending is not Ending.OPEN, ending is Ending.SOLUTION
    return Step(tokens, codec.text(tokens), logprob, closed, finished)
