"""Each embedder's correlation, before and after training, with labels that no route gave.

Run it in a workspace of the gsm8k-pairs recipe. The pairs are steps of GSM8K's test solutions and
of the policy's samples on those problems. Two steps count as the same if each states one
calculation, and the calculations have the same numbers and operators.
"""

import argparse
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from sentence_transformers import SentenceTransformer

from branchwise import Solver
from branchwise.files import Row
from branchwise.reports.tables import markdown
from branchwise.tasks.store import load_problems
from branchwise.training.embedder import correlation
from branchwise.workspace import layout
from branchwise.workspace.params import Params

CALCULATION = re.compile(r"(?:[\d.]+ ?[-+*/] ?)+[\d.]+ ?= ?\d+(?:\.\d+)?")


def calculation_in(step: str) -> list[str] | None:
    """Its numbers and operators, in any order."""
    found = CALCULATION.findall(re.sub(r"[$,]", "", re.sub(r" [x×] ", " * ", step)))
    return sorted(re.findall(r"[\d.]+|[-+*/]", found[0])) if len(found) == 1 else None


def pairs_among(steps: Iterable[str]) -> Iterator[Row]:
    calculations = {step: found for step in sorted({*steps}) if (found := calculation_in(step))}
    for a, b in itertools.combinations(calculations, 2):
        yield {"a": a, "b": b, "label": float(calculations[a] == calculations[b])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8, help="first steps a problem")
    given = parser.parse_args()

    params = Params.load()
    solver = Solver(
        layout.POLICY,
        method="sample",
        n=given.samples,
        temperature=0.7,
        max_tokens=32,
    )
    problems = load_problems(layout.PROBLEMS / "test.jsonl")
    pairs: list[Row] = []
    for problem, result in zip(problems, solver.solve_many(problems), strict=True):
        reference = re.sub(r"<<.*?>>", "", problem.solutions[0]).splitlines()
        pairs += pairs_among(reference + [c.solution.partition("\n")[0] for c in result.candidates])

    @functools.cache
    def measured(folder: str) -> str:
        return f"{correlation(SentenceTransformer(folder), pairs):.3f}"

    rows = [["embedder", "correlation before", "after"]]
    for name, settings in params.embedders.items():
        folders = settings.model or layout.BASE, layout.EMBEDDERS / name
        rows.append([name, *(measured(str(folder)) for folder in folders)])
    print(markdown(rows))
    print(f"{len(pairs)} pairs, {sum(pair['label'] for pair in pairs):.0f} of them the same.")


if __name__ == "__main__":
    main()
