"""How near a vote comes to the least possible time on a server that limits the rate of requests.

python benchmarks/rate_limit.py
"""

import argparse
import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from branchwise import Solver
from branchwise.reports.tables import markdown

RATE, DRAWS = 8, 240
REPLY = {"choices": [{"delta": {"content": "The answer is 19."}, "finish_reason": "stop"}]}
Limit = Callable[[float], bool]  # whether a request at that time is accepted


def bucket() -> Limit:
    level, filled = float(RATE), -math.inf

    def accepts(now: float) -> bool:
        nonlocal level, filled
        level, filled = min(RATE, level + (now - filled) * RATE), now
        level -= (has_room := level >= 1)
        return has_room

    return accepts


def window(slides: bool) -> Limit:
    recent: deque[float] = deque([-1.0] * RATE, RATE)

    def accepts(now: float) -> bool:
        if has_room := now - recent[0] >= 1 if slides else int(now) != int(recent[0]):
            recent.append(now)
        return has_room

    return accepts


LIMITS: dict[str, Callable[[], Limit]] = {
    "token bucket": bucket,
    "fixed window": lambda: window(slides=False),
    "sliding window": lambda: window(slides=True),
}


def vote(kind: str, retry_after: bool) -> list[str]:
    accepts, lock, refusals = LIMITS[kind](), threading.Lock(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            with lock:
                is_accepted = accepts(time.monotonic())
            refusals.append(not is_accepted)
            self.send_response(200 if is_accepted else 429)
            if retry_after and not is_accepted:
                self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(f"data: {json.dumps(REPLY)}\n\n".encode() * is_accepted)

        def do_GET(self) -> None:
            self.send_error(404)

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        (solver := Solver("any", method="sample", n=DRAWS, backend="chat", urls=url)).load()
        start = time.monotonic()
        assert len(solver.solve("What is 12 plus 7?").candidates) == DRAWS
        ratio = (time.monotonic() - start) / (DRAWS / RATE - 1)
        server.shutdown()
    return [kind, "yes" if retry_after else "no", f"{ratio:.2f}", str(sum(refusals))]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    import branchwise.engine.build  # noqa: F401  (before the threads, which would import it at once)

    cases = [(kind, header) for kind in LIMITS for header in (True, False)]
    with ThreadPoolExecutor(len(cases)) as threads:
        rows = [*threads.map(lambda case: vote(*case), cases)]
    print(markdown([["limit", "Retry-After", "time over the least", "refusals"], *rows]))
