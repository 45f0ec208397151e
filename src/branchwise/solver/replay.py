"""Answering a search's requests for samples from those that were stored earlier.

A draw is decided by its key, so a stored draw is the one that the policy would make again. Any
other draw goes on to the engine.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from branchwise.files import Row
from branchwise.search import keys
from branchwise.search.node import Step
from branchwise.search.requests import Draw, Request, Sample, Sampling, Search, T, relayed
from branchwise.search.tree import Tree
from branchwise.tasks.format import Codec, Ending


def replayed(
    search: Search[T],
    tree: Tree,
    find: Callable[[Draw, str], list[Step]],
    keep: Callable[[list[Draw], str, list[list[Step]]], None] | None = None,
) -> Search[T]:
    """`find` gives a draw's steps, or none. `keep` is handed the draws that had to be made."""

    def from_store(request: Request) -> Search[Any]:
        if not isinstance(request, Sample):
            return (yield request)
        stored = [find(draw, request.until) for draw in request.draws]
        tree.replayed += sum(len(step.tokens) for steps in stored for step in steps)
        missing = [draw for draw, steps in zip(request.draws, stored, strict=True) if not steps]
        sampled = (yield Sample(missing, request.until)) if missing else []
        if keep and missing:
            keep(missing, request.until, sampled)
        new = iter(sampled)
        return [steps or next(new) for steps in stored]

    return relayed(search, from_store)


class Pool:
    """Whole solutions, sampled once for all the searches of a split."""

    def __init__(
        self,
        rollouts: Iterable[Row],
        seed: int,
        sampling: Sampling,
        states: Path | None = None,
        seconds: float = 0.0,
    ) -> None:
        """`states` has the rollouts' features for probes, and `seconds` is what sampling took."""
        self.sampling, self.states = sampling, states
        self._by_key: dict[str, dict[int, Row]] = defaultdict(dict)
        tokens = 0
        for row in rollouts:
            root = keys.branch(keys.problem_key(seed, row["question"]), 0)
            for number in row.get("draws") or ():  # rollouts of 0.1 do not say
                self._by_key[row["question"]][keys.branch(root, number)] = row
                tokens += len(row["tokens"])
        self.samples = min(map(len, self._by_key.values()), default=0)  # that each problem has
        self.seconds_a_token = seconds / max(tokens, 1)

    def steps(self, codec: Codec, draw: Draw, until: str) -> list[Step]:
        """Empty unless the pool has this very draw."""
        row = self._by_key.get(draw.parent.step.text, {}).get(draw.key)
        is_whole = until == "solution" and not draw.parent.parent
        if row is None or not is_whole or draw.sampling != self.sampling:
            return []
        spans = itertools.pairwise([0, *row["step_ends"]])
        steps = []
        for (start, end), logprob in zip(spans, row["logprobs"], strict=True):
            tokens = tuple(row["tokens"][start:end])
            ending = codec.ending(row["tokens"][:end], start)
            closed, finished = ending is not Ending.OPEN, ending is Ending.SOLUTION
            steps.append(Step(tokens, codec.text(tokens), logprob, closed, finished))
        length = len(row["tokens"])
        same_end = length == draw.max_tokens or (length < draw.max_tokens and steps[-1].finished)
        return steps if same_end else []
