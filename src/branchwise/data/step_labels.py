"""Step labels for process reward models: from rollouts (Math-Shepherd's way), or from a file."""

import itertools
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from branchwise.data.journalled import journalled
from branchwise.data.settings import StepLabelSettings
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.solver import Solver
from branchwise.tables import outlines
from branchwise.tasks.format import Codec
from branchwise.tasks.patterns import identity
from branchwise.tasks.problem import Problem
from branchwise.tasks.records import Record, column_key, read_table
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
    for index, row in enumerate(outlines(labelled)):
        by_question[row["question"]].append(index)

    def work(problem: Problem, tree: Tree) -> Search[Row]:
        own = by_question[problem.question]
        own = random.Random(tree.root.key).sample(own, min(settings.per_problem, len(own)))
        rows = [_thinned(labelled[index], settings.most_steps) for index in own]
        paths = [tree.graft(_steps(row))[:-1] for row in rows]
        rewards: dict[int, list[float]] = {}  # by state, as solutions that begin alike share them

        def complete(nodes: Iterable[Node]) -> Search[None]:
            starts = {n.state: n for n in nodes if n.state not in rewards}
            rewards.update({state: [] for state in starts})
            roomy = [node for node in starts.values() if node.length < tree.max_tokens]
            origins = [node for node in roomy for _ in range(settings.completions)]
            leaves = yield from solver.supplied(tree.roll_out(origins), tree)
            for origin, verdict in zip(origins, solver.grade(problem, leaves), strict=False):
                rewards[origin.state].append(verdict.reward or 0.0)

        def label(node: Node) -> float:
            return float((fmean if settings.rule == "soft" else max)(rewards[node.state] or [0.0]))

        if settings.rule == "first-error":
            sound = yield from _sound_steps(paths, [row["label"] for row in rows], complete, label)
            labels = [
                [float(at < n) for at in range(len(p))] for p, n in zip(paths, sound, strict=True)
            ]
        else:
            yield from complete(node for path in paths for node in path)
            labels = [[*map(label, path)] for path in paths]
        # The last step needs no rollout: its label is the outcome.
        return {
            "rows": [
                row | {"step_labels": [*inner, row["label"]]}
                for row, inner in zip(rows, labels, strict=True)
            ]
        }

    for entry in journalled(solver, problems, work, scratch, "step labels"):
        yield from entry["rows"]


def _thinned(row: Row, most: int) -> Row:
    """With neighbouring steps joined, so that the rollouts cost a multiple of its length."""
    stride = math.ceil(len(row["step_ends"]) / most)
    return row | {"step_ends": row["step_ends"][::-stride][::-1]}


def _sound_steps(
    paths: Sequence[Sequence[Node]],
    outcomes: Sequence[float],
    complete: Callable[[Iterable[Node]], Search[None]],
    label: Callable[[Node], float],
) -> Search[list[int]]:
    """How many steps of each path come before its first error, by bisection (Luo et al. 2024)."""
    # Every step of a right solution can lead to the right answer.
    low = [len(path) * (outcome == 1) for path, outcome in zip(paths, outcomes, strict=True)]
    high = [len(path) for path in paths]
    while middles := {n: (low[n] + high[n]) // 2 for n in range(len(paths)) if low[n] < high[n]}:
        yield from complete(paths[n][middle] for n, middle in middles.items())
        for n, middle in middles.items():
            if label(paths[n][middle]) == 1:
                low[n] = middle + 1
            else:
                high[n] = middle
    return low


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
