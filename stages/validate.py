"""Check the problems, the rollouts and labels, or a set of pairs, before any training on them."""

from branchwise.pipeline.stage import entry_name, held_out_questions, stage, stored_task
from branchwise.files import load_table, write_json
from branchwise.pipeline import layout, validation
from branchwise.tasks.store import load_located

with stage():
    what, held_out = entry_name(), held_out_questions()
    if what == "problems":
        splits = {path.stem: load_located(path) for path in sorted(layout.PROBLEMS.glob("*.jsonl"))}
        suites = [validation.problem_suite(splits, stored_task()["checkable"])]
        if practice := load_located(layout.PRACTICE):
            suites.append(validation.practice_suite(practice, held_out))
    elif what == "labels":
        suites = [
            validation.rollout_suite(load_table(layout.ROLLOUTS), held_out),
            validation.label_suite(load_table(layout.LABELS), held_out),
        ]
    else:
        pairs = load_table(layout.PAIRS / f"{what.removeprefix('pairs-')}.parquet")
        suites = [validation.pair_suite(pairs, held_out)]
    validation.validate(suites, layout.DATA_DOCS / what)
    write_json(layout.CHECKS / f"{what}.json", {"passed": [suite.name for suite in suites]})
