"""What choosing a search on 40 problems loses, replayed in a finished workspace. Run it there.

python benchmarks/choosing.py

The candidates are greedy decoding, and each rule of voting at each size that the run `weighted`
allows. A choice is made on 40 of its problems, and judged on the others.
"""

import random
from statistics import fmean

from branchwise.reports.metrics import MEASURES, by_question, load_rows
from branchwise.reports.runs import load_solved, load_summary
from branchwise.solver.choosing import Showing, cheapest_first, choose
from branchwise.workspace import layout

PROBLEMS, DRAWS, SIZES = 40, 200, (2, 4, 8, 16)


def candidates() -> dict[str, Showing]:
    greedy, votes = layout.RUNS / "greedy", layout.RUNS / "weighted"
    each = by_question(load_rows(greedy), MEASURES["accuracy"])
    found = {"greedy": Showing.of(each, load_summary(greedy)["tokens"])}
    rows = load_rows(votes)
    most = len(rows[0]["verdicts"])
    for rule in ("weighted", "majority", "best"):
        solved = [*zip(rows, load_solved(votes)[rule], strict=True)]
        for size in (size for size in SIZES if size <= most):
            each = {row["question"]: own[size - 1] for row, own in solved if own}
            found[f"{rule}-{size}"] = Showing.of(each, load_summary(votes)["tokens"] * size / most)
    return cheapest_first(found)


def main() -> None:
    whole, rng = candidates(), random.Random(0)
    questions = sorted(set.intersection(*({*one.each} for one in whole.values())))

    def on(some: list[str]) -> dict[str, Showing]:
        return {
            n: Showing.of({q: one.each[q] for q in some}, one.tokens) for n, one in whole.items()
        }

    losses = []
    for _ in range(DRAWS):
        rng.shuffle(questions)
        judged = on(questions[PROBLEMS:])
        chosen = judged[choose(on(questions[:PROBLEMS]))]
        as_cheap = [one.score for one in judged.values() if one.tokens <= chosen.tokens]
        best = max(one.score for one in judged.values())
        losses.append((max(as_cheap) - chosen.score, best - chosen.score))
    within, overall = (100 * fmean(one) for one in zip(*losses, strict=True))
    print(f"Points lost: {within:.2f} to the best of no greater cost, {overall:.2f} to the best")


if __name__ == "__main__":
    main()
