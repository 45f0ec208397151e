"""Grade every rollout, or score it with the reward model."""

from branchwise.data.outcomes import Outcomes
from branchwise.stages.runtime import StageRun
from branchwise.tables import Table, write_table
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    problems = load_problems(layout.TRAIN) + load_problems(layout.VALIDATION)
    outcomes = Outcomes(load_task(params.task), params.reward_in(), problems)
    with run.resumable() as scratch:
        write_table(layout.LABELS, outcomes.labelled(Table(layout.ROLLOUTS), scratch))
