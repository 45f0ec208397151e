"""What is stored, read and graded again by the new release, with no sampling."""

import functools
import shutil
from collections import defaultdict
from pathlib import Path

from branchwise.data.outcomes import Outcomes, chunks
from branchwise.errors import InputError
from branchwise.files import Row, atomic, read_jsonl
from branchwise.models.cards import VerifierCard
from branchwise.reports import runs
from branchwise.search.voting import vote, vote_weights
from branchwise.solver.results import Candidate
from branchwise.tables import CONTINUES, Table, open_table, rows_of, write_table
from branchwise.tasks import feedback
from branchwise.tasks.ledger import Ledger
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import load_task
from branchwise.tasks.splits import Located, make_splits, task_of_split
from branchwise.tasks.store import load_located, load_problems
from branchwise.tasks.task import Task
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import Evaluation
from branchwise.workspace.sections import SearchRun

_ABOUT = (
    "method",
    "settings",
    "policy",
    "verifiers",
    "round",
    "split",
    "seeds",
    "chosen",
    "choices",
)


def misread(root: Path, params: Params, split: str) -> str | None:
    """Why the stored problems of a file are not those that it is now read as, if they are not."""
    stored, file = root / layout.SOURCES / f"{split}.jsonl", root / params.data.files[split]
    if not (stored.is_file() and file.is_file()):
        return None
    try:
        now = [
            *read_problems(file, task_of_split(split, load_task(params.task)), params.data.columns)
        ]
    except InputError as error:
        return str(error)
    if _essence(now) != _essence(load_located(stored)):
        return f"{params.data.files[split]} is now read as other questions, answers or tests"
    return None


def missplit(root: Path, params: Params) -> str | None:
    """Why the stored splits are not those that would now be made, if they are not."""
    sources = {name: root / layout.SOURCES / f"{name}.jsonl" for name in params.data.files}
    if params.data.hub or not all(
        path.is_file() for path in [root / layout.TRAIN, *sources.values()]
    ):
        return None
    read = {name: load_located(path) for name, path in sources.items()}
    ledger = Ledger.load(root / layout.LEDGER, params.drawing)
    try:
        splits = make_splits(load_task(params.task), params.data, read, params.split_seed, ledger)
    except InputError as error:
        return str(error)
    for name, own in splits.items():
        located = load_located(root / layout.PROBLEMS / f"{name}.jsonl")
        stored = [(place, problem) for place, problem in located if place != feedback.SOURCE]
        if _essence(own[: params.data.limit.get(name)]) != _essence(stored):
            return f"the {name} problems have to change, so that none is like a held-out one"
    return None


def _essence(problems: Located) -> list[tuple[object, ...]]:
    return [
        (p.question, p.gold, p.accepted, p.solutions, p.data.get("all_tests")) for _, p in problems
    ]


def relabel(root: Path, params: Params, table: Path) -> int:
    """Grade a table of labels again. Returns how many labels moved; with none, it is untouched."""
    task, path = load_task(params.task), root / table
    if not (task.checkable and path.is_file()):
        return 0
    problems = load_problems(root / layout.TRAIN) + load_problems(root / layout.VALIDATION)
    outcomes = Outcomes(task, params.reward, problems)
    found = [one for chunk in chunks(Table(path)) for one in outcomes.of(chunk)]
    ungraded = task.count_ungraded(len(found))
    for one in found:
        ungraded.add(one.get("ungraded"))
    ungraded.settle()
    old = (row["label"] for row in rows_of(path, ["label"]))
    if moved := sum(label != one["label"] for label, one in zip(old, found, strict=True)):
        with open_table(path) as file:
            schema = file.schema_arrow
        rows = (
            row | one
            for row, one in zip(rows_of(path), found, strict=True)
            if one["label"] is not None
        )
        write_table(path, rows, schema, schema.metadata.get(CONTINUES, b"").decode() or None)
    return moved


def regrade_run(root: Path, params: Params, evaluation: Evaluation) -> int:
    """Grade a run's candidates, vote and sum it up again. Returns how many verdicts moved."""
    folder = root / evaluation.folder
    summary = runs.load_summary(folder)
    run = SearchRun.parse(evaluation.settings | summary["settings"])
    task = task_of_split(run.split, load_task(params.task))
    if not task.checkable:
        return 0
    problems = {p.question: p for p in load_problems(root / layout.PROBLEMS / f"{run.split}.jsonl")}
    judges = [root / name for name in run.trained_verifiers]
    score_range = (
        VerifierCard.load(judges[0]).score_range if judges and judges[0].is_dir() else (0.0, 1.0)
    )
    old = read_jsonl(folder / runs.RESULTS)
    new = [_regraded(row, problems[row["question"]], task, run, score_range) for row in old]
    ungraded = task.count_ungraded(len(new), "problems")
    for row in new:
        ungraded.add(row.get("ungraded"))
    ungraded.settle()

    has_trees = (folder / runs.TREES).is_file()
    trees = read_jsonl(folder / runs.TREES) if has_trees else [{}] * len(new)
    shared = {
        "seconds": summary["seconds"] / summary["problems"],
        "siblings": summary["similarity_degree"],
    }
    shared["replayed"] = summary.get("replayed_tokens", 0)
    journals = defaultdict(list)
    for row, tree in zip(new, trees, strict=True):
        journals[row["seed"]].append(
            shared | {"row": row, "tree": tree | {"correct": row["correct"]}}
        )
    about = {key: summary[key] for key in (*_ABOUT, "validation") if key in summary}
    with atomic(folder) as draft:
        runs.save_run(draft, about, journals, task.equivalent, has_trees)
        if run.has_fixed_samples:
            runs.save_curves(draft, journals, task.equivalent, run, score_range)
        for other in folder.iterdir():
            if not (draft / other.name).exists():
                shutil.copyfile(other, draft / other.name)
    return sum(
        before["correct"] != after["correct"] for before, after in zip(old, new, strict=True)
    )


def _regraded(
    row: Row, problem: Problem, task: Task, run: SearchRun, score_range: tuple[float, float]
) -> Row:
    def is_finished(one: Row) -> bool:
        """A row does not say. Only a whole sample that had room can have ended with no answer."""
        had_room = not run.budget and one.get("tokens", run.max_tokens) < run.max_tokens
        is_whole = run.method in ("sample", "greedy") and had_room
        return bool(one["answer"] is not None or one["correct"] or is_whole)

    texts = [one["solution"] if is_finished(one) else None for one in row["candidates"]]
    *verdicts, nothing = task.grade([problem] * (len(texts) + 1), [*texts, None])
    ballots = task.grader.ballots(problem, [verdict.answer for verdict in verdicts])
    candidates = [
        Candidate(
            **one
            | {"answer": verdict.answer, "correct": verdict.correct}
            | {
                "reward": verdict.part_marks,
                "ungraded": verdict.ungraded,
                "ballot": None if ballot == verdict.answer else ballot,
            }
        ).row()
        for one, verdict, ballot in zip(row["candidates"], verdicts, ballots, strict=True)
    ]
    rule = run.aggregate or ("weighted" if run.has_verifier else "majority")
    if rule in ("majority", "best", "weighted"):
        scores = None if rule == "majority" else [one["score"] or 0.0 for one in candidates]
        weigh = functools.partial(vote_weights, settings=run, score_range=score_range)
        won = vote(ballots, task.equivalent, scores, None if rule == "best" else weigh)
    else:  # the others need the tree, so their choice stands
        won = texts.index(row["solution"]) if row["solution"] and row["solution"] in texts else None
    blank = {"solution": None, "answer": None, "score": None, "correct": nothing.correct}
    chosen: Row = blank if won is None else dict(candidates[won])
    new = {k: v for k, v in row.items() if k != "ungraded"} | {key: chosen[key] for key in blank}
    new |= {"ungraded": chosen["ungraded"]} if "ungraded" in chosen else {}
    new["status"] = (
        "ok" if won is not None else "no_answer" if row["status"] == "ok" else row["status"]
    )
    lost = "pruned" if row["failure"] == "pruned" else "unsampled"
    lost = "outvoted" if any(one["correct"] for one in candidates) else lost
    return new | {"candidates": candidates, "failure": lost if new["correct"] is False else None}
