"""The five tasks on which `init --model --data` is measured, as the files that a user would have.

python benchmarks/own_tasks.py FOLDER --from DIR

DIR has prontoqa/all.jsonl and mawps/all.jsonl, as `branchwise fetch` leaves them in data/raw.
"""

import argparse
import random
import shutil
from pathlib import Path
from typing import Any

import shop

from branchwise.files import Row, read_jsonl, write_jsonl
from branchwise.tasks.problem import Problem
from branchwise.tasks.registry import load_task
from branchwise.tasks.splits import DataSettings, make_splits
from branchwise.workspace.create import OWN_RECIPE, recipe_params

SIZE, WORKED = 1500, 150  # problems, and the training problems with a worked solution
GYM: dict[str, dict[str, Any]] = {
    "chain_sum": {"min_terms": 2, "max_terms": 5, "min_digits": 1, "max_digits": 3},
    "leg_counting": {"min_animals": 1, "max_animals": 3, "max_instances": 9},
}


def prontoqa(source: Path) -> list[Row]:
    proofs = {row["question"]: row["answer"][0]["text"] for row in read_jsonl(source)}
    questions = random.Random(0).sample([*proofs], SIZE)
    read = {"train": [("", Problem(question, "1")) for question in questions]}
    data = DataSettings.parse(recipe_params(OWN_RECIPE)["data"])
    worked = {
        p.question for _, p in make_splits(load_task("custom"), data, read, 0)["train"][:WORKED]
    }
    return [
        {"question": q, "answer": proofs[q].split()[-1].rstrip(".")}
        | {"solution": proofs[q] if q in worked else ""}
        for q in questions
    ]


def sql() -> list[Row]:
    rng, queries = random.Random(0), dict[str, str]()
    while len(queries) < SIZE:
        question, query = shop.problem(rng)
        if (rows := shop.result(query)) and rows.keys() - {(None,), (0,)}:
            queries[question] = query
    return [{"question": question, "answer": query} for question, query in queries.items()]


def gym(name: str) -> list[Row]:
    from reasoning_gym import create_dataset

    entries = create_dataset(name, size=4 * SIZE, seed=1, **GYM[name])
    golds = {entry["question"].strip(): entry["answer"] for entry in entries}
    return [{"question": question, "answer": gold} for question, gold in golds.items()][:SIZE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--from", dest="source", type=Path, required=True)
    given = parser.parse_args()
    words = {row["input"]: row["target"] for row in read_jsonl(given.source / "mawps/all.jsonl")}
    tasks = {
        "prontoqa": prontoqa(given.source / "prontoqa/all.jsonl"),
        "sql": sql(),
        "mawps": [{"question": question, "answer": gold} for question, gold in words.items()],
    }
    for name, rows in (tasks | {name: gym(name) for name in GYM}).items():
        write_jsonl(given.folder / f"{name}.jsonl", rows)
    (given.folder / "schema.txt").write_text(shop.CONTEXT)
    shutil.copyfile(shop.__file__, given.folder / "shop.py")


if __name__ == "__main__":
    main()
