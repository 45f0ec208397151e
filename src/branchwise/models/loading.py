"""Hugging Face and PEFT models, from a folder or the Hub."""

import copy
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
)
from transformers.utils import cached_file, logging

from branchwise.errors import InputError
from branchwise.models.revisions import TRUST_VARIABLE, located, means_the_hub


class Loading(NamedTuple):
    """Arguments of `from_pretrained`."""

    dtype: str = "float32"
    device_map: str | torch.device | None = None
    trust_remote_code: bool = False  # never None, at which transformers would ask


PLAINLY = Loading()
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device '{name}' is not available: {error}".splitlines()[0]) from None
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies in it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def pick_dtype(name: str | None, device: torch.device) -> str:
    """The one to load weights in."""
    if name == "int8":
        if device.type != "cpu":
            raise InputError("dtype=int8 is for a CPU; use dtype=auto, or device=cpu")
        return "float32"
    if name != "auto":
        return name or "float32"
    return "bfloat16" if has_bfloat16(device) else "float32"


@contextmanager
def any_shape_attention() -> Iterator[None]:
    """Without cuDNN's, which recent GPUs prefer. It plans anew for each shape, and ours vary."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


@contextmanager
def explained(name: str | Path) -> Iterator[str | Path]:
    """Around the loading of a model. Yields the name to load it by."""
    logging.disable_progress_bar()
    if not (Path(name).exists() or means_the_hub(name)):
        raise InputError(f"{name}: no such model folder")
    try:
        yield located(name)
    except (OSError, ValueError, SafetensorError, ImportError) as error:  # as of a quantiser
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = "it has code of its own; if you trust that, set trust_remote_code to true"
        raise InputError(f"cannot load the model {name}: {cause}") from error


def load_tokenizer(name: str | Path, trust_remote_code: bool = False) -> Any:
    with explained(name) as source:
        # mistral-common, which vLLM installs, would give a tokenizer without its chat template.
        options = {"trust_remote_code": trusted(name, trust_remote_code), "mistral_format": False}
        return AutoTokenizer.from_pretrained(source, **options)


def load_model(name: str | Path, loading: Loading = PLAINLY, with_lm_head: bool = True) -> Any:
    """A model in evaluation mode. An adapter comes merged into its base."""
    with explained(name):
        if adapter := adapter_config(name):
            from peft import PeftModel

            # A policy's adapter names its modules from the whole model, head included.
            whole = with_lm_head or adapter.get("task_type") == "CAUSAL_LM"
            model = load_model(_adapter_base(name, adapter), loading, whole)
            merged = PeftModel.from_pretrained(model, str(located(name))).merge_and_unload()
            return (merged if with_lm_head else merged.base_model).requires_grad_().eval()
    config = load_config(name, loading.trust_remote_code)
    kind = model_class(config, with_lm_head)
    model = load_whole(kind, name, loading)
    model = model.base_model if kind is not AutoModel and not with_lm_head else model
    if model.config.model_type == "gpt2":  # which takes an end token for padding, and warns
        model.config.pad_token_id = None
    if getattr(text_config(model), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default one leaves the cap out
    return model


def load_config(name: str | Path, trust_remote_code: bool = False) -> Any:
    with explained(name) as source:
        return AutoConfig.from_pretrained(
            source, trust_remote_code=trusted(name, trust_remote_code)
        )


def model_class(config: Any, with_lm_head: bool) -> Any:
    own = getattr(config, "auto_map", None) or {}
    if "AutoModelForCausalLM" in own and (with_lm_head or "AutoModel" not in own):
        return AutoModelForCausalLM
    if not with_lm_head:
        return AutoModel
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and text_config(config) is not config:
        from transformers import AutoModelForImageTextToText

        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def trusted(name: str | Path, asked: bool) -> bool:
    """Whether a model's own code may run. A stage says so for all that stems from its base."""
    homes = filter(None, os.environ.get(TRUST_VARIABLE, "").split(os.pathsep))
    return asked or (Path(name).is_dir() and any(map(Path(name).resolve().is_relative_to, homes)))


def load_whole(kind: Any, name: str | Path, loading: Loading) -> Any:
    """The checkpoint may hold more than `kind` uses, but a layer left random is an error."""
    with explained(name) as source, without_load_report():
        loading = loading._replace(trust_remote_code=trusted(name, loading.trust_remote_code))
        model, report = kind.from_pretrained(source, **loading._asdict(), output_loading_info=True)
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
    config = cached_file(
        located(name), "adapter_config.json", _raise_exceptions_for_missing_entries=False
    )
    return json.loads(Path(config).read_bytes()) if config else None


def adapter_chain(name: str | Path) -> list[str | Path]:
    """The whole model that `name` rests on, and then each adapter up to `name` itself."""
    with explained(name):
        adapter = adapter_config(name)
    return (
        [*adapter_chain(_adapter_base(name, adapter)), located(name)]
        if adapter
        else [located(name)]
    )


def model_folder(adapter: str | Path) -> Path:
    """Where an adapter's files are on this machine."""
    adapter = located(adapter)
    return Path(adapter if Path(adapter).is_dir() else snapshot_download(str(adapter)))


def _adapter_base(name: str | Path, adapter: dict[str, Any]) -> str | Path:
    base: str = adapter["base_model_name_or_path"]
    # A workspace's adapters name their base from its root, so that the workspace can move.
    above = Path(name).resolve().parents if Path(name).is_dir() else []
    roots = sorted(above, key=lambda folder: not (folder / "dvc.yaml").is_file())
    return next((root / base for root in roots if (root / base).is_dir()), base)


def text_config(model: Any) -> Any:
    """Of a model, or of its configuration. One that also takes images has it nested."""
    return getattr(model, "config", model).get_text_config(decoder=True)


def context_length(model: Any) -> int:
    config = text_config(model)
    return int(next(filter(None, (getattr(config, key, None) for key in CONTEXT_KEYS)), 1 << 20))


def stop_tokens(generation_config: Any) -> list[int]:
    stops = generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def save_weights(model: Any, folder: Path, **options: Any) -> None:
    model.save_pretrained(folder, **options)
    # PEFT's blank model card names this machine's paths, which would change the folder's hash.
    (folder / "README.md").unlink(missing_ok=True)
