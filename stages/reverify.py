"""Train every verifier and head again, for a round's policy."""

from branchwise.pipeline.stage import entry_name, save_work, stage
from branchwise.pipeline import layout
from branchwise.pipeline.verifying import train_verifier

with stage(trains=True) as params:
    round = entry_name()
    params.home(round).verifiers.mkdir(parents=True, exist_ok=True)
    curves = {
        name: train_verifier(params, name, round)[1] for name in params.verifiers | params.heads
    }
    save_work(layout.ROUND_REPORTS / round / "reverify.json", {"curves": curves})
