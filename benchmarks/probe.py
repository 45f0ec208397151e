"""What a probe adds to the time of sampling, and how well it ranks. Run it in a finished workspace.

python /path/to/benchmarks/probe.py [--run best] [--problems 4] [--export FOLDER] [--chart SVG]
"""

import argparse
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from branchwise.engine.cache import CachedRunner
from branchwise.engine.scorers import ProbeScorer
from branchwise.files import read_jsonl
from branchwise.models.cards import VerifierCard
from branchwise.reports.charts import Point
from branchwise.reports.runs import RESULTS
from branchwise.reports.statistics import mean_interval, within_auroc
from branchwise.runtime.process import tune_process
from branchwise.search.settings import SearchSettings
from branchwise.solver.solver import Solver
from branchwise.stages.report.sections import Report
from branchwise.tasks.store import load_problems
from branchwise.verifiers.heads import HEAD
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import decided


def print_ranking(run: str) -> None:
    """Over the distinct solutions of each problem. An unfinished one has the lowest score."""
    rows = read_jsonl(layout.RUNS / run / RESULTS)
    for name, with_unfinished in (("finished solutions", False), ("all samples", True)):
        each = []
        for row in rows:
            distinct = {one["solution"]: one for one in row["candidates"]}.values()
            kept = [one for one in distinct if with_unfinished or one["score"] is not None]
            scores, labels = [c["score"] or 0 for c in kept], [c["correct"] for c in kept]
            each.append(within_auroc(scores, labels, [0] * len(kept)))
        mixed = np.array([one for one in each if one is not None])
        figures = "{:.3f} ({:.3f} to {:.3f})".format(*mean_interval(mixed))
        print(f"{run}: within-problem AUROC of {name}: {figures}, on {len(mixed)} problems")
    scored = [one for row in rows for one in row["candidates"] if one["score"] is not None]
    bins = [[one for one in scored if min(int(10 * one["score"]), 9) == n] for n in range(10)]
    gaps = (abs(sum(one["score"] - one["correct"] for one in own)) for own in bins)
    print(f"{run}: expected calibration error: {sum(gaps) / len(scored):.3f}")


def print_overhead(solver: Solver, count: int) -> None:
    """Times the probe's own work inside one run, which a host of varying speed cannot disturb."""
    spent = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal spent
            start = time.perf_counter()
            result = function(*arguments)
            spent += time.perf_counter() - start
            return result

        return call

    runner, scorer = solver.engine.policy.runners[0], solver.engine.verifier
    assert isinstance(runner, CachedRunner) and isinstance(scorer, ProbeScorer)
    for owner, name in ((scorer, "score"), (runner, "_remember"), (runner, "_keep_states")):
        setattr(owner, name, timed(getattr(owner, name)))
    start = time.perf_counter()
    results = solver.solve_many(load_problems(layout.VALIDATION)[:count])
    total = time.perf_counter() - start
    forwarded = fmean(result.tokens.verifier_forward for result in results)
    print(f"the probe adds {spent / (total - spent):.1%} to {total - spent:.0f} s of sampling")
    print(f"it forwards {forwarded:g} tokens a problem")


def export(solver: Solver, folder: Path) -> None:
    """The probe, with the search that won as the one that it records."""
    (source,) = solver.settings.verifier
    search = solver.settings.model_dump(include={*SearchSettings.model_fields}, exclude_unset=True)
    VerifierCard.load(source).model_copy(update={"search": search}).save(folder)
    shutil.copyfile(Path(source, HEAD), folder / HEAD)


def draw(params: Params, path: Path) -> None:
    """The report's first chart, with only its votes and greedy decoding."""
    chart = Report(params).cost_charts()[0]
    lines = {name: chart.lines[name] for name in ("weighted vote", "majority vote")}
    (greedy,) = (dot for dot in chart.dots if dot.label == "greedy")
    ends = greedy, lines["majority vote"][-1]
    lines["greedy decoding"] = [Point(end.x, greedy.y) for end in ends]
    path.write_text(chart._replace(lines=lines, dots=[], logarithmic=False).svg())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="append", help="whose scores to judge")
    parser.add_argument("--problems", type=int, default=4, help="to time")
    parser.add_argument("--export", type=Path)
    parser.add_argument("--chart", type=Path, help="for the README")
    arguments = parser.parse_args()
    tune_process()
    params = decided(Params.load())
    for run in arguments.run or [params.recommended]:
        print_ranking(run)
    if arguments.chart:
        draw(params, arguments.chart)
    settings = params.solver_arguments(params.search_settings(params.recommended))
    solver = Solver(layout.POLICY, **settings)
    if arguments.export:
        export(solver, arguments.export)
    if arguments.problems:
        print_overhead(solver, arguments.problems)


if __name__ == "__main__":
    main()
