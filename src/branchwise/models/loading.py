"""Hugging Face and PEFT models, from a folder or the Hub."""

import copy
import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, logging

from branchwise.errors import InputError

logging.disable_progress_bar()


class Loading(NamedTuple):
    """Arguments of `from_pretrained`."""

    dtype: str = "float32"
    device_map: str | torch.device | None = None
    trust_remote_code: bool = False  # never None, at which transformers would ask


PLAINLY = Loading()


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


def load_tokenizer(name: str | Path, trust_remote_code: bool = False) -> Any:
    with explained(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)


def load_model(name: str | Path, loading: Loading = PLAINLY, with_lm_head: bool = True) -> Any:
    """A model in evaluation mode. An adapter comes merged into its base."""
    with explained(name):
        if adapter := adapter_config(name):
            from peft import PeftModel

            # A policy's adapter names its modules from the whole model, head included.
            whole = with_lm_head or adapter.get("task_type") == "CAUSAL_LM"
            model = load_model(_adapter_base(name, adapter), loading, whole)
            merged = PeftModel.from_pretrained(model, str(name)).merge_and_unload()
            return (merged if with_lm_head else merged.base_model).requires_grad_().eval()
    model = load_whole(AutoModelForCausalLM if with_lm_head else AutoModel, name, loading)
    # We never pad where it would matter, and GPT-2 takes an end token for padding and warns.
    model.config.pad_token_id = None
    return model


def load_whole(kind: Any, name: str | Path, loading: Loading) -> Any:
    """The checkpoint may hold more than `kind` uses, but a layer left random is an error."""
    with explained(name), without_load_report():
        model, report = kind.from_pretrained(name, **loading._asdict(), output_loading_info=True)
    if missing := report["missing_keys"]:
        raise InputError(f"{name} is not that kind of model: it has no weights for {min(missing)}")
    return model.eval()


def with_adapters(base: Any, adapters: Sequence[str | Path], with_lm_head: bool) -> Any:
    """A model that adds the adapters to `base` as it runs, and so needs no weights of its own."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    model = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})
    names = [f"adapter{number}" for number in range(len(adapters))]
    for name, adapter in zip(names, adapters, strict=True):
        whole = (adapter_config(adapter) or {}).get("task_type") == "CAUSAL_LM"
        with explained(adapter), warnings.catch_warnings(action="ignore"):  # of several adapters
            PeftModel.from_pretrained(model if whole else model.base_model, str(adapter), name)
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.set_adapter(names)
    model.shares_weights = model.base_model.shares_weights = True
    return (model if with_lm_head else model.base_model).eval()


@contextmanager
def without_load_report() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def adapter_config(name: str | Path) -> dict[str, Any] | None:
    config = cached_file(name, "adapter_config.json", _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(config).read_bytes()) if config else None


def adapter_chain(name: str | Path) -> list[str | Path]:
    """The whole model that `name` rests on, and then each adapter up to `name` itself."""
    with explained(name):
        adapter = adapter_config(name)
    return [*adapter_chain(_adapter_base(name, adapter)), name] if adapter else [name]


def model_folder(adapter: str | Path) -> Path:
    """Where an adapter's files are on this machine."""
    return Path(adapter if Path(adapter).is_dir() else snapshot_download(str(adapter)))


def _adapter_base(name: str | Path, adapter: dict[str, Any]) -> str | Path:
    base: str = adapter["base_model_name_or_path"]
    # A workspace's adapters name their base from its root, so that the workspace can move.
    above = Path(name).resolve().parents if Path(name).is_dir() else []
    roots = sorted(above, key=lambda folder: not (folder / "dvc.yaml").is_file())
    return next((root / base for root in roots if (root / base).is_dir()), base)


def context_length(model: Any) -> int:
    """Of a model, or of its configuration."""
    return int(getattr(getattr(model, "config", model), "max_position_embeddings", None) or 1 << 20)


def stop_tokens(generation_config: Any) -> list[int]:
    stops = generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])
