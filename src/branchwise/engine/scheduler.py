"""Runs many problems' searches at once, and answers their requests in batches."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from branchwise.engine.embedder import Embedder
from branchwise.engine.policy import Order, Policy
from branchwise.engine.scorers import Scorer
from branchwise.engine.trie import Meter
from branchwise.errors import InputError
from branchwise.search.node import Node, Value
from branchwise.search.requests import Embed, Likelihood, Request, Sample, Score, Search, TopTokens

T = TypeVar("T")
HELD_SHARE = 0.5  # of the active jobs, at which their requests for scores are answered
MOST_HELD_TURNS = 16


@dataclass(eq=False)
class Job(Generic[T]):
    search: Search[T]
    live: Callable[[], Iterable[Sequence[int]]] = tuple  # the paths that it may still continue
    policy_meter: Meter = field(default_factory=Meter)
    verifier_meter: Meter = field(default_factory=Meter)


class Engine:
    def __init__(
        self,
        policy: Policy,
        verifier: Scorer | None = None,
        outcome: Scorer | None = None,
        embedder: Embedder | None = None,
    ) -> None:
        self.policy = policy
        self.verifier = verifier or outcome
        self.outcome = outcome or verifier  # scores finished paths
        self.embedder = embedder
        self.scorers = [*dict.fromkeys(filter(None, [verifier, outcome]))]
        self.runners = [*policy.runners, *(runner for s in self.scorers for runner in s.runners)]
        self.context = min([policy.context, *(scorer.context for scorer in self.scorers)])
        self.active: dict[Job[Any], None] = {}  # an ordered set, oldest first
        self._replies: list[tuple[Job[Any], Any]] = []  # for the jobs that can go on
        self._held: list[tuple[Job[Any], Request]] = []
        self._held_for = 0
        live: Any = weakref.WeakMethod(self._live)  # a cycle would keep a dropped engine's models
        for runner in self.runners:
            if runner.live is tuple:
                runner.live = lambda: live()()

    def run(self, jobs: Iterable[Job[T]], batch: int) -> Iterator[tuple[Job[T], T]]:
        """Each job with its result, as it ends. At most `batch` jobs are in flight."""
        if self.active:
            raise RuntimeError("this engine is in the middle of another run")
        jobs = iter(jobs)
        try:
            while True:
                for job in itertools.islice(jobs, batch - len(self.active)):
                    self.admit(job)
                if not self.active:
                    return
                yield from self.advance()
        finally:
            if self.active:
                self.reset()

    def admit(self, job: Job[Any]) -> None:
        self.active[job] = None
        self._replies.append((job, None))

    def advance(self) -> list[tuple[Job[Any], Any]]:
        """A little work for the active jobs. Returns those that end, with their results."""
        asked, ended = self._resume(self._replies)
        with torch.inference_mode():
            self._replies = self._answer(self._due(asked))
            # Decode only when no job is about to add rows, which keeps batches full.
            if not (self._replies or ended) and self.policy.busy:
                self._replies = self.policy.step()
        return ended

    def drop(self, jobs: Collection[Job[Any]]) -> None:
        self.policy.cancel(jobs)
        self._replies = [reply for reply in self._replies if reply[0] not in jobs]
        self._held = [held for held in self._held if held[0] not in jobs]
        self.active = {job: None for job in self.active if job not in jobs}

    def reset(self) -> None:
        """After an interruption, perhaps between claiming slots and filling them."""
        self.drop(self.active)
        for runner in self.runners:
            runner.clear()

    def _resume(
        self, replies: list[tuple[Job[T], Any]]
    ) -> tuple[list[tuple[Job[T], Request]], list[tuple[Job[T], T]]]:
        asked, ended = [], []
        for job, reply in replies:
            try:
                asked.append((job, job.search.send(reply)))
            except StopIteration as stop:
                del self.active[job]
                ended.append((job, stop.value))
        return asked, ended

    def _due(self, asked: list[tuple[Job[T], Request]]) -> list[tuple[Job[T], Request]]:
        """Requests for scores wait a little for company, as a small batch wastes a forward pass."""
        if not self.policy.runners:  # another process samples, and would stand idle
            return asked
        self._held += [one for one in asked if isinstance(one[1], Score)]
        due = [one for one in asked if not isinstance(one[1], Score)]
        self._held_for += bool(self._held)
        enough = len(self._held) >= HELD_SHARE * len(self.active)
        if enough or self._held_for > MOST_HELD_TURNS or not self.policy.busy:
            due, self._held, self._held_for = due + self._held, [], 0
        return due

    def _answer(self, asked: list[tuple[Job[T], Request]]) -> list[tuple[Job[T], Any]]:
        """Start the requests for samples, and answer all others, in one batch a kind."""
        items: dict[type, list[tuple[Job[T], list[Any]]]] = defaultdict(list)
        for job, request in asked:
            if isinstance(request, Sample) and request.draws:
                self.policy.submit(Order(job, request, job.policy_meter))
            else:
                items[type(request)].append((job, _items(job, request)))
        handlers: dict[type, Callable[[list[Any]], list[Any]]] = {
            Score: self._score,
            Embed: self._embed,
            TopTokens: self.policy.top_tokens,
            Likelihood: self.policy.likelihoods,
        }
        replies = []
        for kind, lists in items.items():
            wanted = [item for _, own in lists for item in own]
            answers = iter(handlers[kind](wanted) if wanted else [])
            replies += [(job, [*itertools.islice(answers, len(own))]) for job, own in lists]
        return replies

    def _score(self, wanted: list[tuple[Node, Meter]]) -> list[Value]:
        values: dict[Node, Value] = {}
        for scorer in self.scorers:
            own = [
                w for w in wanted if scorer is (self.outcome if w[0].finished else self.verifier)
            ]
            if own:
                values.update(zip((node for node, _ in own), scorer.score(own), strict=True))
        return [values[node] for node, _ in wanted]

    def _embed(self, texts: list[str]) -> list[Any]:
        if self.embedder is None:
            raise InputError("this search embeds steps, so it needs an embedder")
        return self.embedder.embed(texts)

    def _live(self) -> Iterator[Sequence[int]]:
        yield from self.policy.in_flight()
        for job in self.active:
            yield from job.live()


def _items(job: Job[Any], request: Request) -> list[Any]:
    match request:
        case Score(nodes):
            return [(node, job.verifier_meter) for node in nodes]
        case TopTokens(nodes, counts):
            return [(*wanted, job.policy_meter) for wanted in zip(nodes, counts, strict=True)]
        case Likelihood(pairs):
            return [(*pair, job.policy_meter) for pair in pairs]
        case Embed(texts):
            return list(texts)
        case Sample():
            return []
    raise TypeError(f"a search yielded {request!r:.80}; call the tree's methods with `yield from`")
