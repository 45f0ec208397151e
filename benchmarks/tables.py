"""Peak memory of `label`, validation and the start of verifier training, by the rollouts' size.

    python benchmarks/tables.py [MILLIONS OF TOKENS ...]

The rollouts are made up: 16 for each problem, each of 500 tokens in 20 steps, with 2,000 characters
of text. The model is tiny, so that what is measured is the data.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from branchwise.files import Row
from branchwise.tables import write_table
from branchwise.tasks.problem import Problem
from branchwise.tasks.store import save_problems
from branchwise.workspace import layout
from branchwise.workspace.create import init

SAMPLES, TOKENS, STEP = 16, 500, 25
MODEL = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64}
MODEL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 1024}
STAGES = (["label"], ["validate", "labels"], ["verifier", "value"])


def problem(number: int) -> Problem:
    question = f"Problem {number}: " + "A shop sells pens and cups. " * 7 + "How many are left?"
    return Problem(question, "7", str(number), ("The answer is 7.",))


def rollouts(train: list[Problem], validation: list[Problem]) -> Iterator[Row]:
    rng = random.Random(0)
    for split, problems in (("train", train), ("validation", validation)):
        for one in (one for one in problems for _ in range(SAMPLES)):
            solution = f"{rng.randbytes(990).hex(' ', 50)}\nThe answer is {rng.choice('67')}."
            yield (
                {"id": one.id, "question": one.question, "split": split, "checkpoint": 1}
                | {"solution": solution, "finished": True, "tokens": [*rng.randbytes(TOKENS)]}
                | {"step_ends": [*range(STEP, TOKENS + 1, STEP)]}
            )


def peak_of(root: Path, script: str, *entry: str) -> tuple[float, float]:
    """Megabytes, and seconds."""
    start, command = time.perf_counter(), [sys.executable, f"stages/{script}.py", *entry]
    process = subprocess.Popen(command, cwd=root, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{script} failed")
    return usage.ru_maxrss / 1024, time.perf_counter() - start


def main(sizes: list[int]) -> None:
    changes = {"task": {"name": "custom"}, "base": {"config": MODEL, "steps": 1}}
    changes |= {"verifiers.value": {"steps": 3}, "data.files": {"train": "data/raw/none.csv"}}
    with tempfile.TemporaryDirectory() as folder:
        init(root := Path(folder), "custom", changes)
        save_problems(root / layout.SOURCES / "train.jsonl", [("", problem(n)) for n in range(20)])
        for script in ("prepare", "base", "sft"):
            peak_of(root, script)
        validation = [problem(-n) for n in range(1, 5)]
        save_problems(root / layout.VALIDATION, [("", one) for one in validation])
        (root / layout.PROBLEMS / "test.jsonl").unlink()
        for millions in sizes:
            train = [problem(n) for n in range(millions * 10**6 // (SAMPLES * TOKENS))]
            save_problems(root / layout.TRAIN, [("", one) for one in train])
            write_table(root / layout.ROLLOUTS, rollouts(train, validation))
            for stage in STAGES:
                megabytes, seconds = peak_of(root, *stage)
                print(
                    f"{millions}M tokens, {stage[0]}: {megabytes:.0f} MB, {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [10, 100])
