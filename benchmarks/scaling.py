"""How time and memory grow with the problems, and with one tree. Run it in a trained workspace."""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from branchwise import Tree
from branchwise.files import write_jsonl
from branchwise.reports.tables import markdown
from branchwise.runtime.process import tune_process
from branchwise.search.node import Step, Value
from branchwise.search.registry import load_method, search
from branchwise.search.requests import Sample
from branchwise.search.settings import SearchSettings
from branchwise.tasks.game24 import Game24

PROBLEMS, NODES = 200, 10_000  # and ten times as many
DEPTH = 10
EXPLORING = {
    "c_init": 30,
    "c_uct": 30,
}  # or MCTS revisits one path, and the tree stays small
METHODS = ("beam", "best-first", "dfs", "mcts", "mcts-rollout", "mcts-simulate")


def command(*arguments: str) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen(
        [sys.executable, "-m", "branchwise", *arguments], stdout=quiet, stderr=quiet
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"branchwise {' '.join(arguments)} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def own_seconds(method: str, nodes: int) -> float:
    """A search of that many nodes, whose requests are answered at random and off the clock."""
    many = 10**9
    settings = SearchSettings(
        method=method, budget=nodes, n=many, rounds=many, beam=nodes // 20, step_tokens=1
    ).model_copy(update={"prune_ratio": 0, "max_tokens": DEPTH} | EXPLORING)
    tree = Tree(Step((0,), ""), 0, settings, (0, 1))
    running, rng, seconds = search(tree, load_method(settings, True)), random.Random(0), 0.0
    tokens = itertools.count()
    reply: Any = None
    while True:
        start = time.perf_counter()
        try:
            request: Any = running.send(reply)
        except StopIteration:
            return (seconds + time.perf_counter() - start) * nodes / len(tree.nodes)
        seconds += time.perf_counter() - start
        if isinstance(request, Sample):
            ends = (draw.parent.depth == DEPTH - 1 for draw in request.draws)
            reply = [[Step((next(tokens),), "", finished=end)] for end in ends]
        else:
            reply = [Value(rng.random()) for _ in request.nodes]


def main() -> None:
    rows = [["", "1×", "10×", "ratio"]]

    def add(name: str, one: float, ten: float) -> None:
        rows.append([name, f"{one:.2f}", f"{ten:.2f}", f"{ten / one:.2f}"])

    hands = random.Random(0).sample(Game24(cards=16).hands, 10 * PROBLEMS)
    questions = [{"question": " ".join(map(str, hand))} for hand in hands]
    with tempfile.TemporaryDirectory() as folder:
        write_jsonl(file := Path(folder, "problems.jsonl"), questions)
        solve = ["solve", "--input", str(file), "--method", "beam", "--limit"]
        (loading, _), (few, small), (many, large) = (
            min(command(*solve, str(count)) for _ in range(2))
            for count in (1, PROBLEMS, 10 * PROBLEMS)
        )
    add(f"{PROBLEMS} problems, seconds", few, many)
    add("the same, without loading", few - loading, many - loading)
    add("peak MB", small, large)
    for method in METHODS:
        # Ten small trees and one large in turn, so that a slow spell of the machine hits both.
        pairs = [
            (fmean(own_seconds(method, NODES) for _ in range(10)), own_seconds(method, 10 * NODES))
            for _ in range(3)
        ]
        add(f"{method}, {NODES} nodes, seconds", *map(min, zip(*pairs, strict=True)))
    print(markdown(rows))
    print(f"branchwise --help: {min(command('--help')[0] for _ in range(3)):.2f} seconds")


if __name__ == "__main__":
    tune_process()
    main()
