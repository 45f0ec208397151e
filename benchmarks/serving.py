"""`branchwise serve` under load. Run it in a workspace with the default recipe's models.

python /path/to/benchmarks/serving.py [throughput] [refusals] [neighbours]
"""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

import psutil
from llamacpp import free_port

from branchwise.cli.options import workspace_for
from branchwise.cli.solvers import build_solver
from branchwise.files import Row
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout

CLIENTS, REQUESTS, PARTS = 32, 2000, 5
USUAL = {"method": "beam", "budget": 400}
SMALL: dict[str, Row] = {
    "greedy": {"method": "greedy"},
    "beam": {"method": "beam", "search": {"beam": 2, "width": 4, "root_width": 4}},
}
_WIDE = {"n": 64, "beam": 256, "width": 256, "root_width": 256, "depth": 256, "merge": "none"}
_FINE = _WIDE | {"step_tokens": 1}
_NARROW = {"n": 64, "simulations": 64, "width": 1, "root_width": 1, "depth": 256, "step_tokens": 1}
# Each has the largest budget, and the most searches that a request may have.
GIANTS: dict[str, Row] = {
    "sample": {"method": "sample", "search": {"n": 64}},
    "wide beam": {"method": "beam", "search": _WIDE | {"merge": "edit"}},
    "token beam, Thompson": {"method": "beam", "search": _FINE | {"select": "thompson"}},
    "best-first, top-1": {"method": "best-first", "search": _FINE | {"select": "top1"}},
    "rebase": {"method": "rebase", "search": _WIDE | {"n": None}},
    "wide MCTS": {"method": "mcts-rollout", "search": _FINE},
    "MCTS-α, complete tree": {"method": "mcts-alpha", "search": _NARROW},
}


class Server:
    def __init__(self, port: int, process: subprocess.Popen[bytes]) -> None:
        self.port, self._process = port, psutil.Process(process.pid)
        self.questions = [problem.question for problem in load_problems(layout.TRAIN)]

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port)

    def post(self, route: str, body: Row, connection: Any = None) -> tuple[int, Row]:
        with closing(connection or self.connect()) as open:
            open.request("POST", route, json.dumps(body), {"content-type": "application/json"})
            reply = open.getresponse()
            return reply.status, json.load(reply)

    def ask(self, number: int, search: Row = USUAL, connection: Any = None) -> str:
        seed, index = divmod(number, len(self.questions))
        body = {"model": "branchwise", "prompt": self.questions[index], "seed": seed} | search
        status, reply = self.post("/v1/completions", body, connection)
        assert status == 200, reply
        return str(reply["search"]["answer"])

    def megabytes(self) -> int:
        return int(self._process.memory_info().rss >> 20)


@contextmanager
def started() -> Iterator[Server]:
    command = [sys.executable, "-m", "branchwise", "serve", "--port", str(port := free_port())]
    with subprocess.Popen(command) as process:
        server = Server(port, process)
        while process.poll() is None:
            with suppress(OSError):
                server.ask(3 * REQUESTS)
                break
            time.sleep(0.2)
        try:
            yield server
        finally:
            process.terminate()


def throughput(server: Server) -> None:
    def timed(clients: int, numbers: range) -> tuple[list[str], float]:
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as threads:
            return [*threads.map(server.ask, numbers)], len(numbers) / (time.perf_counter() - start)

    size = REQUESTS // PARTS
    _, alone = timed(1, range(2 * REQUESTS, 2 * REQUESTS + 32))
    timed(CLIENTS, range(REQUESTS, REQUESTS + size))  # until the cache has its size
    answers, rates, memory = [], [], [server.megabytes()]
    for start in range(0, REQUESTS, size):
        part, rate = timed(CLIENTS, range(start, start + size))
        answers += part
        rates.append(rate)
        memory.append(server.megabytes())

    solver = build_solver(workspace_for(None), None, None, None, "beam", 0, ["budget=400"])
    expected = [str(result.answer) for result in solver.solve_many(server.questions[:size])]
    together = len(rates) / sum(1 / rate for rate in rates)
    print(f"Requests a second: {alone:.1f} for one client, and {together:.1f} for {CLIENTS}.")
    print(f"{len(answers)} answered. Megabytes at first, and after each {size}: {memory}.")
    print(f"{sum(map(str.__eq__, answers, expected))} of {size} answers equal those of solve.")


def refusals(server: Server, characters: int = 25_000) -> None:
    memory = [server.megabytes()]
    for number in range(1, REQUESTS + 1):
        step = f"{number % 50} + {number // 50} " + "1 " * (characters // 2)
        status, _ = server.post("/v1/score", {"question": server.questions[0], "steps": [step]})
        assert status == 400
        if not number % (REQUESTS // PARTS):
            memory.append(server.megabytes())
    print(f"{REQUESTS} steps of {characters} characters refused. Megabytes: {memory}.")


@contextmanager
def giant_running(server: Server, search: Row) -> Iterator[None]:
    connection = server.connect()

    def ask() -> None:
        with suppress(OSError):
            server.ask(0, search | {"n": 128, "budget": 20_000}, connection)

    (thread := threading.Thread(target=ask)).start()
    time.sleep(1)
    yield
    assert thread.is_alive(), "the giant ended too soon"
    connection.sock.shutdown(socket.SHUT_RDWR)
    thread.join()
    time.sleep(0.5)


def neighbours(server: Server, repeats: int = 16) -> None:
    numbers = iter(range(4 * REQUESTS, 10**9))  # new questions, so that nothing is cached

    def seconds(search: Row) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            server.ask(next(numbers), search)
        return (time.perf_counter() - start) / repeats

    for name, giant in GIANTS.items():
        alone = {small: seconds(search) for small, search in SMALL.items()}
        with giant_running(server, giant):
            beside = {small: seconds(search) for small, search in SMALL.items()}
        found = (f"{s} {alone[s] * 1000:.0f} ms, × {beside[s] / alone[s]:.1f}" for s in SMALL)
        print(f"Beside {name}: {'; '.join(found)}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (throughput, refusals, neighbours)}
    with started() as server:
        for name in sys.argv[1:] or parts:
            parts[name](server)


if __name__ == "__main__":
    main()
