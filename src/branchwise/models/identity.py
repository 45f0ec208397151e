"""Telling whether two names stand for the same weights, wherever the files are kept."""

from pathlib import Path

from safetensors import safe_open
from transformers.utils import cached_file

from branchwise.files import fingerprint
from branchwise.models.loading import adapter_chain

SAMPLED = 64  # numbers from each matrix; any training changes some of them


def weights_signature(name: str | Path) -> str | None:
    """Of a model that has been loaded once, and so is on this machine. None without safetensors.

    It reads a few kilobytes. Names, order, tied copies and precision are left out, as saving a
    model again changes those.
    """
    samples = set()
    for number, part in enumerate(adapter_chain(name)):
        config = cached_file(part, "adapter_config.json" if number else "config.json")
        if not (files := [*Path(config).parent.glob("*.safetensors")]):
            return None
        for file in files:
            with safe_open(file, "pt") as tensors:
                slices = (tensors.get_slice(key) for key in tensors.keys())  # noqa: SIM118
                rows = (one[0:1][0, :SAMPLED] for one in slices if len(one.get_shape()) == 2)
                samples |= {fingerprint(row.bfloat16().tolist()) for row in rows}
    return fingerprint(sorted(samples))
