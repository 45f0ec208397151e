"""`branchwise curves`."""

import functools
from pathlib import Path

from branchwise.cli import options
from branchwise.errors import InputError
from branchwise.files import write_jsonl
from branchwise.progress import notice
from branchwise.reports import tables
from branchwise.reports.adaptive import adaptive_points
from branchwise.reports.curves import curves
from branchwise.search.settings import SearchSettings
from branchwise.search.voting import vote_weights
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.samples import read_samples

_READ = {"normalise", "sharpness", "stop_confidence", "wave", "window"}


def run_curves(
    file: Path,
    task: str | None,
    grader: str | None,
    column: list[str] | None,
    assigned: list[str] | None,
    output: Path | None,
) -> None:
    options.check_outputs(file, output)
    given = options.assignments("--set", assigned)
    settings = SearchSettings.parse(given, where="--set")
    if unread := given.keys() - _READ:
        raise InputError(f"--set {min(unread)}: curves reads only {', '.join(sorted(_READ))}")
    workspace = options.workspace_for(task)
    about = options.task_settings(workspace, task) | ({"grader": grader} if grader else {})
    loaded = load_task(TaskSettings.parse(about))
    problems, groups = read_samples(file, loaded, options.columns_of(column, workspace, file))

    sizes = [len(samples) for samples in problems if samples]
    if min(sizes) < max(sizes):
        notice(f"problems have {min(sizes)} to {max(sizes)} samples, so n goes up to {min(sizes)}")
    scores = [s.score for samples in problems for s in samples if s.score is not None]
    # A score that is no probability, such as a reward, must not cast a negative vote.
    low, high = min([0.0, *scores]), max([1.0, *scores])
    if (low, high) != (0, 1):
        notice(f"in the weighted vote, scores from {low:g} to {high:g} count as 0 to 1")
    weigh = functools.partial(vote_weights, settings=settings, score_range=(low, high))
    rows = curves(problems, loaded.equivalent, weigh, groups)
    adaptive = adaptive_points(problems, loaded.equivalent, settings, weigh, groups)
    if output:
        write_jsonl(output, rows + adaptive)
    print(tables.markdown(tables.curves(rows)), end="")
    if adaptive:
        print(f"\n{tables.markdown(tables.adaptive(adaptive))}", end="")
