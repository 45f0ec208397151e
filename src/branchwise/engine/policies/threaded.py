"""What the back ends share that make each draw in a call of its own."""

import weakref
from abc import abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from multiprocessing.pool import ThreadPool
from typing import Any

from branchwise.engine.model_settings import ModelSettings
from branchwise.engine.policy import Completed, Draft, Order, Policy
from branchwise.engine.trie import Meter
from branchwise.errors import InputError, ServerError
from branchwise.tasks.format import Codec

WAIT_SECONDS = 0.05  # a step's longest, so that the engine can admit and drop problems


class ThreadedPolicy(Policy):
    def __init__(self, codec: Codec, context: int, settings: ModelSettings) -> None:
        super().__init__(codec, context)
        self.backend = settings.backend
        # Unlike an executor's, its threads do not keep the process waiting for a stalled server.
        self._threads = ThreadPool(settings.concurrency)
        weakref.finalize(self, self._threads.terminate)
        self._running: dict[Future[Draft], Order] = {}

    @abstractmethod
    def draw(self, blank: Draft) -> Draft:
        """The finished draft. It runs on a thread of its own."""

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def submit(self, order: Order) -> None:
        for number in range(len(order.request.draws)):
            self._running[future := Future[Draft]()] = order
            self._threads.apply_async(self._fulfil, [future, Draft.of(order, [number])])

    def _fulfil(self, future: Future[Draft], blank: Draft) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self.draw(blank))
            except BaseException as error:
                future.set_exception(error)

    def step(self) -> Completed:
        completed: Completed = []
        for future in wait(self._running, WAIT_SECONDS, FIRST_COMPLETED).done:
            if completed and future.exception():
                continue  # raised at the next step, so that these answers are not lost
            order = self._running.pop(future)
            try:
                draft = future.result()
            except ServerError as error:
                error.owner = order.owner if error.status else None
                raise
            order.meter.tokens += draft.drawn  # how much of the prefix was cached is not known
            completed += draft.deliver()
        return completed

    def cancel(self, owners: Collection[Any]) -> None:
        for future in [f for f, order in self._running.items() if order.owner in owners]:
            future.cancel()
            self._running.pop(future).cancelled = True

    def likelihoods(
        self, wanted: Sequence[tuple[Sequence[int], Sequence[int], Meter]]
    ) -> list[list[float]]:
        raise InputError(f"backend={self.backend} cannot give the likelihood of a given text")
