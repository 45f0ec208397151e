"""Countdown puzzles whose numbers a workspace of the recipe `countdown` has never seen.

python benchmarks/new_puzzles.py WORKSPACE FILE
"""

import argparse
import itertools
import random
from pathlib import Path

from branchwise.files import read_jsonl, write_jsonl
from branchwise.tasks.countdown import LARGEST, TARGETS, puzzle_of
from branchwise.tasks.number_games import random_game, spaced
from branchwise.workspace import layout

SIZE, NUMBERS, CARDS = 1500, 4, range(1, 21)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("file", type=Path)
    given = parser.parse_args()
    root = given.workspace
    files = [*(root / layout.PROBLEMS).glob("*.jsonl"), root / layout.PRACTICE]
    seen = {puzzle_of(row["question"])[0] for file in files for row in read_jsonl(file)}
    hands = [h for h in itertools.combinations_with_replacement(CARDS, NUMBERS) if h not in seen]
    rng, rows = random.Random(0), []
    for hand in rng.sample(hands, len(hands)):
        results = (random_game(hand, LARGEST, rng)[-1][-1] for _ in range(20))
        if target := next((result for result in results if result in TARGETS), None):
            rows.append({"question": f"{spaced(hand)} -> {target}", "answer": str(target)})
    write_jsonl(given.file, rows[:SIZE])


if __name__ == "__main__":
    main()
