"""Real thinking traces: whether any ends early, and what scoring one step by step costs.

    python benchmarks/thinking.py TRACES.jsonl ...

Rows have a `completion`, an `answer` and `is_correct`, as in the traces of Zhang et al. 2025.
"""

import sys
import time
from pathlib import Path

import torch

from branchwise.engine.cache import CachedRunner
from branchwise.engine.trie import Cursor, Meter
from branchwise.files import read_jsonl
from branchwise.models.loading import load_model, load_tokenizer
from branchwise.runtime.process import tune_process
from branchwise.tasks.format import STATED_ANSWER, Codec, Ending
from branchwise.tasks.problem import Problem
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.thinking import OPEN

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.inference_mode()
def main(files: list[Path]) -> None:
    tokenizer, rows = load_tokenizer(MODEL), [row for file in files for row in read_jsonl(file)]
    tokenizer.chat_template += f"{OPEN}\n"  # as in the models that wrote the traces
    task = load_task(TaskSettings(name="aime25", thinking=True, final=STATED_ANSWER))
    codec, early, agreeing, traces = Codec(task.format, tokenizer), 0, 0, []
    for row in rows:
        traces.append(
            steps := codec.steps(codec.split(f"{OPEN}{row['completion'].removeprefix(OPEN)}"))
        )
        path: list[int] = []
        for step in steps[:-1]:
            path += step
            ended = codec.ending(path, len(path) - len(step)) is Ending.SOLUTION
            early += ended and codec.is_thinking(path)
        (verdict,) = task.grade(
            [Problem("", str(row["answer"]))], [codec.whole_text([*path, *steps[-1]])]
        )
        agreeing += verdict.correct == row["is_correct"]
    print(f"{len(rows)} traces in {sum(map(len, traces)):,} steps; {early} end in their thinking")
    print(f"{agreeing} grades agree with the file's")

    plain = load_model(MODEL, with_lm_head=False)
    runner = CachedRunner(load_model(MODEL, with_lm_head=False), 1 << 30)
    steps = max(
        (one for one in traces if sum(map(len, one)) <= runner.context),
        key=lambda t: sum(map(len, t)),
    )
    path, start = [], time.perf_counter()
    for step in steps:
        path += step
        runner.hidden([Cursor([*path], Meter())])
    middle = time.perf_counter()
    plain(torch.tensor([path]), use_cache=False)
    by_step, whole = middle - start, time.perf_counter() - middle
    print(f"{len(path):,} tokens in {len(steps)} steps: {by_step:.1f} s; in one pass {whole:.1f} s")


if __name__ == "__main__":
    tune_process()
    main([*map(Path, sys.argv[1:])])
