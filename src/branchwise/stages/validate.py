"""Check the problems, the rollouts and labels, or a set of pairs, before any training on them."""

from branchwise.data import checks
from branchwise.files import write_json
from branchwise.stages.runtime import StageRun, held_out_questions, stored_task
from branchwise.tables import load_table, rows_of
from branchwise.tasks.store import load_located
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    what, held_out = run.entry, held_out_questions()
    if what == "problems":
        splits = {path.stem: load_located(path) for path in sorted(layout.PROBLEMS.glob("*.jsonl"))}
        suites = [checks.problem_suite(splits, stored_task()["needs_gold"])]
        if practice := load_located(layout.PRACTICE):
            suites.append(checks.practice_suite(practice, held_out))
    elif what == "labels":
        must_differ = params.checks.alike_labels == "stop"
        suites = [
            checks.rollout_suite(rows_of(layout.ROLLOUTS), held_out),
            checks.label_suite(rows_of(layout.LABELS), held_out, must_differ),
        ]
    else:
        pairs = load_table(layout.PAIRS / f"{what.removeprefix('pairs-')}.parquet")
        suites = [checks.pair_suite(pairs, held_out)]
    checks.validate(suites, layout.DATA_DOCS / what)
    write_json(layout.CHECKS / f"{what}.json", {"passed": [suite.name for suite in suites]})
