"""Train an entry of `verifiers`, or fit an entry of `heads` on one, and diagnose the result."""

from collections.abc import Sequence
from pathlib import Path

from branchwise.api.probing import policy_states, probe_card
from branchwise.data.forced import as_rollouts
from branchwise.data.imported import rollout_of
from branchwise.files import Row, atomic, read_jsonl, write_json
from branchwise.progress import notice
from branchwise.reports.diagnostics import diagnose
from branchwise.runtime.distributed import wait_for_all
from branchwise.runtime.shards import training_rank
from branchwise.stages.runtime import (
    StageRun,
    label_tables,
    policy_codec,
    save_curve,
    task_of,
)
from branchwise.tables import MappedRows, having, rows_of, write_table
from branchwise.tasks.format import Codec
from branchwise.tasks.problem import Problem
from branchwise.training.loop import Curve
from branchwise.training.probe import FittedProbe, fit_probe, with_uncertainty
from branchwise.training.settings import HeadSettings, VerifierSettings
from branchwise.training.verifier import (
    continued,
    fit,
    new_verifier,
    score_validation,
    with_new_head,
)
from branchwise.verifiers.model import Verifier
from branchwise.verifiers.probe import Probe
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.rounds import Home, overridden
from branchwise.workspace.solving import stage_solver


def train_verifier(
    params: Params, name: str, scratch: Path, round: str | None = None
) -> tuple[Verifier | FittedProbe, Curve]:
    home = params.home(round)
    task = task_of(home.policy)
    settings = params.heads.get(name) or params.verifiers[name]
    whole = params.verifiers[getattr(settings, "verifier", name)]
    if settings is whole and whole.unread:
        notice(f"warning: verifiers.{name}: backbone: {whole.backbone} ignores {whole.unread}")
    goes_on = False
    if round and not isinstance(settings, HeadSettings):
        changes = params.iteration.reverify
        # A probe's weights mean nothing on another policy's states.
        goes_on = params.reverify_mode(round) == "continue" and not whole.is_probe
        # A trained verifier's values need no phasing in.
        settings = settings.model_copy(update={"td_warmup": 0}) if goes_on else settings
        settings = overridden(settings, changes)
    seed, codec = params.seed + settings.seed, policy_codec(home.policy)

    # Rounds make no step labels, so a process model learns its old ones again.
    steps = layout.STEP_LABELS / f"{whole.step_labels}.parquet"
    tables = [steps] if whole.step_labels else label_tables(params, round)
    tables += [] if whole.step_labels else _judged_in_use(codec, scratch)
    rows: Sequence[Row] = MappedRows(tables, scratch)
    # Nor do they sample validation problems.
    is_forced = params.learns_forced(name)
    labels = rows if layout.LABELS in tables or is_forced else MappedRows([layout.LABELS], scratch)
    validation = having(labels, "split", "validation")
    if goes_on and not whole.step_labels:
        rows = having(rows, "round", params.round_number(round)) or rows

    if whole.is_probe:
        probe, curve = _train_probe(params, settings, home, rows, validation, seed, is_forced)
        with atomic(home.verifiers / name) as folder:
            probe.save(folder)
        return probe, curve

    if isinstance(settings, HeadSettings):
        start = home.verifiers / settings.verifier
        verifier = with_new_head(start, settings, seed)
    elif round and goes_on:
        start = params.home_before(round).verifiers / name
        verifier = continued(start, home.policy, settings, seed)
    else:
        start = home.policy if settings.start == "policy" else layout.BASE
        verifier = new_verifier(start, home.policy, codec, task, settings, seed)
    curve = fit(verifier, rows, codec, settings, seed, scratch / name, validation)
    if not training_rank():
        with atomic(home.verifiers / name) as folder:
            verifier.save(folder)
    wait_for_all()
    return verifier, curve


def _judged_in_use(codec: Codec, scratch: Path) -> list[Path]:
    """A table of the solutions that have a verdict from use, if there are any."""
    rows = [
        rollout_of(Problem(row["question"]), row["solution"], "train", codec)
        | {"label": float(row["label"])}
        for row in read_jsonl(layout.VERDICTS)
    ]
    if not rows:
        return []
    table = scratch / "verdicts.parquet"
    if not training_rank():
        write_table(table, rows)
    wait_for_all()
    return [table]


def _train_probe(
    params: Params,
    settings: VerifierSettings | HeadSettings,
    home: Home,
    rows: Sequence[Row],
    validation: Sequence[Row],
    seed: int,
    is_forced: bool,
) -> tuple[FittedProbe, Curve]:
    if isinstance(settings, VerifierSettings) and is_forced:  # it reads the policy as that thinks
        sampling = params.step_labels[str(settings.step_labels)].sampling
        task = stage_solver(params, home.policy, {"thinking": True}, seed).task
        policy = policy_states(home.policy, sampling, task=task)
        described = task_of(home.policy) | task.format.stored()
        search = sampling | {"n": 1, "thinking_exit": "probe"}
    else:
        stored = layout.STATES if home == Home() and layout.STATES.exists() else None
        policy = policy_states(home.policy, params.rollouts.sampling, stored)
        described = task_of(home.policy)
        search = params.rollouts.sampling | {"n": params.rollouts.validation_samples}
    if isinstance(settings, HeadSettings):
        plain = Probe.load(home.verifiers / settings.verifier)
        probe = with_uncertainty(plain, policy, rows, settings.uncertainty, settings, seed)
        return FittedProbe(probe, policy), []
    card = probe_card(home.policy, policy, described, settings, search)
    may_be_blank = params.checks.alike_labels == "warn"
    probe, curve = fit_probe(policy, card, rows, validation, settings, seed, may_be_blank)
    return FittedProbe(probe, policy), curve


def main(run: StageRun) -> None:
    params = run.params
    name = run.entry
    with run.resumable() as scratch:
        verifier, curve = train_verifier(params, name, scratch)
    if training_rank():
        return
    save_curve(f"verifier-{name}", curve)
    table = layout.LABELS
    if is_forced := params.learns_forced(name):
        table = layout.STEP_LABELS / f"{params.verifiers[name].step_labels}.parquet"
    validation = [row for row in rows_of(table) if row["split"] == "validation"]
    validation = as_rollouts(validation) if is_forced else validation
    scored = score_validation(verifier, validation, policy_codec())
    figures = diagnose(*scored, (params.heads.get(name) or params.verifiers[name]).exclude)
    write_json(layout.DIAGNOSTICS / f"verifier-{name}.json", figures)
