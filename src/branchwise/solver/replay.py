"""Answering a search's requests for whole solutions from samples that were stored earlier.

A draw is decided by its key, so a stored draw is the one that the policy would make again. Any
draw that the pool lacks goes on to the engine.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from branchwise.files import Row
from branchwise.search import keys
from branchwise.search.node import Step
from branchwise.search.requests import Draw, Request, Sample, Sampling, Search, T, relayed
from branchwise.search.tree import Tree
from branchwise.tasks.format import Codec, Ending


class Pool:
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

    def replay(self, search: Search[T], tree: Tree, codec: Codec) -> Search[T]:
        def from_pool(request: Request) -> Search[Any]:
            if not (isinstance(request, Sample) and request.until == "solution"):
                return (yield request)
            stored = [self._steps(draw, codec) for draw in request.draws]
            tree.replayed += sum(len(step.tokens) for steps in stored for step in steps)
            missing = [draw for draw, steps in zip(request.draws, stored, strict=True) if not steps]
            sampled = iter((yield Sample(missing, "solution")) if missing else [])
            return [steps or next(sampled) for steps in stored]

        return relayed(search, from_pool)

    def _steps(self, draw: Draw, codec: Codec) -> list[Step]:
        """Empty unless the pool has this very draw."""
        row = self._by_key.get(draw.parent.step.text, {}).get(draw.key)
        if row is None or draw.parent.parent or draw.sampling != self.sampling:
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
