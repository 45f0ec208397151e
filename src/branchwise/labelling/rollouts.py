"""Sampling solutions from several checkpoints, without duplicates (TS-LLM, appendix D.2)."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.labelling.journalling import journalled
from branchwise.labelling.settings import RolloutSettings
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem


def sample_rollouts(
    policies: Sequence[Path],
    problems: Sequence[Problem],
    split: str,
    settings: RolloutSettings,
    seed: int,
    scratch: Path,
) -> Iterator[Row]:
    """Rows by problem, then by checkpoint. The last policy is the final one."""
    samples = settings.samples if split == "train" else settings.validation_samples
    journals = []
    for number, policy in enumerate(policies):
        # Each checkpoint gets its own noise; with the same, they would draw much the same paths.
        own_seed = seed * len(policies) + number
        solver = Solver(policy, method="sample", n=samples, seed=own_seed, **settings.sampling)
        label = f"{split} rollouts {number + 1} of {len(policies)}"
        journals.append(journalled(solver, problems, partial(_sample, solver), scratch, label))
    return _distinct(problems, journals, split, settings.keep, seed)


def _distinct(
    problems: Sequence[Problem],
    journals: Sequence[Journal],
    split: str,
    keep: int | None,
    seed: int,
) -> Iterator[Row]:
    rng = random.Random(seed)
    for problem, *by_checkpoint in zip(problems, *journals, strict=True):
        seen: set[tuple[int, ...]] = set()
        for number, entry in enumerate(by_checkpoint, 1):
            new = [rollout for rollout in entry["rollouts"] if (*rollout["tokens"],) not in seen]
            for rollout in rng.sample(new, min(keep or len(new), len(new))):
                seen.add((*rollout["tokens"],))
                about = {"id": problem.id, "question": problem.question, "split": split}
                yield about | {"checkpoint": number} | rollout


def _sample(solver: Solver, problem: Problem, tree: Tree) -> Search[Row]:
    distinct = {leaf.state: leaf for leaf in (yield from solver.search(tree))}
    return {"rollouts": [rollout_row(solver, leaf) for leaf in distinct.values()]}


def rollout_row(solver: Solver, leaf: Node) -> Row:
    path = leaf.path()[1:]
    return {
        "solution": solver.text(leaf),
        "finished": leaf.finished,
        "tokens": [token for node in path for token in node.step.tokens],
        "step_ends": [node.length for node in path if node.step.closed or node is leaf],
    }
