"""Train an entry of `verifiers`, or fit an entry of `heads` on one, and diagnose the result."""

from branchwise.pipeline.stage import entry_name, save_curve, stage
from branchwise.files import load_table, write_json
from branchwise.pipeline import layout
from branchwise.pipeline.verifying import policy_codec, train_verifier
from branchwise.reports.diagnostics import diagnose
from branchwise.training.verifier import score_validation

with stage(trains=True) as params:
    name = entry_name()
    verifier, curve = train_verifier(params, name)
    save_curve(f"verifier-{name}", curve)
    scored = score_validation(verifier, load_table(layout.LABELS), policy_codec())
    figures = diagnose(*scored, (params.heads.get(name) or params.verifiers[name]).exclude)
    write_json(layout.DIAGNOSTICS / f"verifier-{name}.json", figures)
