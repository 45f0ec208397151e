"""Runs many problems' searches at once, and answers their requests in batches."""

import functools
import itertools
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from branchwise.engine.embedder import Embedder, StateEmbedder, Wanted
from branchwise.engine.policy import Order, Policy
from branchwise.engine.scorers import Scorer
from branchwise.engine.states import StateReader
from branchwise.engine.trie import Cursor, Meter
from branchwise.errors import InputError
from branchwise.models.loading import any_shape_attention
from branchwise.search.node import Node, Value
from branchwise.search.requests import (
    Embed,
    Likelihood,
    Pause,
    Prefill,
    Request,
    Sample,
    Score,
    Search,
    TopTokens,
)

T = TypeVar("T")
HELD_SHARE = 0.5  # of the active clients, at which their requests for scores are answered
MOST_HELD_TURNS = 16
MOST_TURNS_WITHOUT_DECODING = 4
CLIENT_SECONDS_A_TURN = 0.002  # after which its further jobs wait for the next turn


@dataclass(eq=False)
class Job(Generic[T]):
    search: Search[T]
    live: Callable[[], Iterable[Sequence[int]]] = tuple  # the paths that it may still continue
    policy_meter: Meter = field(default_factory=Meter)
    verifier_meter: Meter = field(default_factory=Meter)
    client: object = field(default_factory=object)  # jobs with the same one share a part of a batch
    seconds: float = 0.0  # of the engine's time that went to it alone, which decoding does not


_WithJobs = list[tuple[Job[Any], T]]


class Engine:
    def __init__(
        self,
        policy: Policy,
        verifier: Scorer | None = None,
        outcome: Scorer | None = None,
        embedder: Embedder | StateEmbedder | None = None,
    ) -> None:
        self.policy = policy
        self.verifier = verifier or outcome
        self.outcome = outcome or verifier  # scores finished paths
        self.embedder = embedder
        self.readers: list[StateReader] = []  # of the probes
        self._sampling_seconds = 0.0
        self.scorers = [*dict.fromkeys(filter(None, [verifier, outcome]))]
        self.runners = [*policy.runners, *(runner for s in self.scorers for runner in s.runners)]
        self.context = min([policy.context, *(scorer.context for scorer in self.scorers)])
        self.active: dict[Job[Any], None] = {}  # an ordered set, oldest first
        self._replies: list[tuple[Job[Any], Any]] = []  # for the jobs that can go on
        self._held: list[tuple[Job[Any], Request]] = []
        self._held_for = self._undecoded_for = 0
        # The others read text, in tokens of their own.
        self._path_runners = [one for one in dict.fromkeys(self.runners) if one.reads_paths]
        for runner in self._path_runners:
            runner.live = functools.partial(_live_paths, weakref.ref(self))

    def run(
        self, jobs: Iterable[Job[T]], batch: int, stopped: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[Job[T], T]]:
        """Each job with its result, as it ends. At most `batch` jobs are in flight.

        Where they do not fit in a model's cache together, the youngest wait for the others.
        """
        if self.active:
            raise RuntimeError("this engine is in the middle of another run")
        jobs, room = iter(jobs), batch
        try:
            while not stopped():
                while len(self.active) < room and (job := next(jobs, None)):
                    self.admit(job)
                if not self.active:
                    return
                waiting = [*self.active][room:]
                yield from (ended := self.advance({job.client for job in waiting}))
                room = min(batch, room + len(ended))
                for runner in (runner for runner in self.runners if runner.crowded):
                    runner.crowded, room = False, max(1, min(room, len(self.active)) * 2 // 3)
        finally:
            if self.active:
                self.reset()

    def free_rows_a_job(self) -> float:
        return self.policy.free_rows / max(len(self.active), 1)

    def take_sampling_seconds(self) -> float:
        """The time spent on draws since this was last asked. Batches allow no finer account."""
        seconds, self._sampling_seconds = self._sampling_seconds, 0.0
        return seconds

    def admit(self, job: Job[Any]) -> None:
        self.active[job] = None
        self._replies.append((job, None))

    def advance(self, resting: Collection[object] = ()) -> list[tuple[Job[Any], Any]]:
        """A little work for the active jobs. Returns those that end, with their results.

        The jobs of `resting` clients only have their draws decoded.
        """
        asked, ended, later = self._resume(resting)
        with torch.inference_mode(), any_shape_attention():
            replies = self._answer(self._due(asked))
            self._replies = later + replies  # before the step, which may fail for one job alone
            # Decoding waits while jobs are about to add rows, which keeps batches full.
            self._undecoded_for += 1
            overdue = self._undecoded_for > MOST_TURNS_WITHOUT_DECODING
            if self.policy.busy and not ended and (overdue or not replies):
                self._undecoded_for = 0
                start = time.perf_counter()
                self._replies += self.policy.step()
                self._sampling_seconds += time.perf_counter() - start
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
        self, resting: Collection[object]
    ) -> tuple[_WithJobs[Request], _WithJobs[Any], _WithJobs[Any]]:
        """The jobs' next requests, the results of those that end, and the replies that wait."""
        asked, ended, later = [], [], []
        spent: dict[object, float] = defaultdict(float)
        for job, reply in self._replies:
            if job.client in resting or spent[job.client] > CLIENT_SECONDS_A_TURN:
                later.append((job, reply))
                continue
            start = time.perf_counter()
            try:
                asked.append((job, job.search.send(reply)))
            except StopIteration as stop:
                del self.active[job]
                ended.append((job, stop.value))
            job.seconds += (seconds := time.perf_counter() - start)
            spent[job.client] += seconds
        return asked, ended, later

    def _due(self, asked: list[tuple[Job[T], Request]]) -> list[tuple[Job[T], Request]]:
        """Requests for scores wait a little for company, as a small batch wastes a forward pass."""
        if not self.policy.runners:  # another process samples, and would stand idle
            return asked
        self._held += [one for one in asked if isinstance(one[1], Score)]
        due = [one for one in asked if not isinstance(one[1], Score)]
        if not self._held:
            return due
        self._held_for += 1
        asking = {job.client for job, _ in self._held}
        enough = len(asking) >= HELD_SHARE * len({job.client for job in self.active})
        if enough or self._held_for > MOST_HELD_TURNS or not self.policy.busy:
            due, self._held, self._held_for = due + self._held, [], 0
        return due

    def _answer(self, asked: list[tuple[Job[T], Request]]) -> list[tuple[Job[T], Any]]:
        """Start the requests for samples, and answer all others, in one batch a kind."""
        items: dict[type, list[tuple[Job[T], list[Any]]]] = defaultdict(list)
        for job, request in asked:
            if isinstance(request, Sample) and request.draws:
                start = time.perf_counter()
                self.policy.submit(Order(job, request, job.policy_meter))
                job.seconds += (seconds := time.perf_counter() - start)
                self._sampling_seconds += seconds
            else:
                items[type(request)].append((job, _items(job, request)))
        handlers: dict[type, Callable[[list[Any]], list[Any]]] = {
            Score: self._score,
            Embed: self._embed,
            TopTokens: self.policy.top_tokens,
            Likelihood: self.policy.likelihoods,
            Prefill: self._prefill,
        }
        replies = []
        for kind, lists in items.items():
            wanted = [item for _, own in lists for item in own]
            start = time.perf_counter()
            answers = iter(handlers[kind](wanted) if wanted else [])
            seconds_an_item = (time.perf_counter() - start) / max(len(wanted), 1)
            for job, own in lists:
                job.seconds += seconds_an_item * len(own)
                replies.append((job, [*itertools.islice(answers, len(own))]))
        return replies

    def _prefill(self, wanted: list[tuple[Prefill, Job[Any]]]) -> list[Any]:
        for (tokens, for_verifiers), job in wanted:
            for runner in self._path_runners:
                if runner in self.policy.runners:
                    runner.prefill(Cursor([*tokens], job.policy_meter))
                elif for_verifiers:
                    runner.prefill(Cursor([*tokens], job.verifier_meter))
        return []

    def _score(self, wanted: list[tuple[Node, Meter]]) -> list[Value]:
        values: dict[Node, Value] = {}
        for scorer in self.scorers:
            own = [
                w for w in wanted if scorer is (self.outcome if w[0].finished else self.verifier)
            ]
            if own:
                values.update(zip((node for node, _ in own), scorer.score(own), strict=True))
        return [values[node] for node, _ in wanted]

    def _embed(self, wanted: list[Wanted]) -> list[Any]:
        if self.embedder is None:
            raise InputError("this search embeds steps, so it needs an embedder")
        return self.embedder.embed(wanted)


def _live_paths(reference: "weakref.ref[Engine]") -> Iterator[Sequence[int]]:
    """The reference is weak, as a cycle would keep a dropped engine's models in memory."""
    if engine := reference():
        yield from engine.policy.in_flight()
        for job in engine.active:
            yield from job.live()


def _items(job: Job[Any], request: Request) -> list[Any]:
    match request:
        case Score(nodes):
            return [(node, job.verifier_meter) for node in nodes]
        case TopTokens(nodes, counts):
            return [(*wanted, job.policy_meter) for wanted in zip(nodes, counts, strict=True)]
        case Likelihood(pairs):
            return [(*pair, job.policy_meter) for pair in pairs]
        case Embed(texts, nodes):
            return [(*wanted, job.policy_meter) for wanted in itertools.zip_longest(texts, nodes)]
        case Prefill():
            return [(request, job)]
        case Sample() | Pause():
            return []
    raise TypeError(f"a search yielded {request!r:.80}; call the tree's methods with `yield from`")
