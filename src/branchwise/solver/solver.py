"""The Python API behind `branchwise solve`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Generic

from branchwise.errors import InputError
from branchwise.models.cards import PolicyCard, VerifierCard
from branchwise.search.aggregation import aggregate
from branchwise.search.keys import problem_key
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search, T
from branchwise.search.run import load_method, search
from branchwise.search.saving import tree_record
from branchwise.search.tree import Tree
from branchwise.solver.results import Candidate, Result, Status, Tokens
from branchwise.solver.settings import SolverSettings
from branchwise.tasks.problem import Problem
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.task import Task

if TYPE_CHECKING:
    from branchwise.engine.scheduler import Engine

Model = str | os.PathLike[str]


@dataclass
class Done(Generic[T]):
    index: int  # among the problems given
    problem: Problem
    tree: Tree
    output: T
    forwarded: tuple[int, int]  # by the policy, and by the verifiers


class Solver:
    """A policy, its verifiers and a search method, ready for one question or many.

    `settings` are the keys of `solve --set`. Without `method`, it is beam search if there is a
    verifier, and greedy decoding if not. A solver serves one thread at a time.
    """

    def __init__(
        self,
        policy: Model,
        verifier: Model | Sequence[Model] | None = None,
        *,
        task: str | Task | Mapping[str, Any] | None = None,
        method: str | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self.policy, self.seed = os.fspath(policy), seed
        verifiers = [verifier] if isinstance(verifier, str | os.PathLike) else verifier or []
        settings["verifier"] = [os.fspath(name) for name in verifiers]
        settings["method"] = method or ("beam" if verifiers else "greedy")
        settings = {
            k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()
        }
        names = SolverSettings.parse(settings).trained_verifiers
        cards = {name: VerifierCard.load(name) for name in names}
        self.task = resolve_task(task, [PolicyCard.find(self.policy), *cards.values()])
        self.settings = SolverSettings.parse({**self.task.search_defaults, **settings})
        self.settings.check(
            {name: c.uncertainty.components for name, c in cards.items() if c.uncertainty}
        )
        self._method = load_method(self.settings, has_verifier=True)
        self._engine: Engine | None = None

    @property
    def engine(self) -> "Engine":
        return self._engine or self.load()

    def load(self) -> "Engine":
        """Load the models now. Otherwise the first question does, after every other check."""
        if self._engine is None:
            from branchwise.engine.loading import load_engine

            settings = self.settings
            self._engine = load_engine(
                self.policy,
                self.task.format,
                settings,
                settings.verifier,
                settings.outcome_verifier,
                settings.embedder if settings.needs_embedder else None,
            )
        return self._engine

    def solve(self, question: str | Problem, *, keep_tree: bool = False) -> Result:
        return self.solve_many([question], keep_tree=keep_tree)[0]

    def solve_many(
        self, questions: Iterable[str | Problem], *, keep_tree: bool = False
    ) -> list[Result]:
        """Results in the order of the questions, which are searched together."""
        results = dict(self.as_completed(questions, keep_tree=keep_tree))
        return [results[index] for index in range(len(results))]

    def as_completed(
        self, questions: Iterable[str | Problem], *, keep_tree: bool = False
    ) -> Iterator[tuple[int, Result]]:
        """Each question's position and result, as soon as its search ends."""
        if isinstance(questions, str):
            raise InputError("expected several questions; for one, call solve")
        problems = (self._problem(index, question) for index, question in enumerate(questions))
        for done in self.run(problems, lambda _, tree: self.search(tree)):
            yield done.index, self._result(done, keep_tree)

    def run(
        self, problems: Iterable[Problem], work: Callable[[Problem, Tree], Search[T]]
    ) -> Iterator[Done[T]]:
        """Do `work` on a new tree for each problem, all on the engine together."""
        from branchwise.engine.scheduler import Job

        started: dict[Job[T], tuple[int, Problem, Tree]] = {}

        def jobs() -> Iterator[Job[T]]:
            for index, problem in enumerate(problems):
                tree = self.tree(problem.question)
                job = Job(work(problem, tree), tree.live_paths)
                started[job] = index, problem, tree
                yield job

        for job, output in self.engine.run(jobs(), self.settings.batch):
            forwarded = job.policy_meter.tokens, job.verifier_meter.tokens
            yield Done(*started.pop(job), output, forwarded)

    def search(self, tree: Tree) -> Search[list[Node]]:
        """The method's solutions. It has the tree alone, and so never sees the gold answer."""
        if self._refusal(tree.root.step.tokens):
            return []
        return (yield from search(tree, self._method))

    def tree(self, question: str) -> Tree:
        engine = self.engine
        prompt = tuple(engine.policy.codec.prompt(question))
        return Tree(
            Step(prompt, question),
            problem_key(self.seed, question),
            self.settings,
            engine.verifier.score_range if engine.verifier else None,
            room=engine.context - len(prompt),
        )

    def _problem(self, index: int, question: str | Problem) -> Problem:
        problem = Problem(question, id=str(index + 1)) if isinstance(question, str) else question
        if not problem.question.strip():
            raise InputError(f"question {index + 1} is empty")
        return self.task.problem(problem)

    def _refusal(self, prompt: Sequence[int]) -> Status | None:
        if len(prompt) >= self.engine.context:
            return "too_long"
        return "unknown_tokens" if self.engine.policy.codec.unknown in prompt else None

    def _result(self, done: Done[list[Node]], keep_tree: bool) -> Result:
        problem, tree, solutions = done.problem, done.tree, done.output
        candidates = tuple(self._candidate(problem, node) for node in solutions)
        answers = [candidate.answer for candidate in candidates]
        winner = aggregate(tree, solutions, answers, self.task.grader.equivalent)
        status: Status = "ok"
        if winner is not None:
            chosen = candidates[winner]
        else:
            chosen = Candidate("", None, None, self.task.judge(problem, None))
            if any(node.finished for node in solutions):
                status = "no_answer"
            else:
                status = "budget" if tree.tokens_left <= 0 else "unfinished"
                status = self._refusal(tree.root.step.tokens) or status
        record = None
        if keep_tree:
            chosen_node = None if winner is None else solutions[winner]
            record = {"id": problem.id} | tree_record(tree, solutions, chosen_node)
        return Result(
            id=problem.id,
            question=problem.question,
            solution=chosen.solution or None,
            answer=chosen.answer,
            score=chosen.score,
            correct=chosen.correct,
            status=status,
            candidates=candidates,
            tokens=Tokens(tree.sampled, tree.unique, *done.forwarded),
            similarity_degree=fmean(tree.redundancy) if tree.redundancy else None,
            tree=record,
        )

    def _candidate(self, problem: Problem, node: Node) -> Candidate:
        text = self.text(node)
        answer = self.task.grader.extract(text) if node.finished else None
        score = node.value if node.score else None
        return Candidate(text, answer, score, self.task.judge(problem, answer))

    def text(self, node: Node) -> str:
        """A path's text. Decoded whole, since a character may span two nodes."""
        tokens = tuple(token for step in node.path()[1:] for token in step.step.tokens)
        return str(self.engine.policy.codec.text(tokens)).strip()


def resolve_task(
    task: str | Task | Mapping[str, Any] | None, cards: Sequence[PolicyCard | VerifierCard | None]
) -> Task:
    """The task asked for, posed as the models were trained unless the caller says otherwise."""
    if isinstance(task, Task):
        return task
    asked = {"name": task} if isinstance(task, str) else dict(task or {})
    trained = next((card.task for card in cards if card), {})
    if asked.get("name", trained.get("name")) != trained.get("name"):
        trained = {k: v for k, v in trained.items() if k not in ("name", "options", "grader")}
    if "examples" in asked:
        trained = {key: value for key, value in trained.items() if key != "shots"}
    return load_task(TaskSettings.parse(trained | asked, where="task"))
