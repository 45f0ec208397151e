"""Train every verifier and head again for a round's policy, or hand the old ones on to it."""

import shutil

from branchwise.files import atomic
from branchwise.models.cards import VerifierCard, policy_identity
from branchwise.models.identity import weights_signature
from branchwise.runtime.shards import training_rank
from branchwise.stages.runtime import StageRun
from branchwise.stages.verifier import train_verifier
from branchwise.workspace import layout
from branchwise.workspace.rounds import Home


def hand_on(name: str, old: Home, new: Home) -> None:
    """The same weights, with a card that names the new policy."""
    card = VerifierCard.load(old.verifiers / name)
    probe = card.probe and card.probe.model_copy(update={"weights": weights_signature(new.policy)})
    with atomic(new.verifiers / name) as folder:
        shutil.copytree(old.verifiers / name, folder, copy_function=shutil.copyfile)
        card.model_copy(update={"policy": policy_identity(new.policy), "probe": probe}).save(folder)


def main(run: StageRun) -> None:
    params, round = run.params, run.entry
    old, new = params.home_before(round), params.home(round)
    new.verifiers.mkdir(parents=True, exist_ok=True)
    curves = {}
    with run.resumable() as scratch:
        for name in params.verifiers | params.heads:
            if params.reverify_mode(round) != "keep":
                curves[name] = train_verifier(params, name, scratch, round)[1]
            elif not training_rank():
                hand_on(name, old, new)
    run.save_work(layout.ROUND_REPORTS / round / "reverify.json", {"curves": curves})
