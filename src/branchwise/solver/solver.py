"""The Python API behind `branchwise solve`."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Generic, Self

from branchwise.engine.settings import FUNCTION, POLICY_STATES, STATES_DISTANCE
from branchwise.errors import InputError
from branchwise.journal import Journal
from branchwise.models.cards import PolicyCard, VerifierCard
from branchwise.plugins import name_of
from branchwise.search.aggregation import aggregate
from branchwise.search.confidence import confidence
from branchwise.search.export import tree_record
from branchwise.search.keys import problem_key
from branchwise.search.node import Node, Step
from branchwise.search.registry import Method, search
from branchwise.search.requests import Search, T, relayed
from branchwise.search.settings import SAMPLING_KEYS, SearchSettings
from branchwise.search.tree import Answers, Tree
from branchwise.solver.ahead import drawing_ahead, draws_in_waves
from branchwise.solver.background import in_background
from branchwise.solver.file_budget import share_budget
from branchwise.solver.given import (
    FORMAT_KEYS,
    Policy,
    TaskLike,
    policy_name,
    recorded_search,
    resolve_task,
)
from branchwise.solver.replay import Pool, replayed
from branchwise.solver.results import Candidate, Failure, Result, Status, Tokens
from branchwise.solver.scoring import score_solutions
from branchwise.solver.settings import SolverSettings
from branchwise.solver.thinking import ThinkingLimits, thinking_defaults
from branchwise.solver.trees import SavedTree
from branchwise.tasks.cells import Columns
from branchwise.tasks.format import Turn
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import ProblemReader
from branchwise.tasks.records import record_of
from branchwise.tasks.task import Verdict

if TYPE_CHECKING:
    from branchwise.engine.scheduler import Engine

Judge = str | os.PathLike[str] | Callable[..., float]
Question = str | Problem | Mapping[str, Any]  # the last is a row, as a file would have it


@dataclass
class Done(Generic[T]):
    index: int  # among the problems given
    problem: Problem
    tree: Tree
    output: T
    forwarded: tuple[int, int]  # by the policy, and by the verifiers


class Solver:
    """A policy, its verifiers and a search method, ready for one question or many.

    `settings` are the keys of `solve --set`. Without `method`, it is the search that the
    verifier records; else beam search if there is a verifier, and greedy decoding if not. A solver
    serves one thread at a time.
    """

    def __init__(
        self,
        policy: Policy,
        verifier: Judge | Sequence[Judge] | None = None,
        *,
        task: TaskLike = None,
        method: str | Method | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self.policy, self.seed = policy_name(policy), seed
        posing = {key: settings.pop(key) for key in FORMAT_KEYS if key in settings}
        method = name_of(method) if callable(method) else method
        if isinstance(verifier, str | os.PathLike) or callable(verifier):
            verifier = [verifier]
        settings["verifier"] = verifiers = [_verifier_name(one) for one in verifier or [] if one]
        settings = {
            k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()
        }
        named = settings | ({"method": method} if method else {})
        given = SolverSettings.parse(named)
        cards = {name: VerifierCard.load(name) for name in given.trained_verifiers}
        self.task = resolve_task(task, [PolicyCard.find(self.policy), *cards.values()], posing)
        self._components = {n: c.uncertainty.components for n, c in cards.items() if c.uncertainty}
        self._engine: Engine | None = None
        # The first verifier's: the others are moved to it. Those without a card have the default.
        first = cards.get([*settings["verifier"], settings.get("outcome_verifier") or ""][0])
        self.score_range = first.score_range if first else (0.0, 1.0)
        self.pool: Pool | None = None  # stored samples of this policy; set it before `load`
        defaults = {"method": "beam" if verifiers else "greedy", **self.task.search_defaults}
        if self.task.format.thinking or given.limits_thinking:
            defaults |= thinking_defaults(given, self.task.search_defaults)
        if given.embedder == POLICY_STATES:
            defaults["merge_distance"] = STATES_DISTANCE
        recorded = recorded_search(cards)
        if method:  # the rest of what is recorded belongs to the recorded method
            recorded = {key: recorded[key] for key in recorded.keys() & SAMPLING_KEYS}
        self._adopt(defaults | recorded | named)

    def _adopt(self, settings: Mapping[str, Any]) -> None:
        self.settings = SolverSettings.parse(settings)
        self._method = self.settings.check(self._components)
        if self._engine:
            self._equip(self._engine)

    def _equip(self, engine: "Engine") -> None:
        """Refuse what the back end cannot serve, and load the embedder once it is needed."""
        for setting, needs in self.settings.needs_of_policy().items():
            if lacking := engine.policy.lacks(needs):
                raise InputError(f"{setting} needs {lacking}, which this back end does not give")
        if engine.embedder:
            return
        from branchwise.engine.embedder import Embedder, StateEmbedder
        from branchwise.models.loading import pick_device

        # Needed or not, as the cache has to keep the states from its first token on.
        if self.settings.embedder == POLICY_STATES:
            engine.embedder = StateEmbedder(engine.policy.runners[0])
            engine.readers.append(engine.embedder.reader)
        elif self.settings.needs_embedder:
            engine.embedder = Embedder(
                str(self.settings.embedder), pick_device(self.settings.device)
            )

    def variant(self, seed: int | None = None, **search: Any) -> Self:
        """A solver on the same loaded models, with these search settings changed."""
        self.load()
        SearchSettings.parse({"method": self.settings.method} | search)
        if search.get("method", self.settings.method) != self.settings.method:
            search.setdefault("options", {})
        twin = copy.copy(self)
        twin.seed = self.seed if seed is None else seed
        twin._adopt(self.settings.model_dump(exclude_unset=True) | search)
        return twin

    def with_search_of(self, other: "Solver") -> Self:
        """The other solver's search, on this one's loaded models."""
        own, wanted, embedder = self.settings, other.settings, self.load().embedder
        verifiers = {"verifier", "outcome_verifier"}
        if wanted.has_verifier and any(getattr(own, k) != getattr(wanted, k) for k in verifiers):
            raise InputError("it needs other verifiers than those that are loaded")
        if wanted.needs_embedder and embedder and embedder.name != wanted.embedder:
            raise InputError("it needs another embedder than the one that is loaded")
        search = wanted.model_dump(include={*SearchSettings.model_fields, *verifiers, "embedder"})
        twin = copy.copy(self)
        twin._adopt(own.model_dump() | search)
        return twin

    @property
    def engine(self) -> "Engine":
        return self._engine or self.load()

    def load(self) -> "Engine":
        """Load the models now. Otherwise the first question does, after every other check."""
        if self._engine is None:
            from branchwise.engine.build import load_engine
            from branchwise.verifiers.store import StateStore

            settings = self.settings
            engine = load_engine(
                self.policy,
                self.task.format,
                settings,
                settings.verifier,
                settings.outcome_verifier,
            )
            self._equip(engine)
            states = self.pool and self.pool.states
            store = StateStore(states) if engine.readers and states else None
            for reader in engine.readers:
                reader.store = store
                if engine.kept:
                    reader.keep_in(engine.kept)
            self._engine = engine
        return self._engine

    def close(self) -> None:
        """Give the models' memory back, as before training. A later question loads them again."""
        if self._engine:
            from branchwise.engine.build import free_memory

            self._engine.policy.close()
            self._engine = None
            free_memory()

    def solve(self, question: Question, *, keep_tree: bool = False) -> Result:
        return self.solve_many([question], keep_tree=keep_tree)[0]

    def solve_many(self, questions: Iterable[Question], *, keep_tree: bool = False) -> list[Result]:
        """Results in the order of the questions, which are searched together."""
        results = dict(self.as_completed(questions, keep_tree=keep_tree))
        return [results[index] for index in range(len(results))]

    def as_completed(
        self, questions: Iterable[Question], *, keep_tree: bool = False
    ) -> Iterator[tuple[int, Result]]:
        """Each question's position and result, as soon as its search ends."""
        if isinstance(questions, str | Mapping):
            raise InputError("expected several questions; for one, call solve")
        problems = self.problems(questions)
        if isinstance(questions, Sized):  # a misread row then stops it before any search
            problems = iter([*problems])
        if self.settings.shares_budget:
            yield from enumerate(self.under_one_budget([*problems], keep_tree))
            return
        if not self.task.grader.reads_rows:  # it only compares two short texts
            for done in self.run(problems, lambda _, tree: self.search(tree)):
                yield done.index, self.result(done, keep_tree)
            return
        # The grader and the questions keep the caller's thread, to which they may be tied.
        searches = functools.partial(self.run, [*problems], lambda _, tree: self.search(tree))
        self.load()
        with in_background(searches, self.settings.batch) as batches:
            for batch in batches:
                for done, verdicts in zip(batch, self._grade_together(batch), strict=True):
                    yield done.index, self.result(done, keep_tree, verdicts)

    def under_one_budget(
        self, problems: Sequence[Problem], keep_tree: bool, visits: Journal | None = None
    ) -> Iterator[Result]:
        for index, searched in enumerate(share_budget(self, problems, visits)):
            yield self.result(Done(index, problems[index], *searched), keep_tree)

    def score(self, question: str, solutions: Sequence[str]) -> list[float | None]:
        """The verifier's scores. A solution that is empty, or too long to read, has none."""
        if not self.settings.has_verifier:
            raise InputError("this solver has no verifier to score with")
        if isinstance(solutions, str):
            raise InputError("expected a list of solutions")
        ((_, scores),) = score_solutions(self, [(question, [one.strip() for one in solutions])])
        return scores

    def run(
        self,
        problems: Iterable[Problem],
        work: Callable[[Problem, Tree], Search[T]],
        stopped: Callable[[], bool] = lambda: False,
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

        for job, output in self.engine.run(jobs(), self.settings.batch, stopped):
            forwarded = job.policy_meter.tokens, job.verifier_meter.tokens
            yield Done(*started.pop(job), output, forwarded)

    def search(self, tree: Tree) -> Search[list[Node]]:
        """The method's solutions. It has the tree alone, and so never sees the gold answer."""
        if self.refusal(tree.root.step.tokens):
            return []
        searching, engine = self.supplied(search(tree, self._method), tree), self.engine
        if draws_in_waves(self.settings):
            searching = drawing_ahead(searching, self.settings, engine.free_rows_a_job)
        return (yield from searching)

    def supplied(self, searching: Search[T], tree: Tree) -> Search[T]:
        """A search whose samples come from any pool, and keep to the limits on thinking."""
        codec, kept = self.engine.policy.codec, self.engine.kept
        if self.pool:
            searching = replayed(searching, tree, functools.partial(self.pool.steps, codec))
        if self.settings.limits_thinking:
            searching = relayed(searching, ThinkingLimits(tree, codec).relay)
        return replayed(searching, tree, kept.steps, kept.keep_steps) if kept else searching

    def pose(self, question: str, before: Sequence[Turn] = (), after: Sequence[Turn] = ()) -> Step:
        """The root of a question's tree, with any turns of a chat around the question."""
        codec = self.engine.policy.codec
        turns = codec.format.turns(question, before, after)
        return Step(tuple(codec.prompt(question, before, after)), question, turns=tuple(turns))

    def tree(self, question: str | Step) -> Tree:
        engine, task = self.engine, self.task
        prompt = self.pose(question) if isinstance(question, str) else question
        verifier = engine.verifier if self.settings.has_verifier else None
        return Tree(
            prompt,
            problem_key(self.seed, prompt.text),
            self.settings,
            verifier.score_range if verifier else None,
            room=engine.context - len(prompt.tokens),
            answers=Answers(lambda node: task.answer_of(self.text(node)), task.equivalent),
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
        self, done: Done[list[Node]], keep_tree: bool = False, verdicts: Sequence[Verdict] = ()
    ) -> Result:
        """`verdicts` are those of its solutions, if they have been graded."""
        problem, tree, solutions = done.problem, done.tree, done.output
        candidates = self._candidates(
            problem, solutions, verdicts or self.grade(problem, solutions)
        )
        ballots = [candidate.ballot or candidate.answer for candidate in candidates]
        winner = aggregate(tree, solutions, ballots, self.task.equivalent)
        status: Status = "ok"
        if winner is not None:
            chosen = candidates[winner]
        else:
            (nothing,) = self.task.grade([problem], [None])
            failure = next(filter(None, (one.ungraded for one in candidates)), nothing.ungraded)
            chosen = Candidate(
                "", None, None, None if failure else nothing.correct, ungraded=failure
            )
            if any(node.finished for node in solutions):
                status = "no_answer"
            else:
                unpaid = tree.tokens_left <= 0 or (self.settings.shares_budget and not solutions)
                status = "budget" if unpaid else "unfinished"
                status = self.refusal(tree.root.step.tokens) or status
        record = None
        if keep_tree:
            chosen_node = None if winner is None else solutions[winner]
            about = {"id": problem.id, "correct": chosen.correct}
            record = SavedTree(about | tree_record(tree, solutions, chosen_node))
        result = Result(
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
            failure=self._failure(done, candidates) if chosen.correct is False else None,
            tree=record,
            replayed=tree.replayed,
            ungraded=chosen.ungraded,
            group=problem.group or None,
        )
        if not (weights := self.settings.calibration):
            return result
        sure = confidence(result.row(), weights, self.task.equivalent)
        return replace(result, confidence=sure)

    def _failure(self, done: Done[list[Node]], candidates: Sequence[Candidate]) -> Failure:
        """Judged after the search. An unfinished path is right if a known solution begins so."""
        if any(candidate.correct for candidate in candidates):
            return "outvoted"
        problem, tree, solutions = done.problem, done.tree, {*done.output}
        continued = {node.parent.state for node in tree.nodes if node.parent}
        merged = {member for node in tree.nodes for member in node.merged}
        leaves = {
            n.state: n for n in tree.nodes[1:] if n.state not in continued and n not in merged
        }
        # The candidates are known to be wrong, and grading may be dear.
        others = [leaf for leaf in leaves.values() if leaf.finished and leaf not in solutions]
        if any(verdict.correct for verdict in self.grade(problem, others)):
            return "pruned"
        known = [solution + "\n" for solution in self.task.demonstrations(problem)]
        for leaf in leaves.values():
            if known and leaf.step.closed and not leaf.finished:
                start = self.text(leaf) + self.task.format.separator
                if any(solution.startswith(start) for solution in known):
                    return "pruned"
        return "unsampled"

    def _candidates(
        self, problem: Problem, nodes: Sequence[Node], verdicts: Sequence[Verdict]
    ) -> tuple[Candidate, ...]:
        ballots = self.task.grader.ballots(problem, [verdict.answer for verdict in verdicts])
        return tuple(
            Candidate(
                solution=self.text(node),
                answer=verdict.answer,
                score=node.value if node.score else None,
                correct=verdict.correct,
                reward=verdict.part_marks,
                ballot=None if ballot == verdict.answer else ballot,
                tokens=node.length,
                deviation=node.score.deviation if node.score else None,
                ungraded=verdict.ungraded,
            )
            for node, verdict, ballot in zip(nodes, verdicts, ballots, strict=True)
        )

    def grade(self, problem: Problem, leaves: Sequence[Node]) -> list[Verdict]:
        return self.task.grade([problem] * len(leaves), self._finished_texts(leaves))

    def _grade_together(self, batch: Sequence[Done[list[Node]]]) -> list[list[Verdict]]:
        problems = [done.problem for done in batch for _ in done.output]
        texts = self._finished_texts([leaf for done in batch for leaf in done.output])
        verdicts = iter(self.task.grade(problems, texts))
        return [[next(verdicts) for _ in done.output] for done in batch]

    def _finished_texts(self, leaves: Sequence[Node]) -> list[str | None]:
        return [self.text(leaf) if leaf.finished else None for leaf in leaves]

    def text(self, node: Node) -> str:
        """A path's text. Decoded whole, since a character may span two nodes."""
        tokens = [token for step in node.path()[1:] for token in step.step.tokens]
        return self.engine.policy.codec.whole_text(tokens).strip() if tokens else ""


def _verifier_name(verifier: Any) -> str:
    return FUNCTION + name_of(verifier) if callable(verifier) else str(os.fspath(verifier))
