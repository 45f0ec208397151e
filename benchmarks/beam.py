"""Beam search on the engine and on the plain baseline, in turn. Run it in a trained workspace."""

import argparse
import time
from collections import defaultdict
from statistics import median

import torch
from plain import PlainEngine

from branchwise import Problem, Solver, Tree
from branchwise.cli.options import workspace_for
from branchwise.cli.solve import build_solver
from branchwise.pipeline import layout
from branchwise.process import tune_process
from branchwise.reports.results import markdown
from branchwise.search.node import Node
from branchwise.tasks.store import load_problems


def on_engine(solver: Solver, problems: list[Problem]) -> list[tuple[Tree, list[Node]]]:
    for runner in solver.engine.runners:
        runner.clear()  # an earlier repeat must not help
    done = solver.run(problems, lambda _, tree: solver.search(tree))
    return [(one.tree, one.output) for one in sorted(done, key=lambda one: one.index)]


def best_is_right(solver: Solver, problem: Problem, solutions: list[Node]) -> bool:
    best = max(solutions, key=lambda node: node.value, default=None)
    answer = solver.task.grader.extract(solver.text(best)) if best and best.finished else None
    return bool(solver.task.judge(problem, answer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=64, help="validation problems")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    given = parser.parse_args()

    solver = build_solver(workspace_for(None), None, None, None, "beam", 0, given.set)
    problems = load_problems(layout.VALIDATION)[: given.limit]
    engines = {"engine": lambda some: on_engine(solver, some), "plain": PlainEngine(solver).run}
    seconds, sampled, right = defaultdict(list), defaultdict(list), defaultdict(list)
    for solver.seed in range(given.repeats):
        torch.manual_seed(solver.seed)
        for name, run in engines.items():
            start = time.perf_counter()
            found = run(problems)
            seconds[name].append(time.perf_counter() - start)
            sampled[name].append(sum(tree.sampled for tree, _ in found))
            for problem, (_, solutions) in zip(problems, found, strict=True):
                right[name].append(best_is_right(solver, problem, solutions))

    rows, rates = [["", "seconds", "sampled tokens", "tokens a second", "accuracy %"]], {}
    for name, times in seconds.items():
        rates[name] = sum(sampled[name]) / sum(times)
        spread = f"{median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
        accuracy = 100 * sum(right[name]) / len(right[name])
        figures = (f"{n:.0f}" for n in (median(sampled[name]), rates[name], accuracy))
        rows.append([name, spread, *figures])
    print(markdown(rows))
    print(f"The engine is {rates['engine'] / rates['plain']:.1f} times as fast a sampled token.")


if __name__ == "__main__":
    tune_process()
    main()
