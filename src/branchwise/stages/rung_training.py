"""What a rung learns from, and its training within the time that it has."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from branchwise.data.lessons import (
    Limit,
    bare_answers,
    find_within,
    golds_are_replies,
    guessing_chances,
)
from branchwise.files import Row, atomic, read_jsonl, read_versioned, write_json
from branchwise.progress import notice
from branchwise.reports.adapting import NO_TIME
from branchwise.stages.runtime import StageRun, task_of
from branchwise.tasks.problem import Problem
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems
from branchwise.training.loop import total_steps
from branchwise.training.sft import Imitation
from branchwise.workspace import layout, rungs
from branchwise.workspace.solving import stage_solver

SEARCH_SHARE = 0.65  # of a rung's time; the rest is for the searches under way, and for training
TEACHER_SHARE = 0.5  # of that
LEAST_STEPS = 24  # of a first lesson from the file, however short the time: it often gains most
DOUBLINGS = 2  # of an unsolved problem's samples; among still more, a right one may well be luck
PATIENCE = 2  # rungs in a row that do not help
STEP_OVERHEAD = 1.2  # for the optimiser and the checkpoints
BATCH_TOKENS, BATCH_SIZES = 400, range(4, 17)  # fewer tokens leave a processor waiting for memory
LEARNED_LOSS = 0.005  # a token, below which a further pass has nothing to teach
EASY_SHARE = 0.25  # of the found examples, for problems that had no wrong sample


class Lesson(NamedTuple):
    learned: str  # `solutions`, `replies`, `answers` or `search`
    start: str | None  # the rung whose adapter it goes on training
    problems: Sequence[Problem] = ()  # with their solutions, unless search has to find those

    @property
    def is_direct(self) -> bool:
        return self.learned in ("replies", "answers")


class Climb:
    """One rung's work. What it settles by the clock is noted, so that a resumed one agrees."""

    def __init__(
        self, run: StageRun, earlier: Mapping[str, Row], scratch: Path, seconds: float
    ) -> None:
        self.params, self.rung = run.params, run.params.rungs[run.entry]
        self.earlier, self.scratch, self.trained = earlier, scratch, scratch / rungs.ADAPTER
        self.train = load_problems(layout.TRAIN)
        self.found: list[Row] = []
        self._run, self._seconds, self._seed = run, seconds, run.params.seed + len(earlier) + 1
        self._file = scratch / "settled.json"
        settled = read_versioned(self._file, 1) if self._file.is_file() else {}
        self.sizes: dict[str, int] = settled.get("sizes", {})
        self._before: float = settled.get("seconds", 0.0)
        self._loss: float | None = settled.get("loss")

    def clock(self) -> float:
        return self._before + self._run.seconds

    def _size(self, key: str) -> int | None:
        return self.sizes.get(key, getattr(self.rung, key))

    def _settle(self, key: str, size: int) -> None:
        if getattr(self.rung, key) is None:
            self.sizes[key] = size
        self._note()

    def _note(self) -> None:
        settled = {"sizes": self.sizes, "loss": self._loss, "seconds": self.clock()}
        write_json(self._file, {"format_version": 1} | settled)

    def learn(self, lesson: Lesson) -> Row:
        """Leaves the new adapter in `trained`, unless the record has no `steps`."""
        record: Row = {"learned": lesson.learned, "direct": lesson.is_direct, "start": lesson.start}
        problems, epochs = lesson.problems, self.params.adapting.training.epochs
        if lesson.learned == "search":
            problems, epochs = self._search(lesson.start), 1
            record["sampled"] = sum(row["sampled"] for row in self.found)
            if not self.found:
                return record | {"why": NO_TIME if self._order() else "no problem can be graded"}
        if not problems:
            return record | {"why": "search found no right solution that luck does not explain"}
        return record | self._train(lesson, problems, epochs)

    def _train(self, lesson: Lesson, problems: Sequence[Problem], epochs: float) -> Row:
        most, adapting = self._size("steps"), self.params.adapting
        task = task_of(layout.BASE)
        task |= {"shots": min(adapting.shots, task["shots"])}
        task |= {"prompt": adapting.prompt or task["prompt"]}
        settings = adapting.training.model_copy(update={"epochs": epochs})
        adapter = rungs.policy_of(lesson.start) if lesson.start else None
        scratch = self.scratch / "training"
        with Imitation(layout.BASE, problems, task, settings, self._seed, scratch, adapter) as work:
            if "batch_size" not in settings.model_fields_set:
                size = min(BATCH_SIZES, key=lambda size: abs(size * work.length - BATCH_TOKENS))
                work.settings = settings = settings.model_copy(update={"batch_size": size})
            examples = len(work.examples)
            # What search has found has cost too much to be left unlearned.
            if most is None and lesson.learned != "search":
                a_step = STEP_OVERHEAD * work.seconds_a_step()
                most = int(max(self._seconds - self.clock(), 0) / a_step)
                self._settle("steps", most := most if lesson.start else max(most, LEAST_STEPS))
            steps = total_steps(settings, examples)
            if not (steps := steps if most is None else min(steps, most)):
                return {"why": NO_TIME}
            if not self.trained.is_dir():
                with atomic(self.trained) as folder:
                    losses = [point["loss"] for point in work.run(folder, steps=steps)]
                    self._loss = fmean(losses[-math.ceil(len(losses) / 4) :])
                    self._note()
        passes = steps * settings.batch_size * settings.accumulation / examples
        return {"steps": steps, "examples": examples, "passes": passes, "loss": self._loss}

    def _search(self, start: str | None) -> list[Problem]:
        """The problems that it is worth learning from, with the solutions to learn."""
        params, seconds = self.params, SEARCH_SHARE * max(self._seconds - self.clock(), 0)
        teacher = params.adapting.teacher.get("policy")
        own = seconds * (1 - TEACHER_SHARE * bool(teacher))
        policy = rungs.policy_of(start)
        search = params.finding_search
        self.found = self._find("problems", policy, search, self._order(), own, DOUBLINGS)
        by_question = {problem.question: problem for problem in self.train}
        unsolved = [by_question[row["question"]] for row in self.found if not row["solutions"]]
        if teacher and (asked := [problem for problem in unsolved if not problem.solutions]):
            taught = self._find(
                "taught", Path(teacher), params.teaching_search, asked, seconds - own
            )
            self.found += [row | {"wrong": 1, "teacher": True} for row in taught]

        def lesson(row: Row) -> Problem:
            solutions = tuple(row["solutions"][: params.adapting.keep if row["wrong"] else 1])
            return replace(by_question[row["question"]], solutions=solutions)

        hard = [lesson(row) for row in self.found if row["solutions"] and row["wrong"]]
        hard += [problem for problem in unsolved if problem.solutions]
        easy = [lesson(row) for row in self.found if row["solutions"] and not row["wrong"]]
        problems = hard + easy[: math.ceil(len(hard) * EASY_SHARE / (1 - EASY_SHARE))]
        if self.found:
            notice(f"search gave solutions of {len(hard)} hard and {len(easy)} easy problems")
        return random.Random(self._seed).sample(problems, len(problems))

    def _order(self) -> list[Problem]:
        """New problems, then those that had a wrong sample, and then the rest.

        The verifier's rollouts are of the first problems, so these begin with the last.
        """
        files = (layout.RUNGS / name / rungs.FOUND for name in self.earlier)
        rows = [row for file in files if file.is_file() for row in read_jsonl(file)]
        last = {row["question"]: (1 + (not row["wrong"]), at) for at, row in enumerate(rows)}
        lacks = load_task(self.params.task).grader.lack
        gradable = [problem for problem in reversed(self.train) if not lacks(problem)]
        return sorted(gradable, key=lambda p: last.get(p.question, (0, bool(p.solutions))))

    def _find(
        self,
        size: str,
        policy: Path,
        search: Row,
        problems: Sequence[Problem],
        seconds: float,
        doublings: int = 0,
    ) -> list[Row]:
        count = self._size(size)
        if count is None and not seconds:
            count = 0
        rows: list[Row] = []
        if count != 0:
            solver = stage_solver(self.params, policy, search, self._seed)
            label = "searching" if size == "problems" else "asking the teacher"
            limit = Limit(seconds if count is None else math.inf, count, doublings)
            chances = guessing_chances(self.train)
            rows, count = find_within(solver, problems, chances, self.scratch, label, limit)
            solver.close()
        self._settle(size, count or 0)
        return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def plan_lesson(climb: Climb) -> Lesson | str:
    """Or else why there is nothing to learn."""
    train, earlier = climb.train[::-1], climb.earlier
    worked, whole = [problem for problem in train if problem.solutions], golds_are_replies(train)

    def golds(learned: str, start: str | None) -> Lesson | str:
        problems = bare_answers(load_task(climb.params.task), train)
        return lesson(learned, start, problems) if problems else "the grader accepts no bare gold"

    def lesson(learned: str, start: str | None, problems: list[Problem]) -> Lesson:
        """It begins with the problems that earlier rungs had no time for."""
        done = round(_passes(earlier, learned) % 1 * len(problems)) if start else 0
        return Lesson(learned, start, problems[done:] + problems[:done])

    if climb.rung.learn == "file":
        if worked:
            return lesson("solutions", None, worked)
        return golds("replies", None) if whole else "the file has no worked solutions"
    kept = rungs.last_kept(earlier)
    if kept and earlier[kept]["validation"]["score"] == 1:
        return "every validation problem is solved"
    if climb.rung.learn == "answers":
        return "the golds are whole replies" if whole else golds("answers", None)

    direct = bool(kept and earlier[kept]["direct"]) or _answers_are_due(earlier)
    line = _line(earlier, direct)
    start = next((n for n in reversed(line) if line[n]["kept"] or not line[n]["harmed"]), None)
    if _has_stalled(line, PATIENCE):
        return f"the last {PATIENCE} rungs of its kind have not helped"
    if direct:
        if start and earlier[start]["passes"] >= 1 and earlier[start]["loss"] < LEARNED_LOSS:
            return f"'{start}' has learned all that the golds can teach"
        return golds("replies" if whole else "answers", start)
    if start and 0 < _passes(line, "solutions") < 1:
        return lesson("solutions", start, worked)
    return Lesson("search", start)


def _answers_are_due(earlier: Mapping[str, Row]) -> bool:
    """Whether reasoning has stalled, while bare answers were cut short before a fair try."""
    answers = _line(earlier, direct=True)
    promising = not (_has_stalled(answers, PATIENCE) or any(r["harmed"] for r in answers.values()))
    stalled = _has_stalled(_line(earlier, direct=False), 1)
    return stalled and promising and 0 < _passes(answers, "answers") < 1


def _line(earlier: Mapping[str, Row], direct: bool) -> dict[str, Row]:
    """The rungs that trained a model to answer directly, or else to reason."""
    return {n: one for n, one in earlier.items() if one.get("steps") and one["direct"] == direct}


def _has_stalled(line: Mapping[str, Row], patience: int) -> bool:
    last = [*line.values()][-patience:]
    return len(last) == patience and not any(one["helped"] for one in last)


def _passes(records: Mapping[str, Row], learned: str) -> float:
    return float(
        sum(one.get("passes", 0) for one in records.values() if one.get("learned") == learned)
    )
