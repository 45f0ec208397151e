"""Train every verifier and head again, for a round's policy."""

from branchwise.stages.runtime import StageRun
from branchwise.stages.verifier import train_verifier
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    round = run.entry
    params.home(round).verifiers.mkdir(parents=True, exist_ok=True)
    with run.resumable() as scratch:
        names = params.verifiers | params.heads
        curves = {name: train_verifier(params, name, scratch, round)[1] for name in names}
    run.save_work(layout.ROUND_REPORTS / round / "reverify.json", {"curves": curves})
