"""Sampling under `file_budget`, in rounds. The store of draws lets a later attempt repeat them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from branchwise.progress import progress
from branchwise.search.allocation import rounds
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.settings import SolverSettings
from branchwise.solver.supply import Supply

if TYPE_CHECKING:
    from branchwise.engine.draw_store import DrawStore
    from branchwise.engine.scheduler import Engine


def share_budget(
    trees: Sequence[Tree], engine: "Engine", store: "DrawStore | None", settings: SolverSettings
) -> dict[Tree, tuple[list[Node], tuple[int, int]]]:
    """Each tree's solutions, and the tokens that the policy and the verifiers forwarded for it."""
    from branchwise.engine.scheduler import Job

    found: dict[Tree, tuple[list[Node], tuple[int, int]]] = {tree: ([], (0, 0)) for tree in trees}

    def visit(tree: Tree, count: int) -> Search[tuple[Tree, list[Node]]]:
        before, supply = tree.sampled, Supply(tree, engine, store, looks_ahead=False)
        leaves = yield from supply.to(tree.roll_out([tree.root] * count))
        advance(tree.sampled - before)
        return tree, leaves

    with progress("tokens of the budget", budget := settings.file_budget or 0) as advance:
        for counts in rounds(trees, budget):
            jobs = (
                Job(visit(trees[at], count), trees[at].live_paths) for at, count in counts.items()
            )
            for job, (tree, leaves) in engine.run(jobs, settings.batch):
                earlier, (policy, verifier) = found[tree]
                forwarded = policy + job.policy_meter.tokens, verifier + job.verifier_meter.tokens
                found[tree] = earlier + leaves, forwarded
            if store:
                store.flush()
    return found
