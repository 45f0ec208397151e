"""Our greedy decoding on GSM8K against lm-eval's, with the same model and problems.

    pip install lm-eval && python benchmarks/harness.py

Run it in a workspace of the recipe `gsm8k-1.7b`, after `dvc repro search@greedy`. lm-eval differs
from us in its grader, its prompt and its engine, and each is tried apart. Its engine is slow on a
CPU, so that takes only the first `--problems`. Finished work is kept, and a second call resumes.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import lm_eval
import torch
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from ruamel.yaml import YAML

from branchwise import Solver
from branchwise.engine.cpu.tuning import tune
from branchwise.files import Row, read_jsonl, write_json
from branchwise.models.loading import pick_device, pick_dtype
from branchwise.reports.runs import RESULTS
from branchwise.reports.statistics import paired_interval
from branchwise.reports.tables import markdown
from branchwise.solver.resuming import solve_resumably
from branchwise.stages.runtime import policy_codec
from branchwise.tasks.format import Codec
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.params import Params

FILTERS = ("strict-match", "flexible-extract")
OUTPUT = layout.PROGRESS / "benchmark/harness"


def text_of(row: Row) -> str:
    """Also of a solution that was cut short, which has no `solution`."""
    return "".join(candidate["solution"] for candidate in row["candidates"])


class Answered(LM):
    """Gives lm-eval our solutions, but only for the very prompts that they answer."""

    tokenizer_name = "policy"

    def __init__(self, codec: Codec, rows: Sequence[Row]) -> None:
        super().__init__()
        self._tokenizer = codec.tokenizer
        self._texts = {codec.prompt_text(row["question"]): text_of(row) for row in rows}

    def apply_chat_template(self, turns: list[Row], add_generation_prompt: bool = True) -> Any:
        return self._tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=add_generation_prompt
        )

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [self._texts[request.args[0]] for request in requests]

    def loglikelihood(self, requests: Sequence[Any]) -> Any:
        raise NotImplementedError("GSM8K asks only for text")

    loglikelihood_rolling = loglikelihood


def harness_task(params: Params) -> Row:
    """lm-eval's own definition, on the workspace's files.

    All problems get the same five examples and not random ones, so that they share a prefix.
    """
    task: Row = YAML(typ="safe").load(Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml")
    task["generation_kwargs"]["max_gen_toks"] = params.run("greedy").max_tokens
    files = {"data_files": params.data.files}
    source = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": files}
    return task | source | {"fewshot_config": {"sampler": "first_n"}}


def judged(model: LM, task: Row, problems: int, **options: Any) -> dict[str, Row]:
    """By question: the solution, and whether it is right by each of lm-eval's filters."""
    found = lm_eval.simple_evaluate(
        model, tasks=[task], limit=problems, bootstrap_iters=0, **options
    )
    rows: dict[str, Row] = {}
    for one in found["samples"]["gsm8k"]:
        row = rows.setdefault(one["doc"]["question"].strip(), {"solution": one["resps"][0][0]})
        row[one["filter"]] = one["exact_match"]
    return rows


def with_its_prompt(params: Params, task: Row) -> dict[str, Row]:
    """The examples are turns of a chat, as the makers of chat models run lm-eval."""
    shown = read_jsonl(Path(params.data.files["train"]))[: task["num_fewshot"]]
    examples = [{"question": one["question"], "solution": one["answer"]} for one in shown]
    posed = params.task.model_dump(exclude_unset=True) | {"examples": examples, "shots": len(shown)}
    arguments = params.solver_arguments(params.search | params.searches["greedy"])
    solver = Solver(layout.POLICY, task=posed, **arguments)
    problems = load_problems(layout.PROBLEMS / "test.jsonl")
    journal = solve_resumably(solver, problems, OUTPUT / "its-prompt", "lm-eval's prompt")
    rows = [entry["row"] for entry in journal]
    model = Answered(solver.engine.policy.codec, rows)
    solver.close()
    return judged(model, task, len(rows), apply_chat_template=True, fewshot_as_multiturn=True)


def its_engine(params: Params, batch: int) -> LM:
    device = pick_device("auto")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    dtype = pick_dtype("auto", device)
    model = HFLM(str(layout.POLICY), device=str(device), dtype=dtype, batch_size=batch)
    tune(model.model, int8=False, fuse=False)  # the same sums, but faster on a CPU
    return model


def table(ours: Mapping[str, Row], theirs: Mapping[str, Mapping[str, Row]]) -> str:
    rows = [
        ["lm-eval's", "filter", "problems", "lm-eval %", "ours %", "ours less theirs", "same text"]
    ]
    for part, found in theirs.items():
        own = [ours[question] for question in found]
        right = [float(row["correct"]) for row in own]
        texts = zip(own, found.values(), strict=True)
        same = fmean(text_of(one) == other["solution"].strip() for one, other in texts)
        for name in FILTERS:
            matched = [row[name] for row in found.values()]
            gap, low, high = (100 * one for one in paired_interval(right, matched))
            shares = (f"{100 * fmean(one):.1f}" for one in (matched, right))
            gaps = f"{gap:+.1f} ({low:+.1f} to {high:+.1f})"
            rows.append([part, name, str(len(own)), *shares, gaps, f"{same:.0%}"])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=40)
    parser.add_argument("--batch", type=int, default=20)
    given, params, codec = parser.parse_args(), Params.load(), policy_codec()
    ours = read_jsonl(layout.RUNS / "greedy" / RESULTS)
    task = harness_task(params)
    with_ours = task | {
        "num_fewshot": 0,
        "doc_to_text": lambda doc: codec.prompt_text(doc["question"].strip()),
    }
    theirs = {
        "grader": judged(Answered(codec, ours), with_ours, len(ours)),
        "grader and prompt": with_its_prompt(params, task),
        "grader and engine": judged(
            its_engine(params, given.batch),
            with_ours,
            min(given.problems, len(ours)),
            use_cache=str(OUTPUT / "its-engine"),
        ),
    }
    write_json(OUTPUT / "solutions.json", theirs)
    print(table({row["question"]: row for row in ours}, theirs))


if __name__ == "__main__":
    main()
