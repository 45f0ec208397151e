"""Sampling solutions from several checkpoints, without duplicates (TS-LLM, appendix D.2)."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from branchwise.data.settings import RolloutSettings
from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.search.node import Node
from branchwise.search.requests import Sampling, Search
from branchwise.search.tree import Tree
from branchwise.solver.resuming import journalled
from branchwise.solver.solver import Solver
from branchwise.solver.supply import Supply
from branchwise.tasks.problem import Problem


class Rollouts(NamedTuple):
    """What was sampled for one split. It stays on disk until it is read."""

    problems: Sequence[Problem]
    split: str
    journals: Sequence[Journal]  # one a checkpoint
    keep: int | None
    seed: int
    drawn: Row | None = None  # how, if one policy drew them all, so that searches can replay them

    def rows(self) -> Iterator[Row]:
        """By problem, then by checkpoint."""
        rng = random.Random(self.seed)
        for problem, *by_checkpoint in zip(self.problems, *self.journals, strict=True):
            seen: set[tuple[int, ...]] = set()
            for number, entry in enumerate(by_checkpoint, 1):
                new = [one for one in entry["rollouts"] if (*one["tokens"],) not in seen]
                for rollout in rng.sample(new, min(self.keep or len(new), len(new))):
                    seen.add((*rollout["tokens"],))
                    about = {"id": problem.id, "question": problem.question, "split": self.split}
                    yield about | {"checkpoint": number} | rollout

    def states(self) -> Iterator[Row]:
        """The final policy's features after each step, if `layers` asked for them."""
        return (row for entry in self.journals[-1] for row in entry.get("states", ()))

    def seconds(self) -> float:
        return float(sum(entry.get("seconds", 0) for journal in self.journals for entry in journal))


def draw_rollouts(
    policies: Sequence[Path],
    problems: Sequence[Problem],
    split: str,
    settings: RolloutSettings,
    seed: int,
    scratch: Path,
) -> Rollouts:
    """The last policy is the final one."""
    samples = settings.samples if split == "train" else settings.validation_samples
    journals = []
    for number, policy in enumerate(policies, 1):
        # Each checkpoint gets its own noise; with the same, they would draw much the same paths.
        own_seed = seed * len(policies) + number - 1
        solver = Solver(policy, method="sample", n=samples, seed=own_seed, **settings.sampling)
        layers = settings.layers if number == len(policies) else None
        sampler = _Sampler(solver, layers, settings.branches)
        label = f"{split} rollouts {number} of {len(policies)}"
        journals.append(journalled(solver, problems, sampler.sample, scratch, label))
        drawn = how_drawn(solver) if len(policies) == 1 else None
        solver.close()
    return Rollouts(problems, split, journals, settings.keep, seed, drawn)


def how_drawn(solver: Solver) -> Row | None:
    """What a search needs to replay its samples. Under a limit on thinking, none is one draw."""
    if solver.settings.limits_thinking:
        return None
    sampling = solver.settings.model_dump(include={*Sampling._fields})
    return sampling | {"seed": solver.seed, "sampler": solver.models.identity}


class _Sampler:
    def __init__(self, solver: Solver, layers: Sequence[int] | str | None, branches: int) -> None:
        self.solver, self.branches = solver, branches
        # Another back end keeps its states to itself.
        self.layers = layers if solver.settings.host.has_states else None

    def sample(self, problem: Problem, tree: Tree) -> Search[Row]:
        from branchwise.engine.states import StateReader, TokenPath, probed_layers
        from branchwise.engine.trie import Meter
        from branchwise.models.loading import text_config
        from branchwise.verifiers.store import state_rows

        reader = None
        if self.layers is not None:
            (runner,) = self.solver.engine.policy.runners
            depth = text_config(runner.model).num_hidden_layers
            reader = StateReader(runner, probed_layers(self.layers, depth))
            if self.solver.store:
                reader.keep_in(self.solver.store)

        leaves = yield from self.solver.search(tree)
        draws = defaultdict(list)
        for number, leaf in enumerate(leaves):
            draws[leaf.state].append(number)
        rollouts = [
            rollout_row(self.solver, leaf)
            | {"draws": draws[state], "logprobs": [n.step.logprob for n in leaf.path()[1:]]}
            for state, leaf in {
                n.state: n for n in [*leaves, *(yield from self._branched(tree))]
            }.items()
        ]
        states = []
        if reader and leaves:
            nodes = {node.state: node for node in tree.nodes}.values()
            paths = [TokenPath.of(node, Meter()) for node in nodes]
            states = state_rows([path.tokens for path in paths], reader.layers, reader.read(paths))
        return {"rollouts": rollouts, "states": states}

    def _branched(self, tree: Tree) -> Search[list[Node]]:
        """From steps with at least two more after them, so that the new siblings are unfinished."""
        if not self.branches or tree.tokens_left <= 0:
            return []
        inner = (node.parent for node in tree.nodes if node.expandable and node.depth > 1)
        starts = [*{node.state: node for node in inner if node}.values()]
        if not starts:
            return []
        picks = random.Random(tree.root.key).choices(starts, k=math.ceil(self.branches / 2))
        supply = Supply(tree, self.solver.engine, self.solver.store, looks_ahead=False)
        return (yield from supply.to(tree.roll_out((picks * 2)[: self.branches])))


def rollout_row(solver: Solver, leaf: Node) -> Row:
    path = leaf.path()[1:]
    return {
        "solution": solver.judge.text(leaf),
        "finished": leaf.finished,
        "tokens": [token for node in path for token in node.step.tokens],
        "step_ends": [node.length for node in path if node.step.closed or node is leaf],
    }
