"""`branchwise serve` under one client and under many. Run it in a trained workspace."""

import json
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
from llamacpp import free_port

from branchwise.cli.options import workspace_for
from branchwise.cli.solve import build_solver
from branchwise.pipeline import layout
from branchwise.tasks.store import load_problems

CLIENTS, REQUESTS, PARTS = 32, 2000, 5
METHOD, BUDGET = "beam", 400


def main() -> None:
    questions = [problem.question for problem in load_problems(layout.TRAIN)]
    url = f"http://127.0.0.1:{(port := free_port())}"

    def ask(number: int) -> str:
        body = {"model": "branchwise", "method": METHOD, "budget": BUDGET}
        body |= {"prompt": questions[number % len(questions)], "seed": number // len(questions)}
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(
            f"{url}/v1/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request) as reply:
            return str(json.load(reply)["search"]["answer"])

    def timed(clients: int, numbers: range) -> tuple[list[str], float]:
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as threads:
            return [*threads.map(ask, numbers)], len(numbers) / (time.perf_counter() - start)

    command = [sys.executable, "-m", "branchwise", "serve", "--port", str(port)]
    with subprocess.Popen(command) as server:
        while server.poll() is None:
            with suppress(OSError):
                ask(REQUESTS + 100)
                break
            time.sleep(0.2)
        _, alone = timed(1, range(REQUESTS, REQUESTS + 64))
        answers, rates, memory, size = [], [], [], REQUESTS // PARTS
        for start in range(0, REQUESTS, size):
            part, rate = timed(CLIENTS, range(start, start + size))
            answers += part
            rates.append(rate)
            memory.append(psutil.Process(server.pid).memory_info().rss >> 20)
        server.terminate()

    solver = build_solver(workspace_for(None), None, None, None, METHOD, 0, [f"budget={BUDGET}"])
    expected = [str(result.answer) for result in solver.solve_many(questions[:size])]
    together = len(rates) / sum(1 / rate for rate in rates)
    print(f"Requests a second: {alone:.1f} for one client, and {together:.1f} for {CLIENTS}.")
    print(f"{len(answers)} answered. Megabytes after each {size}: {memory}.")
    print(f"{sum(map(str.__eq__, answers, expected))} of {size} answers equal those of solve.")


if __name__ == "__main__":
    main()
