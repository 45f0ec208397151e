"""The memory that a model's weights take, known before any of them is loaded."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from branchwise.errors import InputError
from branchwise.models.loading import load_config, model_class, trusted

BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "auto": 2, "int8": 1}


def billions_of_weights(config: Any, trust_remote_code: bool, with_lm_head: bool = True) -> float:
    with torch.device("meta"):
        kind = model_class(config, with_lm_head)
        model = kind.from_config(config, trust_remote_code=trust_remote_code)
    model.tie_weights()
    return float(sum(weight.numel() for weight in model.parameters()) / 1e9)


def check_fit_on_cpu(models: Iterable[tuple[str | Path, str]], trust_remote_code: bool) -> None:
    """Refuse whole models, each with the precision that it is held in, that cannot fit together."""
    need = 0.0
    for name, dtype in models:
        if not getattr(config := load_config(name, trust_remote_code), "quantization_config", None):
            has_head = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
            billions = billions_of_weights(config, trusted(name, trust_remote_code), has_head)
            need += billions * BYTES[dtype]
    if need > (have := psutil.virtual_memory().total / 1e9):
        raise InputError(
            f"the models' weights need at least {need:.1f} GB, and this machine has {have:.1f} GB; "
            "use a smaller model or dtype, or a server"
        )
