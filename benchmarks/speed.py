"""branchwise and batched inference engines in turn, on the same model, problems and searches.

    python benchmarks/speed.py PROBE

Run it in a workspace of the recipe `mawps`, after `dvc repro sft`, with llama.cpp and Ollama on the
PATH. Each rival's set-up is chosen by a short trial on validation problems. Each measurement has a
process of its own, and is kept in `.progress/benchmark`, so that a second run goes on from there.
"""

import argparse
import json
import re
import subprocess
import sys
import time
import timeit
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from branchwise import Problem, Solver
from branchwise.files import Row, fingerprint, write_json
from branchwise.reports.tables import markdown
from branchwise.runtime.process import tune_process
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout

HOME = layout.PROGRESS / "benchmark"
SAMPLING: Row = {"temperature": 0.7, "max_tokens": 128}
PREFIX_TOKENS, TRIAL_TOKENS, TRIAL_PROBLEMS = 4000, 20, 4


class Workload(NamedTuple):
    problems: int
    search: Row
    tried_on: str  # the workload whose trial chooses the rivals' set-ups
    scored: bool = False


ALONE: Row = {"method": "sample", "n": 8, "batch": 1}
EARLY: Row = {"early_stop": "beta", "stop_confidence": 0.7, "wave": 1}
WORKLOADS = {
    "vote": Workload(12, {"method": "sample", "n": 16}, "vote"),
    "early": Workload(12, {"method": "sample", "n": 8} | EARLY, "", scored=True),
    "beam": Workload(12, {"method": "beam", "beam": 2, "width": 4}, "vote", scored=True),
    "question": Workload(2, ALONE, "question"),
    "greedy": Workload(5, {"method": "greedy", "batch": 1}, "greedy"),
    "prefix": Workload(1, ALONE | {"max_tokens": 32}, "question"),
}


def setups(workload: str) -> dict[str, list[list[Any]]]:
    """By rival: a function of rivals.py, the weights' type, the slots, and further flags."""
    slots = {"vote": [16, 64], "question": [8], "greedy": [1]}[workload]
    server = ["", "--spec-type ngram-simple"] if workload == "greedy" else ["-fa off", "-kvu"]
    # Only Ollama's newer engine copies a prefix from one slot to another.
    engines = ["NEW_ENGINE MULTIUSER_CACHE", "NEW_ENGINE MULTIUSER_CACHE FLASH_ATTENTION"]
    engines += [""] * (workload == "greedy")
    return {
        "llama.cpp, Q8_0": [["llama_cpp", "Q8_0", slots[-1], flags] for flags in server],
        "llama.cpp, F32": [["llama_cpp", "F32", slots[-1], flags] for flags in server],
        "Ollama, Q8_0": [["ollama", "Q8_0", count, flags] for count in slots for flags in engines],
        "`generate_batch`": [["generate_batch", "float32", 256, "32"]],
    }


def posed(workload: str, solver: Solver, split: str, count: int) -> list[Problem]:
    """The first is for warming up, which leaves the prefix that all share in the cache."""
    problems = load_problems(layout.PROBLEMS / f"{split}.jsonl")
    chosen = [problems[-1], *problems[:count]]
    if workload != "prefix":
        return chosen
    words = solver.engine.policy.codec.tokenizer
    others = "\n".join(problem.question for problem in load_problems(layout.TRAIN)[:150])
    prefix = words.decode(words.encode(others)[: PREFIX_TOKENS - len(solver.pose("?").tokens)])
    return [replace(one, question=f"{prefix}\n\nSolve only this: {one.question}") for one in chosen]


def measure(probe: str, name: str, setup: Sequence[Any], is_trial: bool) -> Row:
    import rivals
    from safetensors.torch import load_file

    from branchwise.models.loading import load_tokenizer
    from branchwise.tasks.format import Codec

    workload, ours = WORKLOADS[name], setup[0] == "branchwise"
    search: Row = SAMPLING | workload.search | ({"max_tokens": TRIAL_TOKENS} if is_trial else {})
    # A rival gives no hidden states, so its probe reads them from our engine, at its fastest.
    dtype = setup[1] if ours else "int8"
    solver = Solver(layout.POLICY, probe if workload.scored else None, dtype=dtype, **search)
    with ExitStack() as stack:
        if not ours:
            codec = Codec(solver.task.format, load_tokenizer(layout.POLICY))
            context = rivals.PROMPT_ROOM + PREFIX_TOKENS * (name == "prefix")
            complete = stack.enter_context(getattr(rivals, setup[0])(codec, context, *setup[1:]))
            verifier = solver.engine.verifier if workload.scored else None
            solver = rivals.on_rival(solver, complete, verifier)
        count = min(2 * workload.problems // 3, TRIAL_PROBLEMS) if is_trial else workload.problems
        first, *problems = posed(name, solver, "validation" if is_trial else "test", count)
        solver.variant(method="greedy", max_tokens=2).solve(first)
        measured = psutil.Process().children(recursive=True)
        measured += [psutil.Process()] if workload.scored or not measured else []
        for process in measured:  # the peak so far was that of loading
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        live = watch_live_tokens(solver) if ours else []
        start = time.perf_counter()
        results = solver.solve_many(problems)
        found: Row = {"seconds": time.perf_counter() - start}
        found["megabytes"] = sum(peak_megabytes(process.pid) for process in measured)
    found["sampled"] = sum(result.tokens.sampled for result in results)
    found["right"] = sum(bool(result.correct) for result in results)
    if ours and name != "prefix":  # whose work is mostly attention
        found["useful"] = operations(solver, results) / found["seconds"] / matmul_rate(dtype)
    if ours and not workload.scored:  # a probe keeps finished paths too
        runner: Any = solver.engine.runners[0]
        stored = load_file(layout.POLICY / "model.safetensors")
        weights = sum(one.numel() for one in stored.values())
        needed = weights * {"int8": 1, "float32": 4}[dtype] + max(live) * runner.slot_bytes
        found["needed"] = needed / 2**20
    return found


def watch_live_tokens(solver: Solver) -> list[int]:
    """A list that gets, at each decoding step, the number of cached tokens that its rows read."""
    policy: Any = solver.engine.policy
    counts, step = [], policy.step

    def counting() -> Any:
        counts.append(len(set().union(*(row.cursor.slots for row in policy._rows))))
        return step()

    policy.step = counting
    return counts


def peak_megabytes(process: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def operations(solver: Solver, results: Sequence[Any]) -> float:
    """In the weight matrices, for each distinct token. Attention and wrong guesses do not count."""
    weights = solver.engine.runners[0].model.state_dict()
    layers = sum(one.numel() for name, one in weights.items() if name.endswith("proj.weight"))
    asked = sum(len(solver.pose(r.question).tokens) - len(solver.pose("?").tokens) for r in results)
    unique = sum(result.tokens.unique for result in results)
    return float(2 * ((unique + asked) * layers + unique * weights["lm_head.weight"].numel()))


def matmul_rate(dtype: str) -> float:
    """The most operations a second that a large product reaches."""
    import torch

    from branchwise.engine.cpu.int8 import Int8Matrix
    from branchwise.engine.cpu.linear import PackedMatrix

    square = torch.randn(2048, 2048)
    multiply = (Int8Matrix if dtype == "int8" else PackedMatrix)(square, None)
    times = timeit.repeat(lambda: multiply(square), number=1, repeat=20)
    return 2 * 2048**3 / min(times)


def in_own_process(*job: Any) -> Any:
    if not (kept := HOME / f"{fingerprint(job)}.json").exists():
        output = subprocess.check_output([sys.executable, __file__, "", "--one", json.dumps(job)])
        write_json(kept, found := json.loads(output))
        print(*job[1:], f"{found['sampled'] / found['seconds']:.0f} a second", file=sys.stderr)
    return json.loads(kept.read_bytes())


def best_of(probe: str, workload: str, tried: list[list[Any]]) -> list[Any]:
    def rate(setup: list[Any]) -> float:
        found = in_own_process(probe, workload, setup, True)
        return float(found["sampled"] / found["seconds"])

    return max(tried, key=rate) if tried[1:] else tried[0]


def table(probe: str, name: str, without: Sequence[str]) -> str:
    systems = {f"branchwise, {dtype}": ["branchwise", dtype] for dtype in ("int8", "float32")}
    if tried_on := WORKLOADS[name].tried_on:
        rivals = {r: own for r, own in setups(tried_on).items() if not any(w in r for w in without)}
        systems |= {rival: best_of(probe, tried_on, own) for rival, own in rivals.items()}
    rows = [["system", "set-up", "seconds", "tokens a second", "peak MB", "right", "a minute"]]
    rows[0] += ["use", "MB of weights and live cache"]
    for system, setup in systems.items():
        found = in_own_process(probe, name, setup, False)
        seconds, right = found["seconds"], found["right"]
        figures = seconds, found["sampled"] / seconds, found["megabytes"], right
        row = [system, " ".join(map(str, setup[2:])), *(f"{figure:.0f}" for figure in figures)]
        useful = f"{found['useful']:.0%}" if "useful" in found else ""
        needed = f"{found['needed']:.0f}" if "needed" in found else ""
        rows.append([*row, f"{60 * right / seconds:.1f}", useful, needed])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--without", nargs="+", default=[], help="parts of rivals' names")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    given = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)
    if given.one:
        print(json.dumps(measure(*json.loads(given.one))))
        return
    for name in given.workloads:
        print(f"## {name}\n\n{table(given.probe, name, given.without)}", flush=True)


if __name__ == "__main__":
    tune_process()
    main()
