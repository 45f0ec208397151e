"""A larger model's greedy decoding with its own best prompt, beside a finished `adapt` workspace.

python benchmarks/larger.py [MODEL]     in that workspace
"""

import json
import sys
from statistics import fmean
from typing import Any

from branchwise import Solver
from branchwise.reports.metrics import MEASURES, difference, load_rows
from branchwise.runtime.process import tune_process
from branchwise.solver.operations import operations
from branchwise.stages.trial import run_trial
from branchwise.tasks.prompts import POSING_KEYS
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.params import Params, read_yaml


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    tune_process()
    raw = read_yaml(layout.PARAMS)
    task = {key: value for key, value in raw["task"].items() if key not in POSING_KEYS}
    params = Params.parse(raw | {"task": task, "base": {"model": model}})
    changes, tried = run_trial(params, params.trials["first"])
    task |= {key.removeprefix("task."): one for key, one in changes.items() if "task." in key}
    greedy: dict[str, Any] = params.rollouts.sampling | {"batch": 64}
    solver = Solver(model, task=task, **greedy)
    rows: list[Any] = [
        one.row() for one in solver.solve_many(load_problems(layout.PROBLEMS / "test.jsonl"))
    ]
    ours, accuracy = load_rows(layout.RUNS / params.recommended), MEASURES["accuracy"]
    figures = {"prompt": tried["chosen"], "accuracy": fmean(map(accuracy, rows))}
    figures |= {"operations": operations(solver, rows), "lead": difference(ours, rows, accuracy)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
