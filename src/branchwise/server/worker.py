"""The thread that owns the engine. Requests join and leave its batches as they come and go."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress

from branchwise.engine.scheduler import Engine
from branchwise.server.limits import Limits
from branchwise.server.sharing import Client, fair_rows, resting, settle_debts

ROWS_A_JOB = 16  # as a rule; it says how many of one request's searches run at once
SECONDS_TO_CLOSE = 2.0


class Busy(Exception):
    """The queue is full."""


class Workers:
    """One for each engine. The tiers of an escalation may have several."""

    def __init__(self, batches: Mapping[Engine, int], limits: Limits) -> None:
        self.of = {engine: Worker(engine, batch, limits) for engine, batch in batches.items()}

    @property
    def running(self) -> int:
        return sum(len(engine.active) for engine in self.of)

    @property
    def waiting(self) -> int:
        return sum(worker.waiting for worker in self.of.values())

    def fault(self) -> str | None:
        return next(filter(None, (worker.fault() for worker in self.of.values())), None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        with ExitStack() as stack:
            for worker in self.of.values():
                stack.enter_context(worker.paused())
            yield

    def close(self) -> None:
        for worker in self.of.values():
            worker.close()


class Worker:
    def __init__(self, engine: Engine, batch: int, limits: Limits) -> None:
        self.engine, self._batch, self._limits = engine, batch, limits
        self._room = threading.Semaphore(batch + limits.queue)
        self._clients: dict[Client, Future[None]] = {}  # oldest first
        # Clients that came or left.
        self._news: queue.SimpleQueue[tuple[Client, Future[None]] | None] = queue.SimpleQueue()
        self._turn_began: float | None = None
        self._turning, self._unpaused = threading.Lock(), threading.Event()
        self._unpaused.set()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, client: Client) -> Future[None]:
        """It is done when all the client's jobs are, or its time is up. Cancelling drops them."""
        if not self._room.acquire(blocking=False):
            raise Busy
        future: Future[None] = Future()
        self._news.put((client, future))

        def tell_if_left(_: Future[None]) -> None:
            if future.cancelled():
                self._news.put((client, future))

        future.add_done_callback(tell_if_left)
        return future

    @property
    def waiting(self) -> int:
        return sum(not client.running for client in [*self._clients])

    def fault(self) -> str | None:
        if not self._thread.is_alive():
            return "the engine has stopped"
        began = self._turn_began
        if began and (seconds := time.monotonic() - began) > self._limits.stall:
            return f"the engine has been stuck for {seconds:.0f} seconds"
        return None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Between two turns. Requests are taken meanwhile, and wait."""
        self._unpaused.clear()
        try:
            with self._turning:
                yield
        finally:
            self._unpaused.set()

    def close(self) -> None:
        self._news.put(None)
        self._thread.join(SECONDS_TO_CLOSE)

    def _run(self) -> None:
        while self._take_news():
            self._unpaused.wait()
            self._turn_began = time.monotonic()
            running = self._admit()
            try:
                with self._turning:
                    self._turn(running)
            except Exception as error:  # it costs one request or this batch, and not the server
                logging.getLogger("branchwise").exception("the engine failed")
                if owner := getattr(error, "owner", None):
                    running = [owner.client]
                else:
                    self.engine.reset()
                for client in running:
                    self._end(client, error)
            now, self._turn_began = time.monotonic(), None
            for client in [*self._clients]:
                if now > client.deadline or not (client.waiting or client.running):
                    self._end(client)

    def _admit(self) -> list[Client]:
        """Returns the clients that have a job on the engine."""
        places = self._batch // max(len(self._clients), 2)
        most = max(1, min(places, self._limits.rows // ROWS_A_JOB))
        # A client's first job has a place, even if the others' further jobs fill the batch.
        for client in itertools.islice(self._clients, self._batch):
            while client.waiting and len(client.running) < most:
                if client.running and len(self.engine.active) >= self._batch:
                    break
                client.running.append(client.waiting.popleft())
                self.engine.admit(client.running[-1])
        return [client for client in self._clients if client.running]

    def _turn(self, clients: list[Client]) -> None:
        rows = self.engine.policy.most_rows = fair_rows(clients, self._limits.rows)
        for client in clients:
            client.rows = rows
        start = time.perf_counter()
        ended = dict(self.engine.advance(resting(clients)))
        for client in clients:
            if client.watch:
                client.watch()
        settle_debts(clients, time.perf_counter() - start)
        for client in clients if ended else ():
            client.outputs |= {job: ended[job] for job in client.running if job in ended}
            client.running = [job for job in client.running if job not in ended]

    def _take_news(self) -> bool:
        """Waits while there is nothing to do. False once the worker is closed."""
        while not self._news.empty() or not self._clients:
            if (news := self._news.get()) is None:
                return False
            client, future = news
            if client.waiting or client.running:  # or else it has ended already
                self._clients[client] = future
                if future.cancelled():
                    self._end(client)
        return True

    def _end(self, client: Client, error: Exception | None = None) -> None:
        if client.running:
            self.engine.drop(client.running)
        client.running = []
        client.waiting.clear()
        future = self._clients.pop(client)
        self._room.release()
        with suppress(InvalidStateError):  # it has left
            future.set_exception(error) if error else future.set_result(None)
