"""The time to score and select a beam's candidates, with UVM's head and with a plain one.

Run it in a trained workspace, and name a verifier that has uncertainty.
"""

import argparse
import time
from collections import defaultdict
from statistics import median, quantiles

import torch

from branchwise import Node, Solver
from branchwise.engine.scorers import TrainedScorer
from branchwise.engine.trie import Meter
from branchwise.runtime.process import tune_process
from branchwise.search.selection import ByValue, GroupThompsonSampling
from branchwise.tasks.store import load_problems
from branchwise.verifiers.heads import ValueHead
from branchwise.workspace import layout


@torch.inference_mode()
def seconds_for(levels: list[list[list[Node]]], scorer: TrainedScorer, select: ByValue) -> float:
    """`levels` holds each problem's candidates, by depth."""
    scorer.runners[0].clear()
    start = time.perf_counter()
    for level in levels:
        wanted = [(node, Meter()) for candidates in level for node in candidates]
        for (node, _), score in zip(wanted, scorer.score(wanted), strict=True):
            node.score = score
        for candidates in level:
            select(candidates, select.settings.beam)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verifier")
    parser.add_argument("--limit", type=int, default=4, help="validation problems")
    parser.add_argument("--repeats", type=int, default=61)
    given = parser.parse_args()

    search = {"select": "thompson", "beam": 16, "width": 8, "root_width": 128, "merge": "none"}
    solver = Solver(layout.POLICY, layout.VERIFIERS / given.verifier, **search)  # type: ignore[arg-type]
    problems = load_problems(layout.VALIDATION)[: given.limit]
    by_depth: dict[int, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for done in solver.run(problems, lambda _, tree: solver.search(tree)):
        for node in done.tree.nodes[1:]:
            by_depth[node.depth][done.index].append(node)
    levels = [list(by_depth[depth].values()) for depth in sorted(by_depth)]

    scorer = solver.engine.verifier
    assert isinstance(scorer, TrainedScorer)
    uncertain, plain = scorer.head, ValueHead(scorer.head.mean.in_features)
    plain.mean = uncertain.mean
    ways = {plain: ByValue, uncertain: GroupThompsonSampling}
    ratios = []
    for repeat in range(given.repeats):
        seconds = {}
        for scorer.head in sorted(ways, key=lambda head: (head is plain) == repeat % 2):
            select = ways[scorer.head](solver.settings, done.tree.rng)
            seconds[scorer.head] = seconds_for(levels, scorer, select)
        ratios.append(seconds[uncertain] / seconds[plain])
    spread = "quartiles {:.3f} and {:.3f}".format(*quantiles(ratios)[::2])
    print(f"UVM takes {median(ratios):.3f} of the plain verifier's time ({spread}).")


if __name__ == "__main__":
    tune_process()
    main()
