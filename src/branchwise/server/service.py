"""From a request to jobs on the engine, and back to results."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from branchwise.engine.model_settings import PUBLIC_TESTS
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice_once
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.server.asked import Asked, Begun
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
from branchwise.server.worker import Busy, Workers
from branchwise.solver.escalation import Ascent
from branchwise.solver.solver import Solver
from branchwise.tasks.grading.structures import JsonGrader

SECONDS_OF_GRACE = 10.0  # past a request's time limit, for the engine to end its turn
WITHHELD = "I am not sure enough to answer this."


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


class Service:
    def __init__(
        self,
        catalogue: Catalogue,
        limits: Limits,
        metrics: Metrics | None = None,
        log: Log | None = None,
    ) -> None:
        """`metrics` are those of the service that it is to replace."""
        parts = catalogue.own.parts
        if any(PUBLIC_TESTS in (*p.settings.verifier, p.settings.outcome_verifier) for p in parts):
            raise InputError(
                f"with the verifier {PUBLIC_TESTS}, a request could hold the engine by running "
                "code; name another --verifier"
            )
        self.catalogue, self.limits = catalogue, limits
        self.workers = Workers({part.load(): part.settings.batch for part in parts}, limits)
        self.bundle = bundle.id if (bundle := catalogue.own.bundle) else None
        self.metrics, self.log, self.requests = metrics or Metrics(), log, 0  # in flight
        if not metrics:
            self.metrics.watch(self.workers, self.bundle)

    def close(self) -> None:
        self.workers.close()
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
        asked, notes = await asyncio.to_thread(self._prepare, request, client)
        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        solver = asked[0].solver
        may_be_replaced = solver.tiers or solver.settings.least_confidence
        if request.stream and not (request.is_structured or may_be_replaced):
            self._watch(client, [one.searches[0] for one in asked], request.stops, pieces)
        searching = [self._submit(client, solver)]

        async def answer() -> Answer:
            statuses = ["dropped"] * len(asked)
            try:
                with self.metrics.seconds.time():
                    await self._climb(request, asked, searching)
                found = await asyncio.to_thread(self._answer, request, asked, notes)
                statuses = [choice.search["status"] for choice in found.choices]
                if self.log:
                    await asyncio.to_thread(self._keep, self.log, id, request, asked, found)
                _check_shape(request, found)
                return found
            finally:
                for one, status in zip(asked, statuses, strict=True):
                    self.metrics.searches.labels(solver.method, status).inc()
                    self.metrics.tokens.inc(one.sampled)
                    self.metrics.lengths.observe(one.sampled)

        task, holding = asyncio.create_task(answer()), ExitStack()
        holding.enter_context(self.held())
        task.add_done_callback(lambda _: holding.close())
        task.add_done_callback(lambda _: searching[-1].cancel())
        task.add_done_callback(lambda _: pieces.put_nowait(None))
        return Running(task, pieces)

    async def _climb(
        self, request: Generation, asked: Sequence[Asked], searching: list[asyncio.Future[None]]
    ) -> None:
        """Tier by tier, within one time limit. `searching` gains the work of each."""
        solver, most = asked[0].solver, request.budget or self.limits.budget
        deadline = asked[0].searches[0].client.deadline

        def unsure(asked: Sequence[Asked]) -> list[Asked]:
            for one in asked:
                one.judge()
            below = solver.settings.escalate_below
            return [one for one in asked if one.ascent.goes_on(below) and one.sampled < most]

        while True:
            await self._within_limit(searching[-1])
            if not (asked := await asyncio.to_thread(unsure, asked)) or time.monotonic() > deadline:
                return
            client = Client(deadline, self.limits.rows)
            for one in asked:
                one.begin(client, most)
            searching.append(self._submit(client, asked[0].searches[-1].solver))

    async def score(self, request: Scoring) -> list[Row]:
        if not (solver := self.catalogue.own.scoring).engine.verifier:
            raise Refusal(400, "this server has no verifier")
        client = self._client()
        tree, nodes = await asyncio.to_thread(self._graft, request)

        def scoring() -> Search[None]:
            yield from tree.score(nodes)

        client.add(scoring(), tree)
        await self._within_limit(self._submit(client, solver))
        if not client.outputs:
            raise self._too_late()
        return [
            {"index": index, "score": node.score.mean, "uncertainty": node.score.deviation}
            for index, node in enumerate(nodes)
            if node.score
        ]

    def _client(self) -> Client:
        return Client(time.monotonic() + self.limits.seconds, self.limits.rows)

    def _prepare(self, request: Generation, client: Client) -> tuple[list[Asked], list[str]]:
        prompts = request.prompts()
        if len(prompts) * request.n > MOST_SEARCHES:
            raise Refusal(400, f"a request's prompts times n is at most {MOST_SEARCHES}", param="n")
        solvers, notes = self.catalogue.plan(request, self.limits.budget)
        if isinstance(request, Chat) and request.uses_tools:
            grader = CallGrader(request)
            solvers = [solver.with_grader(grader) for solver in solvers]
            posed = [[pose_with_tools(solvers[0], request)]]
        else:
            if request.json_schema:
                solvers = [solver.with_grader(JsonGrader()) for solver in solvers]
            parts = solvers[0].parts
            posed = [[pose(part, *numbered) for part in parts] for numbered in enumerate(prompts)]
        asked = [
            Asked(solver, Ascent(0, own[0][0]), [root for _, root in own])
            for own in posed
            for solver in solvers
        ]
        for one in asked:
            one.begin(client, self.limits.budget)
        return asked, notes

    def _watch(
        self,
        client: Client,
        searches: Sequence[Begun],
        stops: Sequence[str],
        pieces: asyncio.Queue[Piece | None],
    ) -> None:
        loop, policy = asyncio.get_running_loop(), searches[0].solver.engine.policy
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

    def _answer(self, request: Generation, asked: Sequence[Asked], notes: list[str]) -> Answer:
        first = [one.searches[0] for one in asked]
        if not (first[0].client.outputs or any(search.tree.unique for search in first)):
            raise self._too_late()
        choices = [self._choice(request, one, notes) for one in asked]
        prompts = sum(len(search.tree.root.step.tokens) for search in first[:: request.n])
        return Answer(choices, prompts, sum(one.sampled for one in asked))

    def _choice(self, request: Generation, asked: Asked, notes: list[str]) -> Choice:
        result, (solver, tree, job, client) = asked.outcome()
        if any(one.job not in one.client.outputs for one in asked.searches):
            notes = [*notes, f"the search was cut at the limit of {self.limits.seconds:g} seconds"]
        row, shown = dict(result.row()), ["answer", "score", "status", "tokens"]
        shown += [key for key in ("confidence", "tier") if key in row]
        found = {key: row[key] for key in shown + ["candidates"] * request.candidates}
        found |= solver.settings.model_dump(include={"method", "temperature", "budget"})
        # A solution that states no answer, or is cut short, is still the model's reply.
        text = result.solution or solver.judge.text(best_leaf(tree))
        text = text if request.json_schema else before_stops(text, request.stops)
        text = WITHHELD if result.status == "unsure" else text
        whole = job in client.outputs and result.status in ("ok", "no_answer", "unsure")
        if result.tier:
            self.metrics.tiers.labels(result.tier).inc()
        found |= {"seed": solver.seed, "notes": notes} | (
            {"bundle": self.bundle} if self.bundle else {}
        )
        if result.confidence is not None:
            self.metrics.confidence.labels(self.bundle or "").observe(result.confidence)
        calls = json.loads(result.answer) if request.uses_tools and result.answer else []
        return Choice("" if calls else text, whole, found, calls)

    def _keep(
        self, log: Log, id: str, request: Generation, asked: Sequence[Asked], answer: Answer
    ) -> None:
        """A log that cannot be written costs no request its answer."""
        pairs = zip(asked, answer.choices, strict=True)
        replies = [
            (one.ascent.problem.question, choice.text, choice.search) for one, choice in pairs
        ]
        try:
            log.keep(id, samples_of(request, replies))
        except OSError as error:
            notice_once(f"error: requests are not logged: {error}")
            self.metrics.faults.labels("log").inc()

    def _graft(self, request: Scoring) -> tuple[Tree, list[Node]]:
        codec = (solver := self.catalogue.own.scoring).engine.policy.codec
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

    def _submit(self, client: Client, solver: Solver) -> asyncio.Future[None]:
        try:
            return asyncio.wrap_future(self.workers.of[solver.engine].submit(client))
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
