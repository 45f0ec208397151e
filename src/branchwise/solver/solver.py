"""The Python API behind `branchwise solve`."""

import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Self, cast

from branchwise.engine.model_settings import FUNCTION
from branchwise.errors import InputError
from branchwise.plugins import name_of
from branchwise.rows import Status
from branchwise.search.keys import problem_key
from branchwise.search.node import Node, Step
from branchwise.search.registry import Method, search
from branchwise.search.requests import Search, T
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Answers, Tree
from branchwise.settings import unknown
from branchwise.solver import escalation
from branchwise.solver.background import in_background
from branchwise.solver.bundle import Bundle
from branchwise.solver.file_budget import share_budget
from branchwise.solver.given import Policy, TaskLike, policy_name
from branchwise.solver.identity import run_identity
from branchwise.solver.judging import Done, Judge
from branchwise.solver.models import Models
from branchwise.solver.resolving import resolve_settings
from branchwise.solver.results import Result
from branchwise.solver.scoring import scoring
from branchwise.solver.settings import SolverSettings
from branchwise.solver.supply import Handed, Supply
from branchwise.solver.tiers import ascents, check_confidences, shared_models
from branchwise.solver.trees import KeepTree
from branchwise.tasks.cells import Columns
from branchwise.tasks.format import Turn
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import ProblemReader
from branchwise.tasks.records import record_of
from branchwise.tasks.task import Task, Verdict

if TYPE_CHECKING:
    from branchwise.engine.draw_store import DrawStore
    from branchwise.engine.scheduler import Engine

VerifierLike = str | os.PathLike[str] | Callable[..., float]
Question = str | Problem | Mapping[str, Any]  # the last is a row, as a file would have it


class Solver:
    """A policy, its verifiers and a search method, ready for one question or many.

    `settings` are the keys of `solve --set`. Without `method`, it is the search that the
    verifier records; else beam search if there is a verifier, and greedy decoding if not. A solver
    never changes, and serves one thread at a time.
    """

    policy: str
    seed: int
    task: Task
    settings: SolverSettings
    score_range: tuple[float, float]
    models: Models
    bundle: Bundle | None = None  # that it was loaded from
    tiers: Mapping[str, "Solver"] = {}  # if it escalates; it is otherwise like the first of them
    main_tier: str | None = None
    _method: Method
    _components: dict[str, int]
    _store: "DrawStore | None" = None  # in place of the models' own

    def __init__(
        self,
        policy: Policy,
        verifier: VerifierLike | Sequence[VerifierLike] | None = None,
        *,
        task: TaskLike = None,
        method: str | Method | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        if isinstance(verifier, str | os.PathLike) or callable(verifier):
            verifier = [verifier]
        settings["verifier"] = [_verifier_name(one) for one in verifier or [] if one]
        if method:
            settings["method"] = name_of(method) if callable(method) else method
        loaded, resolved, cards = resolve_settings(name := policy_name(policy), task, settings)
        components = {n: c.uncertainty.components for n, c in cards.items() if c.uncertainty}
        # The first verifier's: the others are moved to it. Those without a card have the default.
        first = cards.get([*resolved.verifier, resolved.outcome_verifier or ""][0])
        vars(self).update(policy=name, seed=seed, task=loaded, settings=resolved)
        vars(self).update(models=Models(name, loaded.format, resolved), _components=components)
        vars(self).update(_method=resolved.check(components))
        vars(self).update(score_range=first.score_range if first else (0.0, 1.0))

    @classmethod
    def from_bundle(
        cls, name: str | os.PathLike[str], *, trust: bool = False, **settings: Any
    ) -> Self:
        """Of a folder or a Hub id. With `trust`, the bundle may run its code and call its servers.

        `settings` change its search, and `task` may be a mapping of changes to its task.
        """
        bundle, folder = Bundle.open(os.fspath(name))
        if bundle.tiers and "method" not in settings:
            whole = {k: v for k, v in (bundle.settings | settings).items() if k in escalation.KEYS}
            each = {key: value for key, value in settings.items() if key not in whole}
            tiers = {n: cls(**bundle.tier(n).arguments(folder, trust, each)) for n in bundle.tiers}
            solver = cls.escalating(tiers, bundle.main_tier, **whole)
        else:
            solver = cls(**bundle.tier(bundle.main_tier).arguments(folder, trust, settings))
        vars(solver).update(bundle=bundle)
        return solver

    @classmethod
    def escalating(
        cls, tiers: Mapping[str, Self], main: str | None = None, **settings: Any
    ) -> Self:
        """It asks the `tiers` in turn, from cheap to costly, for as long as an answer is unsure.

        `settings` are `escalate_below`, `least_confidence` and `efforts`. The tier `main`, by
        default the first, stands for it where another method is asked for.
        """
        if stray := settings.keys() - {*escalation.KEYS}:
            raise InputError(unknown("setting of an escalation", min(stray), escalation.KEYS))
        shared = {n: tiers[n]._changed(models=own) for n, own in shared_models(tiers).items()}
        name, first = next(iter(shared.items()))
        own = first.settings.model_dump(exclude_unset=True, exclude={*escalation.KEYS})
        whole = SolverSettings.parse(own | settings)
        return first._changed(tiers=shared, main_tier=main or name, settings=whole)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Solver does not change, so make another with its own {name}")

    def _changed(self, **changes: Any) -> Self:
        twin = copy.copy(self)
        vars(twin).update(changes)
        vars(twin).update(_method=twin.settings.check(self._components))
        return twin

    def _with(self, **changes: Any) -> Self:
        (twin := self._changed(**changes)).load()
        return twin

    def with_tiers(self, parts: Iterable[Any], **whole: Any) -> Self:
        """The same escalation, with these in place of its parts. Without tiers, the one part."""
        if not self.tiers:
            (only,) = parts
            return cast(Self, only)
        own = self.settings.model_dump(include={*escalation.KEYS}, exclude_unset=True)
        twin = self.escalating(
            dict(zip(self.tiers, parts, strict=True)), self.main_tier, **own | whole
        )
        return twin._with(bundle=self.bundle)

    @property
    def method(self) -> str:
        return escalation.METHOD if self.tiers else self.settings.method

    @property
    def parts(self) -> list["Solver"]:
        """Those that search: its tiers, or else itself."""
        return [*self.tiers.values()] or [self]

    @property
    def main(self) -> "Solver":
        return self.tiers[self.main_tier] if self.main_tier else self

    @property
    def scoring(self) -> "Solver":
        """The main part, unless only another has a verifier."""
        return next(
            (one for one in [self.main, *self.parts] if one.settings.has_verifier), self.main
        )

    def variant(self, seed: int | None = None, **search: Any) -> Self:
        """A solver on the same loaded models, with these search settings changed."""
        if self.tiers:
            whole = {key: search.pop(key) for key in escalation.KEYS if key in search}
            return self.with_tiers((tier.variant(seed, **search) for tier in self.parts), **whole)
        SearchSettings.parse({"method": self.settings.method} | search)
        if search.get("method", self.settings.method) != self.settings.method:
            search.setdefault("options", {})
        settings = SolverSettings.parse(self.settings.model_dump(exclude_unset=True) | search)
        return self._with(seed=self.seed if seed is None else seed, settings=settings)

    def with_search_of(self, other: "Solver") -> "Solver":
        """The other solver's search, on this one's loaded models."""
        if other.tiers:
            return other.with_tiers(map(self.with_search_of, other.parts))
        if self.tiers:
            hosts = [one for one in self.parts if one.models.can_serve(other.models)]
            return (hosts or self.parts)[0].with_search_of(other)
        own, wanted, embedder = self.settings, other.settings, self.load().embedder
        verifiers = {"verifier", "outcome_verifier"}
        if other.policy != self.policy:
            raise InputError("it runs another policy than the one that is loaded")
        if other.task.format.thinking != self.task.format.thinking:
            raise InputError("it differs in `thinking` from the search that is loaded")
        if wanted.has_verifier and any(getattr(own, k) != getattr(wanted, k) for k in verifiers):
            raise InputError("it needs other verifiers than those that are loaded")
        if wanted.needs_embedder and embedder and embedder.name != wanted.embedder:
            raise InputError("it needs another embedder than the one that is loaded")
        search = wanted.model_dump(include={*SearchSettings.model_fields, *verifiers, "embedder"})
        return self._with(settings=SolverSettings.parse(own.model_dump() | search))

    def after(self, other: "Solver") -> Self:
        """This solver, which takes over the other's models if they are alike, or closes them."""
        if other.models.engine and self.models.is_like(other.models) and not self.tiers:
            other.engine.reset()
            return self._with(models=other.models)
        other.close()
        return self

    def with_grader(self, grader: Grader) -> "Solver":
        """A calibration holds only for the kind of answer that it was fitted to."""
        task, settings = copy.copy(self.task), self.settings
        if self.tiers:  # with no confidence to go by, only the costliest can be trusted
            return self.parts[-1].with_grader(grader)
        if type(grader) is not type(task.grader):
            settings = settings.model_copy(update={"calibration": None, "least_confidence": 0})
        task.grader = grader
        return self._with(task=task, settings=settings)

    def with_store(self, store: "DrawStore") -> Self:
        return self._with(_store=store)

    @property
    def store(self) -> "DrawStore | None":
        return self._store or self.models.store

    @property
    def engine(self) -> "Engine":
        return self.models.engine or self.load()

    @property
    def judge(self) -> Judge:
        return Judge(self.task, self.engine.policy.codec, self.settings.json_schema)

    def load(self) -> "Engine":
        """Load the models now. Otherwise the first question does, after every other check."""
        check_confidences(self)
        for tier in self.tiers.values():
            tier.load()
        return self.models.load(self.settings)

    def close(self) -> None:
        """Give the models' memory back, as before training. A later question loads them again."""
        for one in self.parts:
            one.models.close()

    def identity(self, problems: Sequence[Problem], *more: Any) -> str:
        tiers = [(name, one.identity([])) for name, one in self.tiers.items()]
        return run_identity(
            self.models.identity, self.settings, self.task, self.seed, problems, *more, *tiers
        )

    def solve(self, question: Question, *, keep_tree: KeepTree = False) -> Result:
        return self.solve_many([question], keep_tree=keep_tree)[0]

    def solve_many(
        self, questions: Iterable[Question], *, keep_tree: KeepTree = False
    ) -> list[Result]:
        """Results in the order of the questions, which are searched together."""
        results = dict(self.as_completed(questions, keep_tree=keep_tree))
        return [results[index] for index in range(len(results))]

    def as_completed(
        self, questions: Iterable[Question], *, keep_tree: KeepTree = False
    ) -> Iterator[tuple[int, Result]]:
        """Each question's position and result, as soon as its search ends."""
        if isinstance(questions, str | Mapping):
            raise InputError("expected several questions; for one, call solve")
        problems: Iterable[Problem] = self.problems(questions)
        if isinstance(questions, Sized) or self.task.grader.reads_rows:
            problems = [*problems]  # a misread row then stops it before any search
        if not self.tiers:
            yield from self.results(problems, keep_tree, itertools.repeat(None))
            return
        for ascent in ascents(self, problems, keep_tree):
            yield ascent.index, ascent.result(self.settings.least_confidence)

    def results(
        self, problems: Iterable[Problem], keep_tree: KeepTree, handed: Iterator[Handed | None]
    ) -> Iterator[tuple[int, Result]]:
        """Of its own search. `handed` has what earlier tiers have drawn for each problem."""
        searches = functools.partial(
            self.run, problems, lambda _, tree: self.search(tree, next(handed))
        )
        if self.settings.shares_budget:
            searches = functools.partial(self._under_one_budget, [*problems])
        if self.settings.shares_budget or not self.task.grader.reads_rows:
            yield from ((done.index, self.result(done, keep_tree)) for done in searches())
            return
        # Such a grader is slow. It keeps the caller's thread, to which it may be tied.
        self.load()
        with in_background(searches, self.settings.batch) as batches:
            for batch in batches:
                graded = self.judge.grade_together([(one.problem, one.output) for one in batch])
                for done, verdicts in zip(batch, graded, strict=True):
                    yield done.index, self.result(done, keep_tree, verdicts)

    def score(self, question: str, solutions: Sequence[str]) -> list[float | None]:
        """The verifier's scores. A solution that is empty, or too long to read, has none."""
        if isinstance(solutions, str):
            raise InputError("expected a list of solutions")
        ((_, scores),) = self.score_many([(question, [one.strip() for one in solutions])])
        return scores

    def score_many(
        self, work: Sequence[tuple[str, Sequence[str]]]
    ) -> Iterator[tuple[int, list[float | None]]]:
        """For each question with its solutions, its position and their scores, when ready."""
        if not self.settings.has_verifier:
            raise InputError("this solver has no verifier to score with")
        codec, context = self.engine.policy.codec, self.engine.context
        problems = (Problem(question, solutions=(*own,)) for question, own in work)
        scored = self.run(problems, lambda one, tree: scoring(tree, one.solutions, codec, context))
        return ((done.index, done.output) for done in scored)

    def run(
        self,
        problems: Iterable[Problem],
        work: Callable[[Problem, Tree], Search[T]],
        stopped: Callable[[], bool] = lambda: False,
    ) -> Iterator[Done[T]]:
        """Do `work` on a new tree for each problem, all on the engine together."""
        engine = self.load()  # first, as it imports torch more quickly
        from branchwise.engine.scheduler import Job

        started: dict[Job[T], tuple[int, Problem, Tree]] = {}

        def jobs() -> Iterator[Job[T]]:
            for index, problem in enumerate(problems):
                tree = self.tree(problem.question)
                job = Job(work(problem, tree), tree.live_paths)
                started[job] = index, problem, tree
                yield job

        try:
            for job, output in engine.run(jobs(), self.settings.batch, stopped):
                forwarded = job.policy_meter.tokens, job.verifier_meter.tokens
                yield Done(*started.pop(job), output, forwarded)
        finally:
            if self.store:
                self.store.flush()

    def _under_one_budget(self, problems: Sequence[Problem]) -> Iterator[Done[list[Node]]]:
        trees = [self.tree(problem.question) for problem in problems]
        askable = [tree for tree in trees if not self.refusal(tree.root.step.tokens)]
        found = share_budget(askable, self.load(), self.store, self.settings)
        for index, (problem, tree) in enumerate(zip(problems, trees, strict=True)):
            yield Done(index, problem, tree, *found.get(tree, ([], (0, 0))))

    def search(self, tree: Tree, handed: Handed | None = None) -> Search[list[Node]]:
        """The method's solutions. It has the tree alone, and so never sees the gold answer."""
        if self.refusal(tree.root.step.tokens):
            return []
        supply = Supply(tree, self.engine, self.store, handed=handed)
        return (yield from supply.to(search(tree, self._method)))

    def pose(self, question: str, before: Sequence[Turn] = (), after: Sequence[Turn] = ()) -> Step:
        """The root of a question's tree, with any turns of a chat around the question."""
        codec = self.engine.policy.codec
        turns = codec.format.turns(question, before, after)
        return Step(tuple(codec.prompt(question, before, after)), question, turns=tuple(turns))

    def tree(self, question: str | Step) -> Tree:
        engine, task, judge = self.engine, self.task, self.judge
        prompt = self.pose(question) if isinstance(question, str) else question
        verifier = engine.verifier if self.settings.has_verifier else None
        return Tree(
            prompt,
            problem_key(self.seed, prompt.text),
            self.settings,
            verifier.score_range if verifier else None,
            room=engine.context - len(prompt.tokens),
            answers=Answers(judge.answer_of, task.equivalent),
        )

    def problems(self, questions: Iterable[Question]) -> Iterator[Problem]:
        reader, name = ProblemReader(self.task, Columns()), "the questions"
        for index, one in enumerate(questions):
            if isinstance(one, str | Problem):
                yield self.problem(index, one)
            else:
                yield reader.problem(record_of(f"{name}, row {index + 1}", one), str(index + 1))
        reader.lettering.finish(name)

    def problem(self, index: int, question: str | Problem) -> Problem:
        problem = Problem(question, id=str(index + 1)) if isinstance(question, str) else question
        if not problem.question.strip():
            raise InputError(f"question {index + 1} is empty")
        problem = self.task.problem(problem)
        return self.task.grader.prepared(problem) if problem.data else problem

    def refusal(self, prompt: Sequence[int]) -> Status | None:
        """Why the models cannot read these tokens, if they cannot."""
        if len(prompt) >= self.engine.context:
            return "too_long"
        return "unknown_tokens" if self.engine.policy.codec.unknown in prompt else None

    def result(
        self, done: Done[list[Node]], keep_tree: KeepTree = False, verdicts: Sequence[Verdict] = ()
    ) -> Result:
        unpaid = done.tree.tokens_left <= 0 or (self.settings.shares_budget and not done.output)
        unanswered = self.refusal(done.tree.root.step.tokens) or (
            "budget" if unpaid else "unfinished"
        )
        return self.judge.result(done, unanswered, keep_tree, verdicts)


def _verifier_name(verifier: Any) -> str:
    return FUNCTION + name_of(verifier) if callable(verifier) else str(os.fspath(verifier))
