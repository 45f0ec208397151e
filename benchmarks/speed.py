"""branchwise, plain transformers and the peers in turn, on the same models, problems and trees.

Run it in a workspace of the default recipe, with llama-server on the PATH. Each system runs in a
process of its own. Each peer is installed into a folder of its own, which only that process sees.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median
from typing import Any

from branchwise import Problem, Solver
from branchwise.files import Row
from branchwise.pipeline import layout
from branchwise.process import tune_process
from branchwise.reports.statistics import wilson_interval
from branchwise.reports.tables import markdown
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import TaskSettings, describe, load_task
from branchwise.tasks.store import load_problems

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = layout.PROGRESS / "benchmark"
PEERS = {"its-hub": ["its-hub[lm]==1.2.0"], "llm-reasoners": ["--no-deps", "llm-reasoners==1.0.2"]}
RIVALS = {"beam": ["plain", *PEERS], "mcts": ["llm-reasoners"]}
STEPS = {"width": 4, "depth": 3, "step_tokens": 20, "max_tokens": 60, "temperature": 0.7}
WORKLOADS: dict[str, tuple[int, Row]] = {  # problems a repeat, and the search
    "game24-beam": (100, {"method": "beam", "beam": 8, "width": 8, "temperature": 0.6}),
    "game24-mcts": (100, {"method": "mcts", "rounds": 6, "width": 8, "temperature": 0.6}),
    "gsm8k-beam": (4, {"method": "beam", "beam": 2} | STEPS),
    "gsm8k-mcts": (4, {"method": "mcts", "rounds": 2} | STEPS),
    "gsm8k-token-mcts": (2, {"method": "mcts", "rounds": 2, "node": "token", "max_tokens": 6}),
    "gsm8k-beam-full": (32, {"method": "beam", "beam": 2} | STEPS),
    "gsm8k-mcts-full": (32, {"method": "mcts", "rounds": 2} | STEPS),
}

Run = Callable[[Sequence[Problem]], tuple[list[str], int, int]]  # solutions, sampled, forwarded


def on_engine(solver: Solver) -> Run:
    def run(problems: Sequence[Problem]) -> tuple[list[str], int, int]:
        for runner in solver.engine.runners:
            runner.clear()  # an earlier repeat must not help
        results = solver.solve_many(problems)
        counts = [result.tokens for result in results]
        forwarded = sum(count.policy_forward + count.verifier_forward for count in counts)
        return [r.solution or "" for r in results], sum(c.sampled for c in counts), forwarded

    return run


def elsewhere(system: str, solver: Solver, url: str | None) -> Run:
    import peers
    from plain import PlainEngine

    plain = PlainEngine(solver)
    if url:
        plain.policy.to("meta")  # the server has it
    models, codec = peers.Models(plain, url), plain.codec

    def run(problems: Sequence[Problem]) -> tuple[list[str], int, int]:
        plain.forwarded = models.sampled = models.forwarded = 0
        if system == "plain":
            found = plain.run(problems)
            best = (max(own, key=lambda n: n.value, default=tree.root) for tree, own in found)
            return [*map(solver.text, best)], sum(t.sampled for t, _ in found), plain.forwarded
        search, texts = getattr(peers, system.replace("-", "_")), []
        for prompt in ((*codec.prompt(problem.question),) for problem in problems):
            texts.append(codec.text(search(models, peers.Path(prompt)).tokens[len(prompt) :]))
        return texts, models.sampled, plain.forwarded + models.forwarded

    return run


def measure(workload: str, system: str, repeats: int, gsm8k: Path) -> Row:
    count, search = WORKLOADS[workload]
    ours = system == "branchwise"
    # As in the peers, equal steps stay apart, and the best-scored path is the answer.
    search = search | {"merge": "none", "aggregate": "best", "cache": ours}
    search |= {"n": search.get("rounds")}
    small = workload.startswith("game24")
    if small:
        solver = Solver(layout.POLICY, layout.VERIFIERS / "value", **search)
        problems = load_problems(layout.PROBLEMS / "test.jsonl")
    else:
        solver = Solver(SMOLLM, HOME / "verifier", task="gsm8k", **search)
        problems = [problem for _, problem in read_problems(gsm8k, solver.task)]
    solver.load()
    with ExitStack() as stack:
        url, processes = None, [os.getpid()]
        if system in PEERS and not small:
            from llamacpp import free_port, llama_server

            slots = solver.settings.width * (solver.settings.beam if system == "its-hub" else 1)
            server = llama_server(HOME / "policy.gguf", port := free_port(), slots)
            url, processes = (
                f"http://127.0.0.1:{port}",
                [*processes, stack.enter_context(server).pid],
            )
        run = on_engine(solver) if ours else elsewhere(system, solver, url)
        attended = count_attended(solver) if ours else []
        Path("/proc/self/clear_refs").write_text("5")  # the peak so far was that of loading
        rows, limits = [], [matmul_rate()] if ours else []
        for solver.seed, first in enumerate(range(0, len(problems), count)[:repeats]):
            some, start = problems[first : first + count], time.perf_counter()
            texts, sampled, forwarded = run(some)
            rows.append({"seconds": time.perf_counter() - start, "sampled": sampled})
            answers = map(solver.task.grader.extract, texts)
            right = sum(map(bool, map(solver.task.judge, some, answers)))
            rows[-1] |= {"forwarded": forwarded, "right": right, "problems": len(some)}
            if ours:
                limits.append(matmul_rate())  # often, as a low one would flatter us
        found: Row = {"repeats": rows, "megabytes": sum(map(peak_megabytes, processes))}
    if ours:
        found["rates"] = [*useful_rates(solver, rows, sum(attended)), max(limits)]
    return found


def peak_megabytes(process: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def count_attended(solver: Solver) -> list[int]:
    """A list that gains, at each forward pass, how many keys its tokens have to attend to."""
    counts: list[int] = []
    for runner in solver.engine.runners:
        runner.model.base_model.register_forward_pre_hook(
            lambda _, __, given: counts.append(int((given["position_ids"] + 1).sum())),
            with_kwargs=True,
        )
    return counts


def useful_rates(solver: Solver, rows: Sequence[Row], attended: int) -> list[float]:
    """GFLOPS in weight matrices, with one projection a sampled token, and in attention."""
    import torch

    model, settings = solver.engine.runners[0].model, solver.settings
    projection = model.get_output_embeddings().weight.numel()
    stack = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    layers = sum(weight.numel() for weight in stack.parameters() if weight.ndim == 2)
    projection /= settings.width if settings.node == "token" else 1
    weights = sum(2 * (row["forwarded"] * layers + row["sampled"] * projection) for row in rows)
    attention = 4 * attended * model.config.hidden_size * len(stack)
    seconds = sum(row["seconds"] for row in rows)
    return [weights / seconds / 1e9, attention / seconds / 1e9]


def matmul_rate() -> float:
    """The best GFLOPS that MKL or oneDNN reaches on large square matrices."""
    import torch

    square, rates = torch.randn(1024, 1024), []
    onednn = torch.ops.mkldnn._linear_pointwise
    ways: list[Any] = [torch.mm, lambda a, b: onednn(a, b, None, "none", [], "")]
    for multiply in 20 * ways:
        start = time.perf_counter()
        multiply(square, square)
        rates.append(2 * 1024**3 / (time.perf_counter() - start))
    return max(rates) / 1e9


def prepare_smollm() -> None:
    """Its verifier has a random head, which costs what a trained one does."""
    import torch
    from llamacpp import write_gguf

    from branchwise.models.loading import load_tokenizer
    from branchwise.tasks.format import Codec
    from branchwise.training.settings import VerifierSettings
    from branchwise.training.verifier import new_verifier

    write_gguf(SMOLLM, HOME / "policy.gguf")
    codec = Codec(load_task("gsm8k").format, load_tokenizer(SMOLLM))
    name, task = Path(SMOLLM), describe(TaskSettings(name="gsm8k"))
    verifier = new_verifier(name, name, codec, task, VerifierSettings(), 0)
    torch.nn.init.normal_(verifier.head.mean.weight, std=0.003)
    verifier.save(HOME / "verifier")


def in_own_process(workload: str, system: str) -> Any:
    folder = (HOME / system).resolve()
    if system in PEERS and not folder.exists():
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", str(folder)]
        subprocess.run([*install, "--python", sys.executable, *PEERS[system]], check=True)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *sys.argv, "--one", workload, system]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def table(results: dict[str, Row]) -> str:
    rows = [["system", "seconds", "sampled", "forwarded", "peak MB", "accuracy %", "time a token"]]
    rates = {}
    for system, found in results.items():
        each = {key: [row[key] for row in found["repeats"]] for key in found["repeats"][0]}
        times = each["seconds"]
        rates[system] = sum(times) / sum(each["sampled"])
        figures = fmean(each["sampled"]), fmean(each["forwarded"]), found["megabytes"]
        spread = f"{median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
        solved = sum(each["right"]) / (problems := sum(each["problems"]))
        low, high = wilson_interval(solved, problems)
        accuracy = f"{100 * solved:.0f} ({100 * low:.0f} to {100 * high:.0f})"
        slower = f"{rates[system] / rates['branchwise']:.1f}×"
        rows.append([system, spread, *(f"{figure:.0f}" for figure in figures), accuracy, slower])
    weights, attention, best = results["branchwise"]["rates"]
    work = f"{weights:.0f} GFLOPS in weights and {attention:.0f} in attention, of {best:.0f}"
    return f"{markdown(rows)}\nUseful work: {work}: {(weights + attention) / best:.0%}.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a file of GSM8K problems")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--repeats", type=int, default=3, help="each on other problems")
    parser.add_argument("--alone", action="store_true", help="without the rivals")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        print(json.dumps(measure(given.one[0], given.one[1], given.repeats, given.gsm8k)))
        return
    HOME.mkdir(parents=True, exist_ok=True)
    for workload in given.workloads:
        if workload.startswith("gsm8k") and not (HOME / "verifier").exists():
            prepare_smollm()
        rivals = [] if given.alone else RIVALS[WORKLOADS[workload][1]["method"]]
        results = {system: in_own_process(workload, system) for system in ["branchwise", *rivals]}
        print(f"## {workload}\n\n{table(results)}", flush=True)


if __name__ == "__main__":
    tune_process()
    main()
