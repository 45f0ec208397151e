"""From a request to jobs on the engine, and back to results."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from branchwise.engine.model_settings import PUBLIC_TESTS
from branchwise.engine.scheduler import Job
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.server.catalogue import Catalogue
from branchwise.server.guard import Refusal
from branchwise.server.limits import Limits
from branchwise.server.posing import check_fit, pose
from branchwise.server.schemas import MOST_SEARCHES, Generation, Scoring
from branchwise.server.sharing import Client
from branchwise.server.texts import Settled, before_stops, best_leaf
from branchwise.server.worker import Busy, Worker
from branchwise.solver.judging import Done
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem

SECONDS_OF_GRACE = 10.0  # past a request's time limit, for the engine to end its turn


class Choice(NamedTuple):
    text: str
    whole: bool  # False if a limit cut it short
    search: Row  # what was found, and how


class Answer(NamedTuple):
    choices: list[Choice]
    prompt_tokens: int
    sampled_tokens: int


class Piece(NamedTuple):
    choice: int
    text: str


class Running(NamedTuple):
    answer: asyncio.Task[Answer]  # cancelling it drops the searches
    pieces: asyncio.Queue[Piece | None]  # text as it is settled, and None once the task is done


class _Search(NamedTuple):
    solver: Solver
    problem: Problem
    tree: Tree
    job: Job[list[Node]]


class Service:
    def __init__(self, catalogue: Catalogue, limits: Limits) -> None:
        own = catalogue.own.settings
        if PUBLIC_TESTS in (*own.verifier, own.outcome_verifier):
            raise InputError(
                f"with the verifier {PUBLIC_TESTS}, a request could hold the engine by running "
                "code; name another --verifier"
            )
        self.catalogue, self.limits, self.engine = catalogue, limits, catalogue.own.load()
        self.worker = worker = Worker(self.engine, catalogue.own.settings.batch, limits)
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "branchwise", "registry": self.registry}
        self.refusals = Counter("refusals", "Requests refused", ["status"], **ours)
        self._searches = Counter("searches", "Searches ended", ["method", "status"], **ours)
        self._tokens = Counter("sampled_tokens", "Tokens sampled", **ours)
        self._seconds = Histogram("search_seconds", "From arrival to answer", **ours)
        Gauge("running", "Jobs in the batch", **ours).set_function(lambda: len(self.engine.active))
        Gauge("waiting", "Requests in the queue", **ours).set_function(lambda: worker.waiting)

    async def start(self, request: Generation) -> Running:
        """Refusals come at once."""
        client = self._client()
        # Tokenising and grading can take seconds, which the other requests must not wait.
        searches, notes = await asyncio.to_thread(self._prepare, request, client)
        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        if request.stream:
            self._watch(client, searches, request.stops, pieces)
        searching = self._submit(client)

        async def answer() -> Answer:
            statuses = ["dropped"] * len(searches)
            try:
                with self._seconds.time():
                    await self._within_limit(searching)
                found = await asyncio.to_thread(self._answer, request, client, searches, notes)
                statuses = [choice.search["status"] for choice in found.choices]
                return found
            finally:
                for search, status in zip(searches, statuses, strict=True):
                    self._searches.labels(search.solver.settings.method, status).inc()
                    self._tokens.inc(search.tree.sampled)

        task = asyncio.create_task(answer())
        task.add_done_callback(lambda _: searching.cancel())
        task.add_done_callback(lambda _: pieces.put_nowait(None))
        return Running(task, pieces)

    async def score(self, request: Scoring) -> list[Row]:
        if not self.engine.verifier:
            raise Refusal(400, "this server has no verifier")
        client = self._client()
        tree, nodes = await asyncio.to_thread(self._graft, request)

        def scoring() -> Search[None]:
            yield from tree.score(nodes)

        client.add(scoring(), tree)
        await self._within_limit(self._submit(client))
        if not client.outputs:
            raise self._too_late()
        return [
            {"index": index, "score": node.score.mean, "uncertainty": node.score.deviation}
            for index, node in enumerate(nodes)
            if node.score
        ]

    def _client(self) -> Client:
        return Client(time.monotonic() + self.limits.seconds, self.limits.rows)

    def _prepare(self, request: Generation, client: Client) -> tuple[list[_Search], list[str]]:
        prompts = request.prompts()
        if len(prompts) * request.n > MOST_SEARCHES:
            raise Refusal(400, f"a request's prompts times n is at most {MOST_SEARCHES}", param="n")
        solvers, notes = self.catalogue.plan(request, self.limits.budget)
        searches = []
        for problem, root in [pose(solvers[0], *numbered) for numbered in enumerate(prompts)]:
            for solver in solvers:
                tree = solver.tree(root)
                searches.append(
                    _Search(solver, problem, tree, client.add(solver.search(tree), tree))
                )
        return searches, notes

    def _watch(
        self,
        client: Client,
        searches: Sequence[_Search],
        stops: Sequence[str],
        pieces: asyncio.Queue[Piece | None],
    ) -> None:
        loop, policy = asyncio.get_running_loop(), self.engine.policy
        watched = {
            s.job: (n, Settled(s.job, s.tree, policy, stops)) for n, s in enumerate(searches)
        }

        def watch() -> None:
            for job in client.running:
                start, (number, settled) = time.perf_counter(), watched[job]
                if news := settled.news():
                    loop.call_soon_threadsafe(pieces.put_nowait, Piece(number, news))
                job.seconds += time.perf_counter() - start

        client.watch = watch

    def _answer(
        self, request: Generation, client: Client, searches: Sequence[_Search], notes: list[str]
    ) -> Answer:
        if not (client.outputs or any(search.tree.unique for search in searches)):
            raise self._too_late()
        choices = [self._choice(request, client, search, notes) for search in searches]
        prompts = sum(len(search.tree.root.step.tokens) for search in searches[:: request.n])
        return Answer(choices, prompts, sum(search.tree.sampled for search in searches))

    def _choice(
        self, request: Generation, client: Client, search: _Search, notes: list[str]
    ) -> Choice:
        solver, problem, tree, job = search
        if (solutions := client.outputs.get(job)) is None:
            notes = [*notes, f"the search was cut at the limit of {self.limits.seconds:g} seconds"]
            solutions = [n for n in tree.nodes if n.finished and (n.score or not tree.has_verifier)]
        forwarded = job.policy_meter.tokens, job.verifier_meter.tokens
        result = solver.result(Done(0, problem, tree, solutions, forwarded))
        row, shown = dict(result.row()), ["answer", "score", "status", "tokens"]
        shown += ["confidence"] * ("confidence" in row)
        found = {key: row[key] for key in shown + ["candidates"] * request.candidates}
        found |= solver.settings.model_dump(include={"method", "temperature", "budget"})
        # A solution that states no answer, or is cut short, is still the model's reply.
        text = before_stops(result.solution or solver.judge.text(best_leaf(tree)), request.stops)
        whole = job in client.outputs and result.status in ("ok", "no_answer")
        return Choice(text, whole, found | {"seed": solver.seed, "notes": notes})

    def _graft(self, request: Scoring) -> tuple[Tree, list[Node]]:
        solver, codec = self.catalogue.own, self.engine.policy.codec
        _, root = pose(solver, 0, request.question)
        texts = [step.strip() + codec.format.separator for step in request.steps]
        texts[-1] = texts[-1].strip() if request.finished else texts[-1]
        steps = [*map(Step, codec.steps(texts, request.finished, foreign=True), texts)]
        steps[-1] = steps[-1]._replace(finished=request.finished)
        if not all(step.tokens for step in steps):
            raise Refusal(400, "a step is empty", param="steps")
        check_fit(solver, [*root.tokens, *(token for step in steps for token in step.tokens)])
        tree = solver.tree(root)
        return tree, tree.graft(steps)

    def _submit(self, client: Client) -> asyncio.Future[None]:
        try:
            return asyncio.wrap_future(self.worker.submit(client))
        except Busy:
            raise Refusal(429, "the queue is full", "rate_limit_exceeded") from None

    async def _within_limit(self, work: asyncio.Future[None]) -> None:
        """The worker keeps the time limit, unless its engine is stuck."""
        if (await asyncio.wait([work], timeout=self.limits.seconds + SECONDS_OF_GRACE))[1]:
            work.cancel()
            raise self._too_late()
        work.result()

    def _too_late(self) -> Refusal:
        message = f"nothing was found within the limit of {self.limits.seconds:g} seconds"
        return Refusal(504, message, "timeout")
