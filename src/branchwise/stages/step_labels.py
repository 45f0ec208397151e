"""Make or import an entry of `step_labels`, for a process reward model."""

from branchwise.data.forced import forcing, label_forced
from branchwise.data.step_files import import_step_labels
from branchwise.data.step_labels import label_steps
from branchwise.models.loading import load_tokenizer
from branchwise.runtime.shards import ShardDone, current_shard
from branchwise.stages.runtime import StageRun, like_held_out
from branchwise.tables import MappedRows, write_table
from branchwise.tasks.format import Codec
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.solving import stage_solver


def main(run: StageRun) -> None:
    params = run.params
    name = run.entry
    settings = params.step_labels[name]
    is_forced = settings.rule == "forced"
    sampling = forcing(settings) if is_forced else settings.sampling
    solver = stage_solver(params, layout.POLICY, sampling, params.seed)
    problems = load_problems(layout.TRAIN)[: settings.problems]
    with run.resumable() as scratch:
        if settings.file:
            if current_shard():
                raise ShardDone
            codec = Codec(solver.task.format, load_tokenizer(layout.POLICY))
            rows = import_step_labels(layout.RAW / settings.file, codec, like_held_out())
        elif is_forced:
            rows = label_forced(solver, problems, scratch)
        else:
            labelled = MappedRows([layout.LABELS], scratch)
            rows = label_steps(solver, problems, labelled, settings, scratch)
        write_table(layout.STEP_LABELS / f"{name}.parquet", rows)
