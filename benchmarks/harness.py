"""Our greedy decoding on GSM8K against lm-eval's, with the same model and problems.

    pip install lm-eval && python benchmarks/harness.py

Run it in a workspace of the recipe `gsm8k-1.7b`, after `dvc repro search@greedy`. With our prompt,
lm-eval differs from us only in its engine and its grader. With its own five examples, it is run as
the makers of chat models run it.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from ruamel.yaml import YAML

from branchwise.files import Row, write_json
from branchwise.models.loading import pick_device, pick_dtype
from branchwise.reports.metrics import load_rows
from branchwise.reports.statistics import paired_interval
from branchwise.reports.tables import markdown
from branchwise.stages.runtime import policy_codec
from branchwise.workspace import layout
from branchwise.workspace.params import Params

FILTERS = ("strict-match", "flexible-extract")
OUTPUT = layout.PROGRESS / "benchmark/harness.json"


def harness_task(params: Params) -> Row:
    """lm-eval's own definition, on the workspace's files."""
    task: Row = YAML(typ="safe").load(Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml")
    task["generation_kwargs"]["max_gen_toks"] = params.run("greedy").max_tokens
    files = {"data_files": params.data.files}
    return task | {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": files}


def answers(model: Any, task: Row, problems: int, as_chat: bool) -> dict[str, Row]:
    """By question: the solution, and whether it is right by each of lm-eval's filters."""
    chat = {"apply_chat_template": as_chat, "fewshot_as_multiturn": as_chat}
    found = lm_eval.simple_evaluate(model, tasks=[task], limit=problems, bootstrap_iters=0, **chat)
    rows: dict[str, Row] = {}
    for one in found["samples"]["gsm8k"]:
        row = rows.setdefault(one["doc"]["question"].strip(), {"solution": one["resps"][0][0]})
        row[one["filter"]] = one["exact_match"]
    return rows


def table(ours: dict[str, Row], theirs: dict[str, dict[str, Row]]) -> str:
    rows = [["prompt", "lm-eval's filter", "lm-eval %", "ours %", "ours less theirs", "same text"]]
    for prompt, found in theirs.items():
        own = [ours[question] for question in found]
        right = [float(row["correct"]) for row in own]
        texts = zip(own, found.values(), strict=True)
        same = fmean(one["solution"].strip() == other["solution"].strip() for one, other in texts)
        for name in FILTERS:
            matched = [row[name] for row in found.values()]
            gap, low, high = (100 * one for one in paired_interval(right, matched))
            shares = (f"{100 * fmean(one):.1f}" for one in (matched, right))
            gaps = f"{gap:+.1f} ({low:+.1f} to {high:+.1f})"
            rows.append([prompt, name, *shares, gaps, f"{same:.0%}"])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--batch", type=int, default=100)
    given, params, device = parser.parse_args(), Params.load(), pick_device("auto")
    ours = {row["question"]: row for row in load_rows(layout.RUNS / "greedy")}
    problems = min(given.problems, len(ours))
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    dtype = pick_dtype(params.run("greedy").dtype, device)
    model = HFLM(str(layout.POLICY), device=str(device), dtype=dtype, batch_size=given.batch)
    prompt = policy_codec().prompt_text
    posed = {"num_fewshot": 0, "doc_to_text": lambda doc: prompt(doc["question"].strip())}
    theirs = {
        "ours": answers(model, harness_task(params) | posed, problems, as_chat=False),
        "its own": answers(model, harness_task(params), problems, as_chat=True),
    }
    write_json(OUTPUT, theirs)
    print(table(ours, theirs))


if __name__ == "__main__":
    main()
