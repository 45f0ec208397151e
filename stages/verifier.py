"""Train an entry of `verifiers`, or fit an entry of `heads` on one, and diagnose the result."""

from branchwise.pipeline.stage import entry_name, resumable, save_curve, stage, stored_task
from branchwise.files import atomic, load_table, write_json
from branchwise.models.loading import load_tokenizer
from branchwise.pipeline import layout
from branchwise.reports.diagnostics import diagnose
from branchwise.tasks.format import Codec, StepFormat
from branchwise.training.settings import HeadSettings
from branchwise.training.verifier import fit, new_verifier, score_validation, with_new_head

with stage() as params:
    name, task = entry_name(), stored_task()["task"]
    settings = params.heads.get(name) or params.verifiers[name]
    seed = params.seed + settings.seed
    codec = Codec(StepFormat.of(task), load_tokenizer(layout.POLICY))
    if isinstance(settings, HeadSettings):
        start, whole = layout.VERIFIERS / settings.verifier, params.verifiers[settings.verifier]
        verifier = with_new_head(start, settings, seed)
    else:
        start, whole = layout.POLICY if settings.start == "policy" else layout.BASE, settings
        verifier = new_verifier(start, layout.POLICY, codec, task, settings, seed)

    labels = load_table(layout.LABELS)
    data = (
        layout.STEP_LABELS / f"{whole.step_labels}.parquet" if whole.step_labels else layout.LABELS
    )
    with resumable(f"verifier-{name}", start, data, task, settings.model_dump(), seed) as scratch:
        rows = load_table(data) if whole.step_labels else labels
        save_curve(f"verifier-{name}", fit(verifier, rows, codec, settings, seed, scratch))
        with atomic(layout.VERIFIERS / name) as folder:
            verifier.save(folder)
    figures = diagnose(*score_validation(verifier, labels, codec), settings.exclude)
    write_json(layout.DIAGNOSTICS / f"verifier-{name}.json", figures)
