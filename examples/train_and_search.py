"""Train a verifier and search with it: python train_and_search.py MODEL PROBLEMS.csv"""

import csv
import sys
from pathlib import Path

from branchwise import Solver, compare, train_verifier

model, file = sys.argv[1:]
rows = list(csv.DictReader(Path(file).read_text("utf-8-sig").splitlines(keepends=True)))
test, train = rows[: len(rows) // 4], rows[len(rows) // 4 :]

task = {"prompt": '{question}\nThink step by step, and end with "The answer is ...".\n'}
vote = {"task": task, "method": "sample", "n": 8, "temperature": 0.7, "max_tokens": 128}
probe = train_verifier(model, Solver(model, **vote).solve_many(train), "probe", task=task)

runs = {
    "greedy": Solver(model, task=task, max_tokens=128).solve_many(test),
    "vote": Solver(model, **vote).solve_many(test),
    "probe": Solver(model, probe, **vote).solve_many(test),
}
for row in compare(runs):
    print("{run}: {accuracy:.0%} right, with {tokens:.0f} tokens per problem".format(**row))
