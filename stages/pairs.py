"""Mine and label an entry of `pairs`."""

from branchwise.pipeline.stage import entry_name, resumable, stage
from branchwise.files import write_table
from branchwise.labelling.pairs import mine_pairs
from branchwise.pipeline import layout
from branchwise.solver.solver import Solver
from branchwise.tasks.store import load_problems

with stage(sharded=True) as params:
    name = entry_name()
    settings = params.pairs[name]
    solver = Solver(layout.POLICY, seed=params.seed, **params.solver_arguments(settings.search))
    inputs = layout.POLICY, layout.VERIFIERS, layout.TRAIN, settings, params.seed
    with resumable(f"pairs-{name}", *inputs) as scratch:
        pairs = mine_pairs(solver, load_problems(layout.TRAIN), settings, scratch)
        write_table(layout.PAIRS / f"{name}.parquet", pairs)
