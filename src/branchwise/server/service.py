"""From a request to jobs on the engine, and back to results."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from branchwise.engine.model_settings import PUBLIC_TESTS
from branchwise.engine.scheduler import Job
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice_once
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.server.catalogue import Catalogue
from branchwise.server.feedback import samples_of
from branchwise.server.guard import Refusal
from branchwise.server.limits import Limits
from branchwise.server.log import Log
from branchwise.server.metrics import Metrics
from branchwise.server.posing import check_fit, pose
from branchwise.server.schemas import MOST_SEARCHES, Chat, Generation, Scoring
from branchwise.server.sharing import Client
from branchwise.server.texts import Settled, before_stops, best_leaf
from branchwise.server.tools import CallGrader, pose_with_tools
from branchwise.server.worker import Busy, Worker
from branchwise.solver.judging import Done
from branchwise.solver.solver import Solver
from branchwise.tasks.grading.structures import JsonGrader
from branchwise.tasks.problem import Problem

SECONDS_OF_GRACE = 10.0  # past a request's time limit, for the engine to end its turn


class Choice(NamedTuple):
    text: str
    whole: bool  # False if a limit cut it short
    search: Row  # what was found, and how
    calls: Sequence[Row] = ()  # of tools, in place of a text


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
    def __init__(
        self,
        catalogue: Catalogue,
        limits: Limits,
        metrics: Metrics | None = None,
        log: Log | None = None,
    ) -> None:
        """`metrics` are those of the service that it is to replace."""
        own = catalogue.own.settings
        if PUBLIC_TESTS in (*own.verifier, own.outcome_verifier):
            raise InputError(
                f"with the verifier {PUBLIC_TESTS}, a request could hold the engine by running "
                "code; name another --verifier"
            )
        self.catalogue, self.limits, self.engine = catalogue, limits, catalogue.own.load()
        self.worker = Worker(self.engine, own.batch, limits)
        self.bundle = bundle.id if (bundle := catalogue.own.bundle) else None
        self.metrics, self.log, self.requests = metrics or Metrics(), log, 0  # in flight
        if not metrics:
            self.metrics.watch(self.worker, self.bundle)

    def close(self) -> None:
        self.worker.close()
        self.catalogue.own.close()

    @contextmanager
    def held(self) -> Iterator[None]:
        """It is not closed meanwhile."""
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def start(self, request: Generation, id: str) -> Running:
        """Refusals come at once."""
        client = self._client()
        # Tokenising and grading can take seconds, which the other requests must not wait.
        searches, notes = await asyncio.to_thread(self._prepare, request, client)
        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        if request.stream and not request.is_structured:
            self._watch(client, searches, request.stops, pieces)
        searching = self._submit(client)

        async def answer() -> Answer:
            statuses = ["dropped"] * len(searches)
            try:
                with self.metrics.seconds.time():
                    await self._within_limit(searching)
                found = await asyncio.to_thread(self._answer, request, client, searches, notes)
                statuses = [choice.search["status"] for choice in found.choices]
                if self.log:
                    await asyncio.to_thread(self._keep, self.log, id, request, searches, found)
                _check_shape(request, found)
                return found
            finally:
                for search, status in zip(searches, statuses, strict=True):
                    self.metrics.searches.labels(search.solver.settings.method, status).inc()
                    self.metrics.tokens.inc(search.tree.sampled)
                    self.metrics.lengths.observe(search.tree.sampled)

        task, holding = asyncio.create_task(answer()), ExitStack()
        holding.enter_context(self.held())
        task.add_done_callback(lambda _: holding.close())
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
        if isinstance(request, Chat) and request.uses_tools:
            grader = CallGrader(request)
            solvers = [solver.with_grader(grader) for solver in solvers]
            posed = [pose_with_tools(solvers[0], request)]
        else:
            posed = [pose(solvers[0], *numbered) for numbered in enumerate(prompts)]
        if request.json_schema:
            solvers = [solver.with_grader(JsonGrader()) for solver in solvers]
        searches = []
        for problem, root in posed:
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
        text = result.solution or solver.judge.text(best_leaf(tree))
        text = text if request.json_schema else before_stops(text, request.stops)
        whole = job in client.outputs and result.status in ("ok", "no_answer")
        found |= {"seed": solver.seed, "notes": notes} | (
            {"bundle": self.bundle} if self.bundle else {}
        )
        if result.confidence is not None:
            self.metrics.confidence.labels(self.bundle or "").observe(result.confidence)
        calls = json.loads(result.answer) if request.uses_tools and result.answer else []
        return Choice("" if calls else text, whole, found, calls)

    def _keep(
        self, log: Log, id: str, request: Generation, searches: Sequence[_Search], answer: Answer
    ) -> None:
        """A log that cannot be written costs no request its answer."""
        pairs = zip(searches, answer.choices, strict=True)
        replies = [(one.problem.question, choice.text, choice.search) for one, choice in pairs]
        try:
            log.keep(id, samples_of(request, replies))
        except OSError as error:
            notice_once(f"error: requests are not logged: {error}")
            self.metrics.faults.labels("log").inc()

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


def _check_shape(request: Generation, answer: Answer) -> None:
    """Where a program reads the reply, it gets one that fits or an error."""
    for choice in answer.choices if request.is_structured else ():
        if choice.search["status"] != "ok":
            wanted = "fits the schema" if request.json_schema else "keeps to the tools"
            more = "" if choice.whole else "; allow it more tokens"
            raise Refusal(422, f"the search found no reply that {wanted}{more}", "no_fitting_reply")
