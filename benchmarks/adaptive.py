"""Rules that spend tokens only where they matter, replayed on 32 samples of each word problem.

    python benchmarks/adaptive.py PROBE

Run it in a workspace of the recipe `mawps`, after `dvc repro sft`. It samples in int8, once, into
`adaptive/`. For each limit on tokens, each kind of rule is chosen on validation.
"""

import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from branchwise import Problem, Solver
from branchwise.data import pools
from branchwise.data.rollouts import draw_rollouts
from branchwise.data.settings import RolloutSettings
from branchwise.files import Row
from branchwise.reports.abstaining import abstaining
from branchwise.reports.statistics import paired_interval
from branchwise.rows import SolveRow
from branchwise.search.confidence import confidence, fit_calibration
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout

SAMPLES, SHARES, LIVE_PROBLEMS, FOLDER = 32, (0.2, 0.4), 60, Path("adaptive")
SAMPLING: Row = {"temperature": 0.7, "max_tokens": 128, "dtype": "int8", "batch": 60}
MAJORITY: Row = {"aggregate": "majority"}


def rules(tokens: float) -> dict[str, list[Row]]:
    """By kind. `tokens` is the limit for each problem."""
    sizes = [{"n": n} for n in (4, 5, 6, 8, 10, 12)]
    beta = [
        {"early_stop": "beta", "wave": 1, "stop_confidence": p, "n": n}
        for p in (0.7, 0.8, 0.9, 0.95)
        for n in (8, 16, SAMPLES)
    ]
    window = [{"early_stop": "window", "window": w, "n": n} for w in (2, 3) for n in (6, 12, 24)]
    return {
        "majority": [MAJORITY | one for one in sizes],
        "majority, `window`": [MAJORITY | one for one in window],
        "majority, `beta`": [MAJORITY | one for one in beta],
        "majority, `file_budget`": [MAJORITY | {"file_budget": tokens}],
        "weighted": [*sizes],
        "weighted, `beta`": [*beta],
        "weighted, `file_budget`": [{"file_budget": tokens}],
    }


def solved(solver: Solver, problems: list[Problem], rule: Row) -> list[SolveRow]:
    if "file_budget" in rule:
        rule = rule | {"file_budget": int(rule["file_budget"] * len(problems))}
    return [result.row() for result in solver.variant(**rule).solve_many(problems)]


def right(rows: list[SolveRow]) -> list[float]:
    return [float(bool(row["correct"])) for row in rows]


def cost(rows: list[SolveRow]) -> float:
    return fmean(row["tokens"]["sampled"] for row in rows)


def remember_scores(scorer: Any) -> None:
    known: dict[tuple[int, ...], Any] = {}
    score = scorer.score

    def remembering(wanted: list[Any]) -> list[Any]:
        paths = [(*node.tokens(),) for node, _ in wanted]
        if new := {path: one for path, one in zip(paths, wanted, strict=True) if path not in known}:
            known.update(zip(new, score([*new.values()]), strict=True))
        return [known[path] for path in paths]

    scorer.score = remembering


def main(probe: str) -> None:
    validation, test = (
        load_problems(layout.PROBLEMS / f"{s}.jsonl") for s in ("validation", "test")
    )
    if not (FOLDER / pools.ABOUT).exists():
        settings = RolloutSettings(validation_samples=SAMPLES, layers="auto", sampling=SAMPLING)
        drawn = draw_rollouts([layout.POLICY], validation + test, "test", settings, 0, FOLDER)
        pools.write_pool(drawn, FOLDER)
    solver = Solver(layout.POLICY, probe, method="sample", n=SAMPLES, keep_draws=FOLDER, **SAMPLING)
    pools.fill_from_pool(solver, FOLDER, "test")
    remember_scores(solver.engine.verifier)

    whole = {"majority": solved(solver, test, MAJORITY), "weighted": solved(solver, test, {})}

    def show(name: str, rows: list[SolveRow]) -> None:
        gains = (paired_interval(right(rows), right(other)) for other in whole.values())
        cells = ["{:+.1%} ({:+.1%} to {:+.1%})".format(*gain) for gain in gains]
        print(name, f"{fmean(right(rows)):.1%}", *cells, f"{cost(rows):.0f}", sep=" | ", flush=True)

    for name, rows in whole.items():
        show(f"{name} of {SAMPLES}", rows)
    for name, rule in (("majority", MAJORITY), ("weighted", {})):
        show(f"{name} of 8", solved(solver, test, rule | {"n": 8}))
    equivalent, most, winners = (
        solver.task.grader.equivalent,
        cost(solved(solver, validation, {})),
        [],
    )
    for share in SHARES:
        chosen = []
        for kind, own in rules(share * most).items():
            tried = [(rule, solved(solver, validation, rule)) for rule in own]
            within = [(rule, rows) for rule, rows in tried if cost(rows) <= share * most]
            chosen.append(best := max(within, key=lambda one: (sum(right(one[1])), -cost(one[1]))))
            show(
                f"{share:.0%}, {kind}, {best[0]}, {fmean(right(best[1])):.1%}",
                solved(solver, test, best[0]),
            )
        rule, graded = max(chosen, key=lambda one: (sum(right(one[1])), -cost(one[1])))
        weights, rows = fit_calibration(graded, equivalent), solved(solver, test, rule)
        sure = [row | {"confidence": confidence(row, weights, equivalent)} for row in rows]
        print("Best on validation:", rule, abstaining(sure), flush=True)
        winners.append(rule)

    for rule in (winners[0], {}):
        live = Solver(layout.POLICY, probe, method="sample", n=SAMPLES, **SAMPLING)
        live.load()
        replayed, start = solved(solver, test[:LIVE_PROBLEMS], rule), time.perf_counter()
        rows = solved(live, test[:LIVE_PROBLEMS], rule)
        pairs = [*zip(rows, replayed, strict=True)]
        answers = sum(a["answer"] == b["answer"] for a, b in pairs)
        counts = sum(a["tokens"]["sampled"] == b["tokens"]["sampled"] for a, b in pairs)
        seconds = time.perf_counter() - start
        print(f"Live, {rule}: {cost(rows):.0f} tokens, {seconds:.0f} s;", end=" ")
        print(f"{answers} answers and {counts} token counts are the replay's", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
