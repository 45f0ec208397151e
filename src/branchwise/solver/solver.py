"""The Python API behind `branchwise solve`."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Generic, Self

from branchwise.errors import InputError
from branchwise.models.cards import PolicyCard, VerifierCard
from branchwise.search.aggregation import aggregate
from branchwise.search.keys import problem_key
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search, T
from branchwise.search.run import search
from branchwise.search.saving import tree_record
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Tree
from branchwise.solver.results import Candidate, Failure, Result, Status, Tokens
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
        settings = {
            k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()
        }
        names = SolverSettings.parse(settings).trained_verifiers
        cards = {name: VerifierCard.load(name) for name in names}
        self.task = resolve_task(task, [PolicyCard.find(self.policy), *cards.values()])
        self._components = {n: c.uncertainty.components for n, c in cards.items() if c.uncertainty}
        self._engine: Engine | None = None
        defaults = {"method": "beam" if verifiers else "greedy", **self.task.search_defaults}
        self._adopt(defaults | settings | ({"method": method} if method else {}))

    def _adopt(self, settings: Mapping[str, Any]) -> None:
        self.settings = SolverSettings.parse(settings)
        self._method = self.settings.check(self._components)
        if self._engine:
            self._equip(self._engine)

    def _equip(self, engine: "Engine") -> None:
        """Refuse what the back end cannot serve, and load the embedder once it is needed."""
        for setting, needs in self.settings.needs_of_policy().items():
            if lacking := engine.policy.lacks(*needs):
                raise InputError(f"{setting} needs {lacking}, which this back end does not give")
        if self.settings.needs_embedder and not engine.embedder:
            from branchwise.engine.embedder import Embedder
            from branchwise.models.loading import pick_device

            engine.embedder = Embedder(
                str(self.settings.embedder), pick_device(self.settings.device)
            )

    def variant(self, seed: int | None = None, **search: Any) -> Self:
        """A solver on the same loaded models, with these search settings changed."""
        self.load()
        SearchSettings.parse(search)
        twin = copy.copy(self)
        twin.seed = self.seed if seed is None else seed
        twin._adopt(self.settings.model_dump(exclude_unset=True) | search)
        return twin

    @property
    def engine(self) -> "Engine":
        return self._engine or self.load()

    def load(self) -> "Engine":
        """Load the models now. Otherwise the first question does, after every other check."""
        if self._engine is None:
            from branchwise.engine.loading import load_engine

            settings = self.settings
            engine = load_engine(
                self.policy,
                self.task.format,
                settings,
                settings.verifier,
                settings.outcome_verifier,
            )
            self._equip(engine)
            self._engine = engine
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
        problems = (self.problem(index, question) for index, question in enumerate(questions))
        for done in self.run(problems, lambda _, tree: self.search(tree)):
            yield done.index, self.result(done, keep_tree)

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

    def problem(self, index: int, question: str | Problem) -> Problem:
        problem = Problem(question, id=str(index + 1)) if isinstance(question, str) else question
        if not problem.question.strip():
            raise InputError(f"question {index + 1} is empty")
        return self.task.problem(problem)

    def _refusal(self, prompt: Sequence[int]) -> Status | None:
        if len(prompt) >= self.engine.context:
            return "too_long"
        return "unknown_tokens" if self.engine.policy.codec.unknown in prompt else None

    def result(self, done: Done[list[Node]], keep_tree: bool = False) -> Result:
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
            record = {"id": problem.id, "correct": chosen.correct}
            record |= tree_record(tree, solutions, chosen_node)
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
            failure=self._failure(problem, tree, candidates) if chosen.correct is False else None,
            tree=record,
        )

    def _failure(self, problem: Problem, tree: Tree, candidates: Sequence[Candidate]) -> Failure:
        """Judged after the search. An unfinished path is right if a known solution begins so."""
        if any(candidate.correct for candidate in candidates):
            return "outvoted"
        continued = {node.parent.state for node in tree.nodes if node.parent}
        merged = {member for node in tree.nodes for member in node.merged}
        leaves = {
            n.state: n for n in tree.nodes[1:] if n.state not in continued and n not in merged
        }
        known = [solution + "\n" for solution in self.task.demonstrations(problem)]
        for leaf in leaves.values():
            if leaf.finished:
                if self._candidate(problem, leaf).correct:
                    return "pruned"
            elif known and leaf.step.closed:
                start = self.text(leaf) + self.task.format.separator
                if any(solution.startswith(start) for solution in known):
                    return "pruned"
        return "unsampled"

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
