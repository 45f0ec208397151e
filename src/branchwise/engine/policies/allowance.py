"""A cap on the tokens that are paid for, which no number of threads can pass."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from branchwise.errors import ServerError


@dataclass
class Bill:
    tokens: int = 0


class Allowance:
    def __init__(self, cap: int | None) -> None:
        self._cap, self._spent, self._reserved = cap, 0, 0
        self._settled = threading.Condition()

    @contextmanager
    def spending(self, most: int) -> Iterator[Bill]:
        """Around a request of at most so many tokens, which writes what it uses on the bill."""
        with self._settled:
            while self._cap and self._spent + self._reserved + most > self._cap:
                if not self._reserved:
                    raise ServerError(
                        f"{self._spent:,} tokens are spent, and the next request could pass "
                        f"token_cap={self._cap}; run again to resume with as many more"
                    )
                self._settled.wait()
            self._reserved += most
        bill = Bill()
        try:
            yield bill
        finally:
            with self._settled:
                self._reserved, self._spent = self._reserved - most, self._spent + bill.tokens
                self._settled.notify_all()


@functools.cache
def allowance_for(urls: tuple[str, ...], cap: int | None) -> Allowance:
    """All of a process's solvers on these servers share it."""
    return Allowance(cap)
