"""How the requests on a server share the engine: by rows in a batch, and by time."""

import statistics
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from branchwise.engine.scheduler import Job
from branchwise.search.requests import (
    Embed,
    Prefill,
    Request,
    Sample,
    Score,
    Search,
    T,
    TopTokens,
    relayed,
)
from branchwise.search.tree import Tree

LEAST_ROWS = 8  # a share is never smaller, as so few cost little more than one
MOST_OF_THE_TIME = 1 / 3  # that one client has the engine to itself, while there are others


@dataclass(eq=False)
class Client:
    """One HTTP request, with a job for each of its searches."""

    deadline: float  # on the monotonic clock
    most_rows: int
    watch: Callable[[], None] | None = None  # called on the engine's thread, after every turn
    waiting: deque[Job[Any]] = field(default_factory=deque)
    running: list[Job[Any]] = field(default_factory=list)
    outputs: dict[Job[Any], Any] = field(default_factory=dict)

    rows: int = LEAST_ROWS  # its share of a batch
    appetite: int = 0  # the most rows that one of its jobs has asked for at once
    debt: float = 0.0  # seconds that it has had the engine to itself, beyond its part

    def add(self, search: Search[T], tree: Tree) -> Job[T]:
        job = Job(self._in_slices(search, tree), tree.live_paths, client=self)
        self.waiting.append(job)
        return job

    def _in_slices(self, search: Search[T], tree: Tree) -> Search[T]:
        """The same search, with no request large enough to keep the others waiting."""
        prompt = tree.root.step.tokens
        for end in range(self.most_rows, len(prompt), self.most_rows):
            yield Prefill(prompt[:end], tree.has_verifier)
        return (yield from relayed(search, self._sliced))

    def _sliced(self, request: Request) -> Search[Any]:
        if not isinstance(request, Sample | Score | Embed | TopTokens):
            return (yield request)
        reply: list[Any] = []
        count = len(request[0])
        self.appetite = max(self.appetite, count)
        while (start := len(reply)) < count:
            # The policy shares its rows out anew at every token.
            size = self.most_rows if isinstance(request, Sample) else self.rows
            reply += yield _part(request, slice(start, start + size))
        return reply


def _part(request: Sample | Score | Embed | TopTokens, part: slice) -> Request:
    match request:
        case Sample(draws, until):
            return Sample(draws[part], until)
        case TopTokens(nodes, counts):
            return TopTokens(nodes[part], counts[part])
        case Score(nodes):
            return Score(nodes[part])
    return Embed(request.texts[part], request.nodes[part])


def fair_rows(clients: Sequence[Client], most: int) -> int:
    """What the middle client wants. So equals are not held back, and a giant is."""
    wanted = statistics.median_low(one.appetite * len(one.running) for one in clients)
    return min(max(wanted, LEAST_ROWS), most)


def settle_debts(clients: Collection[Client], seconds: float) -> None:
    """After a turn of so many seconds."""
    for client in clients:
        own = sum(job.seconds for job in client.running)
        excess = own - MOST_OF_THE_TIME * seconds
        client.debt = max(0.0, client.debt + excess) if len(clients) > 1 else 0.0
        for job in client.running:
            job.seconds = 0.0


def resting(clients: Collection[Client]) -> set[Client]:
    """Those in debt. If all are, the one that owes least goes on."""
    least = min((client.debt for client in clients), default=0.0)
    return {client for client in clients if client.debt > least}
