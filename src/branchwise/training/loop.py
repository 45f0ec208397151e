"""What all training shares: transformers' Trainer, set up to show progress and to resume."""

import copy
import math
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, init_empty_weights
from accelerate.utils import broadcast_object_list, send_to_device
from torch import nn
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback

from branchwise.errors import InputError
from branchwise.models.loading import (
    Loading,
    adapter_chain,
    any_shape_attention,
    load_config,
    load_model,
    model_class,
    pick_device,
    pick_dtype,
    text_config,
    trusted,
)
from branchwise.progress import notice, progress
from branchwise.runtime.distributed import uses_fsdp, wait_for_all, world_size
from branchwise.runtime.shards import training_rank
from branchwise.training import resuming
from branchwise.training.batches import ByLength
from branchwise.training.optimisers import MuonWithAdamW
from branchwise.training.settings import Lora, Optimisation

SECONDS_BETWEEN_CHECKPOINTS = 120.0
CURVE_POINTS = 50
TIMED_BATCHES = 4
DECAYING_SHARE = 0.6  # of a trapezoid schedule
WHOLE_RATE, ADAPTER_RATE = 2e-5, 1e-3
# An adapter's best rate falls with a model's width ("LoRA Without Regret", Schulman et al. 2025).
NARROW, RATE_EXPONENT = 1000, 0.78

Curve = list[dict[str, float]]


def total_steps(settings: Optimisation, examples: int) -> int:
    batches = math.ceil(examples / (settings.batch_size * settings.accumulation))
    return settings.steps or math.ceil(settings.epochs * batches)


def arguments(settings: Optimisation, examples: int, seed: int, scratch: Path) -> dict[str, Any]:
    """Keyword arguments for TrainingArguments, or for a subclass of it."""
    steps = total_steps(settings, examples)
    schedules = {"constant": "constant_with_warmup", "trapezoid": "warmup_stable_decay"}
    decay = {"num_decay_steps": int(DECAYING_SHARE * steps), "decay_type": "linear"}
    if settings.batch_size % world_size():
        raise InputError(f"batch_size must divide among the {world_size()} training processes")
    if uses_fsdp() and settings.optimiser == "muon":
        raise InputError("compute.fsdp needs optimiser: adamw, as Muon works on whole matrices")
    return {
        "output_dir": str(scratch),
        "seed": seed,
        "max_steps": steps,
        "per_device_train_batch_size": settings.batch_size // world_size(),
        "gradient_accumulation_steps": settings.accumulation,
        "lr_scheduler_type": schedules.get(settings.schedule, settings.schedule),
        "lr_scheduler_kwargs": decay if settings.schedule == "trapezoid" else {},
        "warmup_steps": int(settings.warmup * steps),
        "bf16": pick_dtype(settings.precision, pick_device("auto")) == "bfloat16",
        "activation_checkpointing": settings.gradient_checkpointing,
        "use_cpu": not torch.cuda.is_available(),
        "dataloader_pin_memory": torch.cuda.is_available(),
        "logging_steps": max(1, steps // CURVE_POINTS),
        "save_strategy": "no",  # _Resumable asks for checkpoints by the clock
        "report_to": "none",
        "disable_tqdm": True,
        "ddp_timeout": 24 * 3600,  # the others wait while the first scores the validation set
        "fsdp": uses_fsdp() or None,
        "fsdp_config": {"cpu_ram_efficient_loading": True} if uses_fsdp() else None,
    }


def learning_rate(model: Any, settings: Optimisation) -> float:
    if settings.learning_rate or not getattr(settings, "lora", None):
        return settings.learning_rate or WHOLE_RATE
    width = text_config(_stock(model)).hidden_size
    return float(ADAPTER_RATE * min(1, NARROW / width) ** RATE_EXPONENT)


def _stock(model: Any) -> Any:
    return next(one for one in model.modules() if isinstance(one, PreTrainedModel))


def optimiser(model: Any, settings: Optimisation) -> torch.optim.Optimizer:
    head_learning_rate = getattr(settings, "head_learning_rate", None)
    in_head = set(model.head.parameters()) if head_learning_rate else set()
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        rate = (parameter in in_head and head_learning_rate) or learning_rate(model, settings)
        decay = settings.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((rate, decay), []).append(parameter)
    listed = [{"params": ps, "lr": lr, "weight_decay": decay} for (lr, decay), ps in groups.items()]
    if settings.optimiser == "muon":
        return MuonWithAdamW(model, listed)
    return torch.optim.AdamW(listed, fused=True)


def load_trainable(name: Path, settings: Optimisation, with_lm_head: bool = True) -> Any:
    """Under FSDP only the first process reads the weights, and sends each other its pieces."""
    config = load_config(base := adapter_chain(name)[0])
    if getattr(config, "quantization_config", None) and (
        uses_fsdp() or not getattr(settings, "lora", None)
    ):
        raise InputError(f"{name} is quantised, so it can be trained only with lora, and no fsdp")
    if not (uses_fsdp() and training_rank()):
        model = load_model(name, Loading(settings.weights), with_lm_head)
    else:
        kind, trust = model_class(config, with_lm_head), trusted(base, False)
        with init_empty_weights(include_buffers=False):
            model = kind.from_config(config, dtype=settings.weights, trust_remote_code=trust)
        model.tie_weights()
    for weight in model.parameters() if uses_fsdp() else ():  # loading keeps some in float32
        weight.data = weight.data.to(getattr(torch, settings.weights))
    return model


def with_lora(model: Any, lora: Lora, base: Path, task_type: str | None = None) -> Any:
    from peft import LoraConfig, get_peft_model

    depth = text_config(model).num_hidden_layers
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules="all-linear",
        exclude_modules=_below(depth - lora.top_layers) if lora.top_layers else None,
        task_type=task_type,
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    adapted = get_peft_model(model, config)
    stored = adapted.peft_config["default"]
    stored.base_model_name_or_path = base.as_posix()
    stored.target_modules = sorted(stored.target_modules)  # a set is saved in any order
    return adapted


def _below(layer: int) -> str | None:
    """A pattern for the modules of the layers before this one, whose names hold their number."""
    return rf"\D*\.({'|'.join(map(str, range(layer)))})\..*" if layer > 0 else None


def ours(kind: type) -> Any:
    """A Trainer class, with our optimisers and `run`."""
    return type(kind.__name__, (_Ours, kind), {})


class _Ours(Trainer):
    units: Sequence[Sequence[int]] = ()  # examples that belong in one batch

    def __init__(self, model: Any, args: Any, settings: Optimisation, **more: Any) -> None:
        self.settings, self.whole = settings, model
        args._n_gpu = min(args.n_gpu, 1)  # further devices are for further processes
        if (
            args.use_cpu and args.bf16
        ):  # there, the fused kernel's backward pass is many times slower
            _stock(model).set_attn_implementation("eager")
        super().__init__(model=copy.deepcopy(model) if args.fsdp else model, args=args, **more)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        if self.args.fsdp and state.distributed_type == DistributedType.MULTI_CPU:
            # accelerate keeps FSDP to accelerators, though torch's works on CPUs too.
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            if self.args.bf16:
                state.fsdp_plugin.set_mixed_precision("bf16")
            state.distributed_type, self.is_fsdp_enabled = DistributedType.FSDP, True

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        """Only now, as FSDP replaces the parameters."""
        if getattr(self, "optimizer", None) is None:
            self.optimizer = optimiser(self.model if model is None else model, self.settings)
        return self.optimizer

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        examples = self.train_dataset
        if hasattr(examples, "lengths"):
            lengths = examples.lengths
        else:
            has_tokens = "input_ids" in examples[0]
            lengths = [len(one["input_ids"]) for one in examples] if has_tokens else [1]
        if not (self.units or ByLength.pays(lengths)):
            return super()._get_train_sampler(train_dataset)
        return ByLength(lengths, self.units, self.settings.batch_size, self.args.seed)

    def gather(self) -> None:
        """Bring the first process's model up to date. FSDP trains pieces of a copy."""
        whole = self.whole.state_dict()
        for name, piece in self.model.state_dict().items() if self.args.fsdp else ():
            gathered = getattr(piece, "full_tensor", piece.clone)()  # one at a time
            if not training_rank():
                whole[name].copy_(gathered)

    @any_shape_attention()
    def seconds_a_step(self) -> float:
        """From a few batches, which change no weight."""
        examples, size = self.train_dataset, self.args.per_device_train_batch_size
        rng, seconds, tokens = random.Random(0), [], []
        for _ in range(1 + TIMED_BATCHES):  # the first is slow
            chosen = [examples[rng.randrange(len(examples))] for _ in range(size)]
            batch, start = self.data_collator(chosen), time.perf_counter()
            with self.accelerator.autocast():
                loss = self.compute_loss(
                    self.model.train(), send_to_device(batch, self.args.device)
                )
            loss.backward()
            loss.item()  # which waits for a GPU
            seconds.append(time.perf_counter() - start)
            tokens.append(sum(len(one["input_ids"]) for one in chosen))
        self.model.zero_grad()
        usual = size * fmean(len(one["input_ids"]) for one in examples)
        return float(self.settings.accumulation * usual * sum(seconds[1:]) / sum(tokens[1:]))

    def run(self, label: str) -> Curve:
        """Train to the end, from the last whole checkpoint if there is one."""
        done, checkpoint = resuming.latest(Path(self.args.output_dir))
        if done:
            notice(f"{label}: resuming after step {done}")
        self.remove_callback(PrinterCallback)
        with progress(label, self.args.max_steps, done) as advance, any_shape_attention():
            self.add_callback(_Resumable(advance))
            self.train(resume_from_checkpoint=checkpoint)
        self.gather()
        logs = self.state.log_history
        return [{"step": log["step"], "loss": log["loss"]} for log in logs if "loss" in log]


class Keeper(TrainerCallback):
    """Calls `keep` at `count` evenly spaced steps, but for the last."""

    def __init__(self, count: int, keep: Callable[[int], None]) -> None:
        self.count, self.keep = count, keep

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        due = {math.ceil(state.max_steps * part / self.count) for part in range(1, self.count)}
        if state.global_step in due - {state.max_steps}:
            self.keep(state.global_step)


class _Resumable(TrainerCallback):
    def __init__(self, advance: Callable[[], None]) -> None:
        self.advance = advance
        self.saved_at = time.monotonic()
        self.interval = SECONDS_BETWEEN_CHECKPOINTS

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.advance()
        due = time.monotonic() - self.saved_at > self.interval
        if world_size() > 1:  # all go by the first one's clock
            (due,) = broadcast_object_list([due])
        control.should_save = due and state.global_step < state.max_steps
        if control.should_save:
            self.saved_at = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        newest = Path(args.output_dir, f"checkpoint-{state.global_step}")
        wait_for_all()
        if state.is_world_process_zero:
            resuming.seal(newest)
        # A large model is saved less often, so that saving stays a small share of the time.
        self.interval = max(self.interval, 20 * (time.monotonic() - self.saved_at))
        self.saved_at = time.monotonic()
