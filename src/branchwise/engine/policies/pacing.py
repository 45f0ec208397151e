"""The pace of requests to a server that limits their rate. All threads share it.

When refusals come thick, the threads pause together, and then go on at the rate that the server had
just accepted. That rate grows slowly at first and then fast, as in TCP's CUBIC. A lone refusal
delays only its own request, as a busy host refuses some at any rate.
"""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

FIRST_PAUSE, LONGEST_OWN_PAUSE, LONGEST_ASKED_PAUSE = 0.5, 8.0, 120.0  # seconds
PATIENCE = 600.0  # seconds of refusals, with nothing accepted between them
MARGIN = 1.1  # by which the pace falls below the one that was refused
DOUBLING_SECONDS = 30.0
THICK, AMONG = 5, 10  # so many refusals among so many requests in a row
LONGEST_LONE_PAUSE = 2.0  # a server that asks for more means all its requests
UNCOUNTED = 3  # requests that a count may miss, as too slow a pace costs more than too fast a one


class Pacer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._starts: deque[float] = deque()  # of the recent requests that were not refused
        self._latest = deque([-math.inf], AMONG)  # the starts of all the last ones
        self._refusals: deque[float] = deque(maxlen=THICK)  # and of the last that were refused
        self._resumed = -math.inf
        self._gap = self._least_gap = 0.0
        self._refused_at, self._window = 0.0, 1.0
        self._refused_since, self._pauses = 0.0, 0  # with nothing accepted between them

    def wait(self, cancelled: Callable[[], bool]) -> float | None:
        """Returns the time at which a request may start, unless it is cancelled before that."""
        while True:
            with self._lock:
                now = time.monotonic()
                due = max(self._resumed, self._latest[-1] + self._gap_at(now))
                if now >= due:
                    self._starts.append(now)
                    while self._starts[0] < now - LONGEST_ASKED_PAUSE:
                        self._starts.popleft()
                    self._latest.append(now)
                    return now
            if cancelled():
                return None
            time.sleep(min(due - now, FIRST_PAUSE))

    def accepted(self) -> None:
        self._pauses = 0

    def refused(self, start: float, asked: float | None) -> bool:
        """Of the request of that time, with any pause that was asked for. Whether to try again."""
        with self._lock:
            now = time.monotonic()
            with suppress(ValueError):
                self._starts.remove(start)
            self._refusals.append(start)
            is_thick = len(self._refusals) == THICK and min(self._refusals) >= self._latest[0]
            is_new = start >= self._resumed  # and not one that was on its way at the last pause
            is_lone = is_new and not (is_thick or self._pauses or (asked or 0) > LONGEST_LONE_PAUSE)
            if not is_lone:
                if is_new:
                    self._pause(now, asked and min(asked, LONGEST_ASKED_PAUSE))
                self._gap = max(self._least_gap, self._accepted_gap())
                return now - self._refused_since < PATIENCE
        time.sleep(asked or FIRST_PAUSE)
        return True

    def _pause(self, now: float, asked: float | None) -> None:
        if not self._pauses:
            self._refused_since, self._least_gap = now, MARGIN * self._gap_at(now)
        pause = asked or min(FIRST_PAUSE * 2**self._pauses, LONGEST_OWN_PAUSE)
        self._refused_at, self._window = now, max(asked or 0, 1.0)
        self._resumed = now + pause * random.uniform(1, MARGIN)  # apart from other processes
        self._pauses += 1

    def _accepted_gap(self) -> float:
        """Over the span that shows the highest rate, as the threads may have slept in another."""
        spans = [self._window * length for length in (1, 2, 4)]
        counts = [sum(one > self._refused_at - span for one in self._starts) for span in spans]
        gaps = (span / (count + UNCOUNTED) for span, count in zip(spans, counts, strict=True))
        return min(gaps) if counts[0] else 0.0

    def _gap_at(self, now: float) -> float:
        calm = max(now - self._resumed, 0) / DOUBLING_SECONDS
        return self._gap / (1 + calm**3)
