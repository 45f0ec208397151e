"""What a stage is handed: its settings and a place for progress. And what several stages store."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from branchwise.files import Row, read_versioned, remove, write_json
from branchwise.models.cards import PolicyCard
from branchwise.progress import notice
from branchwise.runtime.distributed import wait_for_all
from branchwise.runtime.shards import current_shard, training_rank
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.patterns import identity, pattern
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import Stage
from branchwise.workspace.dvc_internals import running_stage
from branchwise.workspace.inputs import Inputs, inputs_of
from branchwise.workspace.params import Params

TASK_VERSION = LINEAGE_VERSION = 1
RECORDED_VERSIONS = ("branchwise", "torch", "transformers")


class StageRun:
    def __init__(self, name: str, entry: str = "") -> None:
        self.entry = entry  # of the stage's `foreach`
        self.params = Params.load()
        self._name, self._started = name, time.perf_counter()

    @property
    def settings(self) -> dict[str, Any]:
        """The section `plugins` of params.yaml."""
        return self.params.plugins

    @functools.cached_property
    def _stage(self) -> Stage:
        return running_stage(Path(), self._name, self.entry, os.environ.get("DVC_STAGE"))

    @functools.cached_property
    def _inputs(self) -> Inputs:
        return inputs_of(self._stage, self.params)

    def identify(self) -> str:
        """The name of the folder for this stage's progress, which follows from all its inputs."""
        return self._inputs.key

    def scratch(self) -> Path:
        return layout.progress_of(self._stage.name) / self.identify()

    @contextmanager
    def resumable(self) -> Iterator[Path]:
        """A folder that outlives a failed attempt with the same data, settings and code.

        It lies outside the stage's outputs, which DVC deletes before each attempt.
        """
        home = (scratch := self.scratch()).parent
        # `upgrade` marks unfinished work, so that the new code goes on with it.
        for mark in home.glob(f"{scratch.name.partition('-')[0]}-*/{layout.CARRIED_OVER}"):
            with suppress(OSError):  # there is newer work, or another process was first
                mark.parent.rename(scratch)
        (scratch / layout.CARRIED_OVER).unlink(missing_ok=True)
        if leads := not (training_rank() or current_shard()):
            for stale in sorted({*home.glob("*")} - {scratch}):
                if any(stale.glob("*")):
                    notice(
                        f"{stale} holds unfinished work from other data, settings or code. It is "
                        f"resumed if you go back to those, or rename it to {scratch.name}, and "
                        "stays until you delete it."
                    )
        scratch.mkdir(parents=True, exist_ok=True)
        yield scratch
        wait_for_all()
        if leads:
            remove(scratch)

    @property
    def seconds(self) -> float:
        """Of this attempt."""
        return time.perf_counter() - self._started

    def save_work(self, path: Path, figures: Row) -> None:
        """What a stage of a round or a baseline did, with the seconds that this attempt took."""
        write_json(path, {"format_version": 1, "seconds": self.seconds} | figures)

    def record_lineage(self) -> None:
        """If the stage lists that among its outputs. Inputs are named by their content."""
        if ":" not in self._name and "_stage" not in vars(self):
            return  # it neither trains nor samples
        if (path := layout.lineage_of(self._stage.name)).as_posix() not in self._stage.outs:
            return
        inputs = self._inputs
        models = {p: h for p, h in inputs.files.items() if "models" in Path(p).parts}
        record = {
            "format_version": LINEAGE_VERSION,
            "stage": self._stage.name,
            "artifacts": [out for out in self._stage.outs if Path(out).is_dir()],
            "settings": inputs.settings,
            "data": {p: h for p, h in inputs.files.items() if p not in models},
            "models": models | inputs.unseen["models"],
            "code": inputs.unseen["code"],
            "versions": {one: version(one) for one in RECORDED_VERSIONS}
            | inputs.unseen["libraries"],
        }
        write_json(path, record)


def stored_task() -> Row:
    stored = read_versioned(layout.TASK, TASK_VERSION)
    return {"needs_gold": stored.get("checkable", True)} | stored


def task_of(policy: Path) -> Row:
    """As this policy is asked, which after a rung is without the examples."""
    card = PolicyCard.find(policy)
    return card.task if card else stored_task()["task"]


def policy_codec(policy: Path = layout.POLICY) -> Codec:
    from branchwise.models.loading import load_tokenizer

    return Codec(StepFormat.of(task_of(policy)), load_tokenizer(policy))


def label_tables(params: Params, round: str | None) -> list[Path]:
    """The tables that hold the rollouts of all rounds up to this one, the earliest first."""
    from branchwise.tables import CONTINUES, open_table

    table = params.home(round).labels
    # A round's table from 0.1 has a copy of all earlier rows.
    if round is None or CONTINUES not in open_table(table).schema_arrow.metadata:
        return [table]
    *_, before, _ = [None, *params.chain(round)]
    return [*label_tables(params, before), table]


def found_so_far(params: Params, round: str | None) -> Iterator[Row]:
    """The labelled paths that the rounds up to this one have collected, without their tokens."""
    from branchwise.tables import rows_of

    columns = ["question", "solution", "label", "reward", "round"]
    rows = (row for table in label_tables(params, round) for row in rows_of(table, columns))
    return (row for row in rows if row.get("round"))


def held_out_questions() -> set[str]:
    paths = {*layout.PROBLEMS.glob("*.jsonl")} - {layout.TRAIN}
    return {identity(problem.question) for path in paths for problem in load_problems(path)}


def like_held_out() -> Callable[[str], bool]:
    """Whether a question from another file is a held-out one, or a variant of one.

    A pattern that the training problems share too is one that the splits have let pass.
    """
    held_out = held_out_questions()
    paths = {*layout.PROBLEMS.glob("*.jsonl")} - {layout.TRAIN}
    patterns = {pattern(problem.question) for path in paths for problem in load_problems(path)}
    patterns -= {pattern(problem.question) for problem in load_problems(layout.TRAIN)}
    return lambda question: identity(question) in held_out or pattern(question) in patterns


def save_curve(name: str, curve: list[dict[str, float]]) -> None:
    """A stage that trained nothing leaves one point, as DVC cannot plot an empty file."""
    write_json(layout.CURVES / f"{name}.json", curve or [{"step": 0, "loss": None}])
