"""The least memory that a recipe needs on a device, from its model's configuration alone."""

from typing import Any

import psutil
import torch

from branchwise.engine.cpu.tuning import suits_int8
from branchwise.errors import InputError
from branchwise.models.loading import adapter_chain, load_config, pick_device
from branchwise.models.size import BYTES, billions_of_weights
from branchwise.progress import aside
from branchwise.runtime.process import visible_devices
from branchwise.training.settings import Optimisation
from branchwise.workspace.params import Params
from branchwise.workspace.rounds import overridden
from branchwise.workspace.sections import SearchRun, candidates

COPIES_IN_TRAINING = 4  # the weights, their gradients, and Adam's two moments
COPIES_OF_BASELINE = {"grpo": 5, "ppo": 10}  # with the reference, critic and sampler


def gigabytes_needed(
    params: Params, config: Any, devices: int = 1, on_cpu: bool = False
) -> dict[str, float]:
    """By section of params.yaml. Activations and the cache come on top."""
    billions = billions_of_weights(config, params.base.trust_remote_code)

    def training(settings: Optimisation) -> float:
        copies = 1 if getattr(settings, "lora", None) else COPIES_IN_TRAINING
        return float(
            billions * BYTES[settings.weights] * copies / (devices if params.compute.fsdp else 1)
        )

    needs = {"sft": training(params.sft)} if params.sft.epochs or params.sft.steps else {}
    needs |= {f"verifiers.{n}": training(v) for n, v in params.verifiers.items() if not v.is_probe}
    if params.rungs:
        needs["adapting.training"] = training(params.adapting.training)
    if params.rounds or any(baseline.distils for baseline in params.baselines.values()):
        needs["iteration.distil"] = training(overridden(params.sft, params.iteration.distil))
    for name, baseline in params.baselines.items():
        copies = 0 if baseline.distils else COPIES_OF_BASELINE[baseline.method]
        needs[f"baselines.{name}"] = billions * BYTES["float32"] * copies
    for name in params.searches:
        settings = params.search_settings(name)
        for run in map(SearchRun.parse, candidates(settings).values() or [settings]):
            own = [params.verifiers.get(verifier) for verifier in run.trained_verifiers]
            models = sum(not (one.is_probe or one.lora) for one in own if one)
            models += run.host.loads_weights
            spread = (
                run.device_map or run.verifier_devices or getattr(run, "tensor_parallel", 1) > 1
            )
            may_be_int8 = run.dtype in (None, "auto") and on_cpu and models == 1
            dtype = "int8" if may_be_int8 and suits_int8(config) else run.dtype or "float32"
            need = billions * BYTES[dtype] * models / (devices if spread else 1)
            needs[f"searches.{name}"] = max(need, needs.get(f"searches.{name}", 0))
    return needs


def check_memory(params: Params) -> None:
    """Before any weight is loaded. A later stage may run on another machine only under flows."""
    if not params.base.model or params.flows.distributed:
        return
    config = load_config(adapter_chain(params.base.model)[0], params.base.trust_remote_code)
    if getattr(config, "quantization_config", None):
        return
    device, devices = pick_device("auto"), params.compute.trainers or len(visible_devices()) or 1
    devices = max([devices, *params.flows.gpus.values()])
    on_gpu = device.type == "cuda"
    needs = gigabytes_needed(params, config, devices, on_cpu=not on_gpu)
    part, need = max(needs.items(), key=lambda one: one[1])
    have = (torch.cuda.mem_get_info(device)[1] if on_gpu else psutil.virtual_memory().total) / 1e9
    if need > have:
        raise InputError(
            f"{part} needs at least {need:.0f} GB on {'each GPU' if on_gpu else 'this machine'}, "
            f"which has {have:.0f}. Use a smaller base.model, `lora` with `weights: bfloat16`, "
            "`compute.fsdp` on more devices, or a smaller `dtype`."
        )
    aside(f"{part} needs the most memory: {need:.1f} GB and its batches, of {have:.0f} GB")
