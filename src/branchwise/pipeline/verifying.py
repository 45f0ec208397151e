"""Training an entry of `verifiers` or `heads`, for the first time or in a later round."""

from pathlib import Path

from branchwise.pipeline.stage import resumable, stored_task
from branchwise.files import atomic, load_table
from branchwise.models.loading import load_tokenizer
from branchwise.pipeline import layout
from branchwise.pipeline.params import Params
from branchwise.pipeline.rounds import Home, overridden
from branchwise.tasks.format import Codec, StepFormat
from branchwise.training.loop import Curve
from branchwise.training.settings import HeadSettings
from branchwise.training.verifier import continued, fit, new_verifier, with_new_head
from branchwise.verifiers.model import Verifier


def policy_codec(policy: Path = layout.POLICY) -> Codec:
    return Codec(StepFormat.of(stored_task()["task"]), load_tokenizer(policy))


def train_verifier(params: Params, name: str, round: str | None = None) -> tuple[Verifier, Curve]:
    home, task = params.home(round), stored_task()["task"]
    settings = params.heads.get(name) or params.verifiers[name]
    whole = params.verifiers[getattr(settings, "verifier", name)]
    goes_on = False
    if round and not isinstance(settings, HeadSettings):
        changes = params.iteration.reverify
        goes_on = (params.rounds[round].mode or changes.mode) == "continue"
        # A trained verifier's values need no phasing in.
        settings = settings.model_copy(update={"td_warmup": 0}) if goes_on else settings
        settings = overridden(settings, changes)
    seed, codec = params.seed + settings.seed, policy_codec(home.policy)

    if isinstance(settings, HeadSettings):
        start = home.verifiers / settings.verifier
        verifier = with_new_head(start, settings, seed)
    elif round and goes_on:
        start = Home(Path(params.rounds[round].after)).verifiers / name
        verifier = continued(start, home.policy, settings, seed)
    else:
        start = home.policy if settings.start == "policy" else layout.BASE
        verifier = new_verifier(start, home.policy, codec, task, settings, seed)

    # Rounds make no step labels, so a process model learns its old ones again.
    data = layout.STEP_LABELS / f"{whole.step_labels}.parquet" if whole.step_labels else home.labels
    rows = load_table(data)
    if goes_on and not whole.step_labels:
        rows = [row for row in rows if row["round"] == params.round_number(round)] or rows
    inputs = start, data, task, settings.model_dump(), seed
    with resumable(f"verifier-{name}-{round}", *inputs) as scratch:
        curve = fit(verifier, rows, codec, settings, seed, scratch)
        with atomic(home.verifiers / name) as folder:
            verifier.save(folder)
    return verifier, curve
