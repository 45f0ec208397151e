"""Make or import an entry of `step_labels`, for a process reward model."""

from branchwise.pipeline.stage import entry_name, held_out_questions, resumable, stage
from branchwise.files import load_table, write_table
from branchwise.labelling.steps import import_step_labels, label_steps
from branchwise.models.loading import load_tokenizer
from branchwise.pipeline import layout
from branchwise.shards import ShardDone, current_shard
from branchwise.solver.solver import Solver
from branchwise.tasks.format import Codec
from branchwise.tasks.store import load_problems

name = entry_name()
with stage(sharded=True) as params:
    settings = params.step_labels[name]
    solver = Solver(layout.POLICY, seed=params.seed, **settings.sampling)
    inputs = layout.POLICY, layout.LABELS, layout.PLUGINS, settings, params.seed
    with resumable(f"step-labels-{name}", *inputs) as scratch:
        if settings.file:
            if current_shard():
                raise ShardDone
            codec = Codec(solver.task.format, load_tokenizer(layout.POLICY))
            rows = import_step_labels(layout.RAW / settings.file, codec, held_out_questions())
        else:
            problems, labelled = load_problems(layout.TRAIN), load_table(layout.LABELS)
            rows = label_steps(solver, problems, labelled, settings, scratch)
        write_table(layout.STEP_LABELS / f"{name}.parquet", rows)
