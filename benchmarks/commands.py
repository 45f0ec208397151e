"""The seconds that each command takes from start to exit, on a small and a large input.

python benchmarks/commands.py

Run it in a workspace that has finished. The large inputs are made up, and have 100,000 rows.
"""

import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from branchwise.files import write_jsonl
from branchwise.reports.tables import markdown

SIZES = {"small": 20, "large": 100_000}
ON_A_FILE = [
    "branchwise check {file} --grader number",
    "branchwise grade {file} --grader number --output {out}",
    "branchwise curves {file}",
    "branchwise compare {rows} {rows}",
    "branchwise init {out} --model HuggingFaceTB/SmolLM2-135M-Instruct --data {file}",
]
IN_PYTHON = "from branchwise import Solver; Solver('models/policy').solve('What is 3 plus 4?')"
ALONE = [
    "branchwise --help",
    "branchwise solve 'What is 3 plus 4?'",
    f'python -c "{IN_PYTHON}"',
    "branchwise report",
    "branchwise bundle {out}",
    "branchwise run",
    "dvc repro",
]


def write_inputs(folder: Path, count: int) -> None:
    rng, samples, rows = random.Random(0), [], []
    for number in range(count):
        question, answer = f"What is {number} plus 7?", number + rng.choice([7, 7, 8])
        solution = f"{number} + 7 = {answer}\nThe answer is {answer}."
        samples.append({"question": question, "gold": str(number + 7), "solution": solution})
        verdict = {"correct": answer == number + 7, "tokens": {"sampled": 20}, "candidates": []}
        rows.append({"id": str(number), "question": question} | verdict)
    write_jsonl(folder / "file.jsonl", samples)
    write_jsonl(folder / "rows.jsonl", rows)


def seconds(command: str, inputs: Path) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: inputs / f"{name}.jsonl" for name in ("file", "rows")}
        words = shlex.split(command.format(**files, out=Path(scratch, "out.jsonl")))
        start = time.perf_counter()
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command}: {done.stderr}")
    return f"{time.perf_counter() - start:.1f}"


def main() -> None:
    table = [["command", *SIZES]]
    with tempfile.TemporaryDirectory() as scratch:
        for size, count in SIZES.items():
            write_inputs(Path(scratch, size), count)
        table += [
            [one, *(seconds(one, Path(scratch, size)) for size in SIZES)] for one in ON_A_FILE
        ]
        table += [[one, seconds(one, Path(scratch)), ""] for one in ALONE]
    print(markdown(table))


if __name__ == "__main__":
    main()
