"""Mine and label an entry of `pairs`."""

from branchwise.data.pairs import mine_pairs
from branchwise.solver.solver import Solver
from branchwise.stages.runtime import StageRun
from branchwise.tables import write_table
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    name = run.entry
    settings = params.pairs[name]
    solver = Solver(layout.POLICY, seed=params.seed, **params.solver_arguments(settings.search))
    with run.resumable() as scratch:
        pairs = mine_pairs(solver, load_problems(layout.TRAIN), settings, scratch)
        write_table(layout.PAIRS / f"{name}.parquet", pairs)
