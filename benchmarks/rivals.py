"""Another inference engine as the policy of a search. It is given all waiting draws at once."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from branchwise import Solver
from branchwise.engine.policy import Completed, Draft, Order, Policy
from branchwise.engine.scheduler import Engine
from branchwise.engine.scorers import Scorer
from branchwise.tasks.format import Codec


class Ask(NamedTuple):
    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float
    one_step: bool
    draws: int = 1


Complete = Callable[[Sequence[Ask]], list[list[int]]]  # `draws` continuations for each, in order


class Rival(Policy):
    def __init__(self, codec: Codec, complete: Complete) -> None:
        super().__init__(codec, 8192)
        self._complete = complete
        self._waiting: dict[Ask, list[Draft]] = defaultdict(list)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, order: Order) -> None:
        for number in range(len(order.request.draws)):
            draft, one_step = Draft.of(order, [number]), order.request.until == "step"
            ask = Ask(
                (*draft.cursor.tokens,), draft.max_tokens, draft.sampling.temperature, one_step
            )
            self._waiting[ask].append(draft)

    def step(self) -> Completed:
        waiting, self._waiting, completed = self._waiting, defaultdict(list), []
        replies = self._complete([ask._replace(draws=len(own)) for ask, own in waiting.items()])
        for draft, tokens in zip(itertools.chain(*waiting.values()), replies, strict=True):
            if not any(draft.append(self.codec, token, 0.0) for token in tokens):
                draft.cut(self.codec)
            completed += draft.deliver()
        return completed

    def cancel(self, *_: Any) -> Any:
        self._waiting.clear()

    def likeliest(self, *_: Any) -> Any:
        raise NotImplementedError

    def likelihoods(self, *_: Any) -> Any:
        raise NotImplementedError


def on_rival(solver: Solver, complete: Complete, verifier: Scorer | None) -> Solver:
    models = copy.copy(solver.models)
    models.engine = Engine(Rival(solver.engine.policy.codec, complete), verifier)
    return solver._with(models=models)
