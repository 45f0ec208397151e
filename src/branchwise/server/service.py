"""From a request to a job on the engine, and back to a result."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from branchwise.engine.scheduler import Job
from branchwise.files import Row
from branchwise.search.methods.sample import SAMPLES
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search
from branchwise.search.run import METHODS
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Tree
from branchwise.server.guard import Refusal
from branchwise.server.schemas import Chat, Completion, Scoring
from branchwise.server.worker import Busy, Worker
from branchwise.settings import unknown
from branchwise.solver.results import Result
from branchwise.solver.solver import Done, Solver
from branchwise.tasks.problem import Problem


class Limits(NamedTuple):
    budget: int  # sampled tokens a request
    queue: int  # requests that wait for a place in the batch
    request_bytes: int


class Answer(NamedTuple):
    result: Result
    prompt_tokens: int


class Service:
    def __init__(
        self, solver: Solver, name: str, limits: Limits, defaults: Callable[[str], SearchSettings]
    ) -> None:
        """`defaults` gives the settings of another method than the solver's own."""
        self.solver, self.name, self.limits, self._defaults = solver, name, limits, defaults
        self.worker = worker = Worker(solver.load(), solver.settings.batch, limits.queue)
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "branchwise", "registry": self.registry}
        self.refusals = Counter("refusals", "Requests refused", ["status"], **ours)
        self._searches = Counter("searches", "Searches ended", ["method", "status"], **ours)
        self._tokens = Counter("sampled_tokens", "Tokens sampled", **ours)
        self._seconds = Histogram("search_seconds", "From arrival to answer", **ours)
        Gauge("running", "Jobs in the batch", **ours).set_function(
            lambda: len(worker.engine.active)
        )
        Gauge("waiting", "Jobs in the queue", **ours).set_function(lambda: len(worker.waiting))

    def start(self, request: Chat | Completion) -> asyncio.Task[Answer]:
        """Refusals come at once. Cancelling the task drops the search."""
        solver = self._solver_for(request)
        problem, tree = self._tree(solver, request.question())
        job = Job(solver.search(tree), tree.live_paths)
        searching = self._submit(job)

        async def answer() -> Answer:
            status = "dropped"
            try:
                with self._seconds.time():
                    solutions = await searching
                forwarded = job.policy_meter.tokens, job.verifier_meter.tokens
                # Grading for the vote can take seconds, which the other requests must not wait.
                done = Done(0, problem, tree, solutions, forwarded)
                result = await asyncio.to_thread(solver.result, done)
                status = result.status
                return Answer(result, len(tree.root.step.tokens))
            finally:
                self._searches.labels(solver.settings.method, status).inc()
                self._tokens.inc(tree.sampled)

        task = asyncio.create_task(answer())
        task.add_done_callback(lambda _: searching.cancel())
        return task

    async def score(self, request: Scoring) -> list[Row]:
        solver, codec = self.solver, self.solver.engine.policy.codec
        if not solver.engine.verifier:
            raise Refusal(400, "this server has no verifier")
        _, tree = self._tree(solver, request.question)
        texts = [step.strip() + codec.format.separator for step in request.steps]
        texts[-1] = texts[-1].strip() if request.finished else texts[-1]
        steps = [*map(Step, codec.steps(texts, request.finished), texts)]
        steps[-1] = steps[-1]._replace(finished=request.finished)
        if not all(step.tokens for step in steps):
            raise Refusal(400, "a step is empty", param="steps")
        self._check_fit([*tree.root.step.tokens, *(t for step in steps for t in step.tokens)])

        def scoring(nodes: list[Node]) -> Search[list[Node]]:
            yield from tree.score(nodes)
            return nodes

        nodes = await self._submit(Job(scoring(tree.graft(steps)), tree.live_paths))
        return [
            {"index": index, "score": node.score.mean, "uncertainty": node.score.deviation}
            for index, node in enumerate(nodes)
        ]

    def _solver_for(self, request: Chat | Completion) -> Solver:
        if request.model != self.name:
            raise Refusal(404, f"this server has only '{self.name}'", "model_not_found", "model")
        own = self.solver.settings
        if request.method not in (None, own.method, *METHODS):
            raise Refusal(400, unknown("method", str(request.method)[:80], METHODS), param="method")
        if (request.budget or 0) > self.limits.budget:
            raise Refusal(400, f"the largest budget is {self.limits.budget}", param="budget")
        base = own if request.method in (None, own.method) else self._defaults(str(request.method))
        settings = base.model_dump(include=set(SearchSettings.model_fields)) | request.settings()
        if settings["budget"] is None and settings["method"] == "sample":
            settings["n"] = settings["n"] or SAMPLES  # the cap is no wish to spend it all
        settings["budget"] = min(settings["budget"] or self.limits.budget, self.limits.budget)
        return self.solver.variant(request.seed, **settings)

    def _tree(self, solver: Solver, question: str) -> tuple[Problem, Tree]:
        problem = solver.problem(0, question)
        tree = solver.tree(problem.question)
        self._check_fit([*tree.root.step.tokens])
        return problem, tree

    def _check_fit(self, tokens: list[int]) -> None:
        engine = self.solver.engine
        if len(tokens) >= engine.context:
            message = f"{len(tokens)} tokens do not fit the context of {engine.context}"
            raise Refusal(400, message, "context_length_exceeded")
        if engine.policy.codec.unknown in tokens:
            raise Refusal(400, "the text has words that the model's tokenizer lacks")

    def _submit(self, job: Job[Any]) -> asyncio.Future[Any]:
        try:
            return asyncio.wrap_future(self.worker.submit(job))
        except Busy:
            raise Refusal(429, "the queue is full", "rate_limit_exceeded") from None
