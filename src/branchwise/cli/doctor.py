"""`branchwise doctor`."""

import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import torch

from branchwise.engine.cpu.simd import HAS_AVX2
from branchwise.execution.doctor import examine
from branchwise.models.loading import pick_device, pick_dtype


def run_doctor() -> bool:
    device = pick_device("auto")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    auto = pick_dtype("auto", device)
    if device.type == "cpu" and HAS_AVX2:
        auto = f"int8 for Llama, Mistral and Qwen, and else {auto}"
    print(f"torch {torch.__version__} on {name}, where dtype=auto is {auto}.")
    all_agree = True
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):  # trainers' progress
        for path, agrees, detail, advice in examine(Path(folder)):
            verdict = (
                f"ok      {path}: {detail}" if agrees else f"FAILED  {path}: {detail}; {advice}"
            )
            print(verdict, flush=True)
            all_agree &= agrees
    return all_agree
