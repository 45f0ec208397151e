"""Whether searches save as much time as tokens when nothing is replayed, and answer as stored.

    python benchmarks/live.py BASELINE SEARCH ...

Run it in a finished workspace, on a quiet machine. The names are entries of `searches`.
"""

import argparse
import time

from branchwise.reports.metrics import load_rows
from branchwise.runtime.process import tune_process
from branchwise.stages.evaluation import solver_of
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import decided, evaluations


def run_live(params: Params, name: str, count: int) -> tuple[int, float]:
    """Its tokens and seconds, on the first test problems."""
    problems = load_problems(layout.PROBLEMS / "test.jsonl")[:count]
    solver = solver_of(params, evaluations(params)[name])
    solver.load()
    start = time.perf_counter()
    results = solver.solve_many(problems)
    seconds, tokens = time.perf_counter() - start, sum(one.tokens.sampled for one in results)
    solver.close()
    stored = {row["question"]: row for row in load_rows(layout.RUNS / name)}
    answers = sum(one.answer == stored[one.question]["answer"] for one in results)
    counts = sum(one.tokens.sampled == stored[one.question]["tokens"]["sampled"] for one in results)
    replayed = sum(one.replayed for one in results)
    print(f"{name}: {tokens:,} tokens, {replayed} of them replayed, in {seconds:.0f} s")
    print(f"  of {len(results)}, {answers} answers and {counts} token counts are the stored ones")
    return tokens, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline")
    parser.add_argument("searches", nargs="+")
    parser.add_argument("--problems", type=int, default=40)
    given = parser.parse_args()
    tune_process()
    params = decided(Params.load())
    params = params.model_copy(update={"search": params.search | {"keep_draws": ""}})
    most_tokens, most_seconds = run_live(params, given.baseline, given.problems)
    for name in given.searches:
        tokens, seconds = run_live(params, name, given.problems)
        saved = 1 - tokens / most_tokens, 1 - seconds / most_seconds
        print("  it saves {:.0%} of the tokens and {:.0%} of the time".format(*saved), flush=True)


if __name__ == "__main__":
    main()
