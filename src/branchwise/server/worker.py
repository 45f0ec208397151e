"""The thread that owns the engine. Requests join and leave its batches as they come and go."""

import logging
import queue
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from branchwise.engine.scheduler import Engine, Job


class Busy(Exception):
    """The queue is full."""


class Worker:
    def __init__(self, engine: Engine, batch: int, most_waiting: int) -> None:
        self.engine, self._batch = engine, batch
        self._room = threading.Semaphore(batch + most_waiting)
        self._futures: dict[Job[Any], Future[Any]] = {}
        self._news: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()  # came, or left
        self.waiting: deque[Job[Any]] = deque()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job[Any]) -> Future[Any]:
        """Cancelling the future drops the job."""
        if not self._room.acquire(blocking=False):
            raise Busy
        future = self._futures[job] = Future()
        self._news.put(job)
        future.add_done_callback(lambda _: self._news.put(job) if future.cancelled() else None)
        return future

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._news.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_news():
            while self.waiting and len(self.engine.active) < self._batch:
                self.engine.admit(self.waiting.popleft())
            running = [*self.engine.active]
            try:
                ended = self.engine.advance()
            except Exception as error:  # it costs one job or this batch, and not the server
                logging.getLogger("branchwise").exception("the engine failed")
                if owner := getattr(error, "owner", None):
                    self.engine.drop(running := [owner])
                else:
                    self.engine.reset()
                ended = [(job, error) for job in running]
            for job, output in ended:
                self._end(job, output)

    def _take_news(self) -> bool:
        """Waits while there is nothing to do. False once the worker is closed."""
        while not self._news.empty() or not (self.engine.active or self.waiting):
            if (job := self._news.get()) is None:
                return False
            if job not in self._futures:
                continue
            if not self._futures[job].cancelled():
                self.waiting.append(job)
                continue
            self.engine.drop([job])
            with suppress(ValueError):
                self.waiting.remove(job)
            self._end(job, None)
        return True

    def _end(self, job: Job[Any], output: Any) -> None:
        future = self._futures.pop(job)
        self._room.release()
        with suppress(InvalidStateError):  # its client has left
            (future.set_exception if isinstance(output, Exception) else future.set_result)(output)
