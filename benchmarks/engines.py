"""branchwise, OpenVINO GenAI and vLLM in turn on a CPU, all in int8 and on the same prompts.

    python benchmarks/engines.py vote PROBLEMS.jsonl --openvino PYTHON FOLDER [--vllm PYTHON]

Each rival runs in its own environment's Python. FOLDER is the model as `optimum-cli export openvino
--weight-format int8` writes it. All are loaded first, and then take turns on new problems.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from branchwise import Solver
from branchwise.files import Row, write_json
from branchwise.models.loading import Loading, load_model, load_tokenizer
from branchwise.reports.tables import markdown
from branchwise.tasks.cells import Columns
from branchwise.tasks.format import Codec
from branchwise.tasks.reading import read_gradable

SMALL, LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM3-3B"
WORKER = Path(__file__).with_name("engine_worker.py")


class Workload(NamedTuple):
    model: str
    task: Row
    problems: int  # at once
    search: Row
    rounds: int


MAWPS, THINKING = {"name": "mawps"}, {"name": "gsm8k", "thinking": True}
WORKLOADS = {
    "vote": Workload(SMALL, MAWPS, 6, {"n": 16, "temperature": 0.7, "max_tokens": 48}, 3),
    "greedy": Workload(SMALL, MAWPS, 1, {"n": 1, "temperature": 0, "max_tokens": 48}, 9),
    "thinking": Workload(LARGE, THINKING, 16, {"n": 1, "temperature": 0.6, "max_tokens": 700}, 1),
}


def write_for_vllm(name: str, folder: Path) -> None:
    """With 8-bit weights and activations, in the format compressed-tensors."""
    model, stored = load_model(name, Loading("auto")), {}
    for key, weight in model.named_parameters():
        stored[key] = weight.detach()
        if key.endswith("proj.weight"):
            stored[f"{key}_scale"] = scale = stored[key].float().abs().amax(1, keepdim=True) / 127
            stored[key] = (stored[key] / scale).round().to(torch.int8)
    save_file(stored, folder / "model.safetensors")
    eight = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": eight | {"strategy": "channel", "dynamic": False}}
    group["input_activations"] = eight | {"strategy": "token", "dynamic": True}
    how: Row = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
    }
    how["config_groups"] = {"all": group}
    write_json(folder / "config.json", model.config.to_dict() | {"quantization_config": how})


def ask(worker: "subprocess.Popen[str]", request: Row) -> Row:
    assert worker.stdin and worker.stdout
    print(json.dumps(request), file=worker.stdin, flush=True)
    return json.loads(next(line for line in worker.stdout if line.startswith('{"seconds"')))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, help="on the same model")
    parser.add_argument("problems", type=Path)
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"))
    parser.add_argument("--vllm", metavar="PYTHON")
    given = parser.parse_args()
    model, task_settings, *_ = WORKLOADS[given.workloads[0]]
    task = Solver(model, task=task_settings).task
    codec = Codec(task.format, load_tokenizer(model))
    questions = (one.question for _, one in read_gradable(given.problems, task, Columns()))

    def request(count: int, search: Row) -> Row:
        asked = [next(questions) for _ in range(count)]
        prompts = [*map(codec.prompt, asked)]
        return {"questions": asked, "prompts": prompts, "search": search, "end": codec.end}

    with ExitStack() as stack:
        commands = {"branchwise": [sys.executable, model, json.dumps(task_settings)]}
        if given.openvino:
            commands["openvino"] = given.openvino
        if given.vllm:
            write_for_vllm(
                model, folder := Path(stack.enter_context(tempfile.TemporaryDirectory()))
            )
            commands["vllm"] = [given.vllm, str(folder)]
        workers, warming = {}, request(2, {"n": 2, "temperature": 0.7, "max_tokens": 4})
        for name, (python, *rest) in commands.items():
            pipes: Row = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers[name] = stack.enter_context(
                subprocess.Popen([python, WORKER, name, *rest], **pipes)
            )
            ask(workers[name], warming)
        for workload in given.workloads:
            _, _, count, search, rounds = WORKLOADS[workload]
            found = defaultdict(list)
            for asked in (request(count, search) for _ in range(rounds)):
                for name, worker in workers.items():
                    found[name].append(ask(worker, asked))
            print(f"## {workload}\n\n{table(found)}", flush=True)


def table(found: dict[str, list[Row]]) -> str:
    rows = [["medians", "tokens a second", "distinct tokens a second", "peak MB"]]
    for name, runs in found.items():
        rates = (
            median(run[key] / run["seconds"] for run in runs) for key in ("tokens", "computed")
        )
        rows.append([name, *(f"{figure:.0f}" for figure in (*rates, runs[-1]["megabytes"]))])
    return markdown(rows)


if __name__ == "__main__":
    main()
