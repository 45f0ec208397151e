"""Letting the engine go on while its results are graded."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")
SECONDS_BETWEEN_LOOKS = 0.05


@contextmanager
def in_background(
    produce: Callable[[Callable[[], bool]], Iterator[T]], ahead: int
) -> Iterator[Iterator[list[T]]]:
    """Batches of what a thread has produced since the last batch, up to `ahead` items.

    `produce` is given a function that says when to stop. Its errors are raised to the caller.
    """
    made: queue.Queue[T] = queue.Queue(ahead)
    stop, errors = threading.Event(), []

    def work() -> None:
        try:
            for item in produce(stop.is_set):
                while not stop.is_set():
                    with suppress(queue.Full):
                        made.put(item, timeout=SECONDS_BETWEEN_LOOKS)
                        break
        except BaseException as error:
            errors.append(error)

    def batches() -> Iterator[list[T]]:
        while thread.is_alive() or not made.empty():
            try:
                first = made.get(timeout=SECONDS_BETWEEN_LOOKS)
            except queue.Empty:
                continue
            yield [first, *(made.get() for _ in range(min(made.qsize(), ahead - 1)))]
        if errors:
            raise errors[0]

    (thread := threading.Thread(target=work, name="engine", daemon=True)).start()
    try:
        yield batches()
    finally:
        stop.set()
        thread.join()
