"""The files of the recipe `thinking`: one variant of each of GSM-Plus's 300 seed problems.

    python benchmarks/gsm_plus.py TESTMINI.jsonl

Run it in the workspace. The kinds of variant take turns, and the unanswerable kind is left out.
"""

import random
import sys
from collections import defaultdict
from pathlib import Path

from branchwise.files import Row, read_jsonl, write_jsonl
from branchwise.workspace import layout

HOME = layout.RAW / "gsm-plus"
VALIDATION = 100


def main(testmini: Path) -> None:
    variants: dict[str, Row] = defaultdict(dict)
    for row in read_jsonl(testmini):
        if row["answer"] != "None":
            variants[row["seed_question"]][row["perturbation_type"]] = row
    seeds, kinds = sorted(variants), sorted({kind for own in variants.values() for kind in own})
    random.Random(0).shuffle(seeds)
    picked = (variants[seed][kinds[at % len(kinds)]] for at, seed in enumerate(seeds))
    rows = [{"question": row["question"], "answer": row["answer"]} for row in picked]
    write_jsonl(HOME / "validation.jsonl", rows[:VALIDATION])
    write_jsonl(HOME / "test.jsonl", rows[VALIDATION:])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
