"""Step labels for process reward models: from rollouts (Math-Shepherd's way), or from a file."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.labelling.journalling import journalled
from branchwise.labelling.settings import StepLabelSettings
from branchwise.progress import notice
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.solver import Solver
from branchwise.tasks.format import Codec
from branchwise.tasks.problem import Problem
from branchwise.tasks.splits import identity
from branchwise.tasks.tables import Record, column_key, read_table
from branchwise.verifiers.public import SHEPHERD_TAG


def label_steps(
    solver: Solver,
    problems: Sequence[Problem],
    labelled: Sequence[Row],
    settings: StepLabelSettings,
    scratch: Path,
) -> Iterator[Row]:
    """Some of each problem's `labelled` rollouts, with a label for every step."""
    by_question = defaultdict(list)
    for row in labelled:
        by_question[row["question"]].append(row)

    def is_right(problem: Problem, leaf: Node) -> bool:
        answer = solver.task.grader.extract(solver.text(leaf)) if leaf.finished else None
        return bool(solver.task.judge(problem, answer))

    def work(problem: Problem, tree: Tree) -> Search[Row]:
        rows = by_question[problem.question]
        rows = random.Random(tree.root.key).sample(rows, min(settings.per_problem, len(rows)))
        paths = [tree.graft(_steps(row))[:-1] for row in rows]
        # Solutions that begin alike share those steps' rollouts.
        starts = {n.state: n for path in paths for n in path if n.length < tree.max_tokens}
        origins = [node for node in starts.values() for _ in range(settings.completions)]
        outcomes = defaultdict(list)
        for origin, leaf in zip(origins, (yield from tree.roll_out(origins)), strict=False):
            outcomes[origin.state].append(is_right(problem, leaf))
        rule = fmean if settings.rule == "soft" else any
        labels = [[float(rule(outcomes[n.state] or [False])) for n in path] for path in paths]
        # The last step needs no rollout: its label is the outcome.
        return {
            "rows": [
                row | {"step_labels": [*inner, row["label"]]}
                for row, inner in zip(rows, labels, strict=True)
            ]
        }

    for entry in journalled(solver, problems, work, scratch, "step labels"):
        yield from entry["rows"]


def _steps(row: Row) -> list[Step]:
    bounds = itertools.pairwise([0, *row["step_ends"]])
    return [Step(tuple(row["tokens"][start:end]), "") for start, end in bounds]


def import_step_labels(path: Path, codec: Codec, held_out: set[str]) -> Iterator[Row]:
    """Math-Shepherd's rows (`input`, `label`) or TRL's (`prompt`, `completions`, `labels`)."""
    dropped = 0
    for record in read_table(path, ["input", "label"]):
        question, steps, labels = _parse(record)
        if identity(question) in held_out:
            dropped += 1
            continue
        texts = [step.strip() + codec.format.separator for step in steps[:-1]] + [steps[-1].strip()]
        tokens = codec.steps(texts)
        yield {
            "question": question,
            "split": "train",
            "tokens": [token for step in tokens for token in step],
            "step_ends": list(itertools.accumulate(map(len, tokens))),
            "step_labels": labels,
            "label": labels[-1],
        }
    if dropped:
        notice(f"{path}: dropped {dropped} rows on validation or test problems")


def _parse(record: Record) -> tuple[str, list[str], list[float]]:
    cells = {column_key(name): value for name, value in record.cells.items()}
    match cells:
        case {"prompt": str(question), "completions": list(steps), "labels": list(labels)}:
            pass
        case {"input": str(tagged), "label": str(signed)}:
            question, steps, labels = _math_shepherd(tagged, signed)
        case _:
            raise InputError(
                f"{record.place}: expected input and label, or prompt, completions and labels"
            )
    in_range = all(isinstance(label, int | float) and 0 <= label <= 1 for label in labels)
    if not (steps and len(steps) == len(labels) and in_range):
        raise InputError(f"{record.place}: every step needs one label, + or -, or from 0 to 1")
    return question.strip(), [*map(str, steps)], [*map(float, labels)]


def _math_shepherd(tagged: str, signed: str) -> tuple[str, list[str], list[float]]:
    """`signed` is `tagged` with a + or a - in the place of each tag."""
    pieces = tagged.replace("\r\n", "\n").split(SHEPHERD_TAG)[:-1]
    signs = re.match("".join(f"{re.escape(p)}([-+])" for p in pieces), signed.replace("\r\n", "\n"))
    question, marker, first = (pieces or [""])[0].rpartition("Step 1:")
    if not (signs and marker):
        return "", [], []
    steps = [re.sub(r"^\s*Step \d+:", "", step) for step in [first, *pieces[1:]]]
    return question, steps, [float(sign == "+") for sign in signs.groups()]
