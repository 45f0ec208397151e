"""Mine and label an entry of `pairs`."""

from branchwise.data.pairs import mine_pairs
from branchwise.stages.runtime import StageRun
from branchwise.tables import write_table
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.solving import stage_solver


def main(run: StageRun) -> None:
    params = run.params
    name = run.entry
    settings = params.pairs[name]
    solver = stage_solver(
        params, layout.POLICY, params.solver_arguments(settings.search), params.seed
    )
    with run.resumable() as scratch:
        pairs = mine_pairs(solver, load_problems(layout.TRAIN), settings, scratch)
        write_table(layout.PAIRS / f"{name}.parquet", pairs)
