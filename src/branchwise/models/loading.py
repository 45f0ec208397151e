"""Hugging Face and PEFT models, from a folder or the Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, logging

from branchwise.errors import InputError

Dtype = Literal["float32", "bfloat16", "float16"]

logging.disable_progress_bar()


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device '{name}' is not available: {error}".splitlines()[0]) from None
    return device


@contextmanager
def explained(name: str | Path) -> Iterator[None]:
    # Anything but "name" or "owner/name" is meant as a folder, so the Hub is not asked about it.
    path = Path(name)
    if not path.exists() and (len(path.parts) > 2 or (path.parent.name and path.parent.is_dir())):
        raise InputError(f"{name}: no such model folder")
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the model {name}: {error}".splitlines()[0]) from error


def load_tokenizer(name: str | Path) -> Any:
    with explained(name):
        return AutoTokenizer.from_pretrained(name)


def load_model(name: str | Path, dtype: str = "float32", with_lm_head: bool = True) -> Any:
    """A model in evaluation mode. An adapter comes merged into its base."""
    with explained(name):
        if adapter := _adapter_config(name):
            from peft import PeftModel

            # A policy's adapter names its modules from the whole model, head included.
            whole = with_lm_head or adapter.get("task_type") == "CAUSAL_LM"
            model = load_model(_adapter_base(name, adapter), dtype, whole)
            merged = PeftModel.from_pretrained(model, str(name)).merge_and_unload()
            return (merged if with_lm_head else merged.base_model).requires_grad_().eval()
        if with_lm_head:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        else:
            with without_load_report():  # which would list the unused vocabulary projection
                model = AutoModel.from_pretrained(name, dtype=dtype)
    # We never pad where it would matter, and GPT-2 takes an end token for padding and warns.
    model.config.pad_token_id = None
    return model.eval()


@contextmanager
def without_load_report() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _adapter_config(name: str | Path) -> dict[str, Any] | None:
    config = cached_file(name, "adapter_config.json", _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(config).read_bytes()) if config else None


def _adapter_base(name: str | Path, adapter: dict[str, Any]) -> str | Path:
    base: str = adapter["base_model_name_or_path"]
    # A workspace's adapters name their base from its root, so that the workspace can move.
    nearby = (folder / base for folder in Path(name).resolve().parents if Path(name).is_dir())
    return next((path for path in nearby if path.is_dir()), base)


def context_length(model: Any) -> int:
    return int(getattr(model.config, "max_position_embeddings", None) or 1 << 20)


def stop_tokens(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])
