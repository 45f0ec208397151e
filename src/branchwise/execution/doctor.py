"""Trying this machine's compute paths on a tiny model, each against a reference."""

import functools
import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from branchwise.api.training import train_policy, train_verifier
from branchwise.engine.trie import Cursor, Meter
from branchwise.execution import trainers
from branchwise.models.loading import Loading, load_model, pick_device, pick_dtype
from branchwise.solver.solver import Solver
from branchwise.training.tokenizer import train_tokenizer
from branchwise.workspace.rungs import RungTraining

# Of the largest difference between two log-probabilities, which range over about ten.
TOLERANCES = {"float32": 0.005, "bfloat16": 0.5, "float16": 0.1, "int8": 0.5}
QUESTIONS = [f"What is {a} plus {b}?" for a in range(1, 5) for b in range(10, 14)]
RIGHT, WRONG = "It is so.\nThe answer is 19.", "No.\nThe answer is 7."
SAMPLES = [{"question": one, "gold": "19", "solutions": [RIGHT, WRONG]} for one in QUESTIONS]
TOKENS, BRANCHES, LONG_SEQUENCE = 32, 8, 700


class Finding(NamedTuple):
    path: str
    agrees: bool
    detail: str
    advice: str  # if it does not


class Disagreement(Exception):
    pass


def examine(folder: Path) -> Iterator[Finding]:
    """`folder` is for the models that it makes."""
    policy, on_gpu = _tiny_policy(folder / "tiny"), pick_device("auto").type == "cuda"
    checks: dict[str, tuple[Callable[[], str], str]] = {}
    for dtype in ("float32", "bfloat16", "float16" if on_gpu else "int8"):
        if dtype != "int8":
            plain = functools.partial(_agreement, policy, dtype=dtype, cache=False)
            checks[f"{dtype}, plain"] = plain, "use another dtype, or device=cpu"
        cached = functools.partial(_agreement, policy, dtype=dtype)
        checks[f"{dtype}, cached"] = cached, "use another dtype, or cache=false"
    with_triton = "install Triton and a C compiler, or accept a slower search"
    for path in ("kernel", "graphs") if on_gpu else ():
        for dtype in ("float32", "auto"):
            fast = functools.partial(_agreement, policy, path, dtype=dtype)
            checks[f"CUDA {path}, {dtype}"] = fast, with_triton
    if not on_gpu:
        fast = functools.partial(_agreement, policy, "native", dtype="float32")
        checks["CPU kernels"] = fast, "upgrade numba, or use cache=false"
    checks["sampling"] = functools.partial(_speed, policy), "use cache=false"
    if importlib.util.find_spec("vllm"):
        checks["vLLM"] = functools.partial(_vllm, policy), "use backend=torch or backend=remote"
    in_float32 = "set `precision: float32`; on a GPU, check that a C compiler is installed"
    checks["training a policy"] = functools.partial(_policy_learns, policy), in_float32
    checks["the default run's adapter"] = functools.partial(_adapter_learns, policy), in_float32
    for name, backbone in (("verifier", "own"), ("probe", "policy")):
        learns = functools.partial(_verifier_learns, policy, backbone)
        checks[f"training a {name}"] = learns, in_float32
    for name, step in {**trainers.FIRST_STEPS, "FSDP": trainers.with_fsdp}.items():
        advice = "set `compute.fsdp: false`" if name == "FSDP" else in_float32
        checks[f"training, {name}"] = functools.partial(_first_step, step, policy), advice
    for path, (check, advice) in checks.items():
        try:
            yield Finding(path, True, check(), advice)
        except Exception as error:  # whatever a broken path raises is the finding
            kind = "" if isinstance(error, Disagreement) else f"{type(error).__name__}: "
            yield Finding(path, False, f"{kind}{error}".partition("\n")[0], advice)


def _tiny_policy(folder: Path) -> Path:
    """Its heads are as wide as a real model's, as the choice of kernel depends on that."""
    torch.manual_seed(0)
    tokenizer = train_tokenizer([*QUESTIONS, RIGHT, WRONG] * 3, 320, None)
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    config = LlamaConfig(**shape, **ids, initializer_range=0.06)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _verdict(holds: bool, detail: str) -> str:
    if not holds:
        raise Disagreement(detail)
    return detail


@torch.inference_mode()
def _reference(policy: Path, sequences: list[list[int]]) -> torch.Tensor:
    """The next token's log-probabilities, from stock transformers in float32 on the CPU."""
    model = load_model(policy)
    return torch.stack([model(torch.tensor([s])).logits[0, -1] for s in sequences]).log_softmax(-1)


def _agreement(policy: Path, fast_path: str | None = None, **settings: Any) -> str:
    """On sequences that share prefixes, after these have been extended token by token."""
    actor = Solver(policy, **settings).engine.policy
    passes = getattr(actor.runners[0], "passes", None)
    if settings.get("cache", True) and not passes:
        raise Disagreement("the prefix cache failed its own check")
    if passes:
        passes.fast_paths = [fast_path] if fast_path else []
    cursors = [Cursor(actor.codec.prompt(question), Meter()) for question in QUESTIONS]
    if fast_path:  # the kernel shares a long sequence among several programs
        cursors[0].tokens += [1 + number % 200 for number in range(LONG_SEQUENCE)]
    with torch.inference_mode():
        for token in range(1, 9):
            for cursor in cursors:
                cursor.tokens.append(token)
            found = actor.runners[0].logits(cursors)[:, 0].log_softmax(-1).cpu()
    gap = float((found - _reference(policy, [cursor.tokens for cursor in cursors])).abs().max())
    if passes and fast_path not in (None, *passes.fast_paths):
        raise Disagreement("it failed its own check")
    tolerance = TOLERANCES.get(settings["dtype"], TOLERANCES["bfloat16"])
    return _verdict(gap <= tolerance, f"log-probabilities differ by {gap:.1g}")


def _vllm(policy: Path) -> str:
    dtype = pick_dtype("auto", pick_device("auto"))
    actor = Solver(policy, backend="vllm", dtype=dtype, memory_share=0.2).engine.policy
    prompts = [*map(actor.codec.prompt, QUESTIONS)]
    tops = actor.likeliest([Cursor(prompt, Meter()) for prompt in prompts], 5)
    actor.close()
    rows = zip(_reference(policy, prompts).tolist(), tops, strict=True)
    gap = max(abs(row[token] - logprob) for row, top in rows for token, logprob in top)
    return _verdict(gap <= TOLERANCES[dtype], f"log-probabilities differ by {gap:.1g}")


def _speed(policy: Path) -> str:
    solver = Solver(policy, method="sample", n=BRANCHES, max_tokens=TOKENS)
    model = load_model(policy, Loading(device_map=pick_device("auto")))
    prompt = torch.tensor([solver.engine.policy.codec.prompt(QUESTIONS[0])], device=model.device)
    batch = prompt.expand(len(QUESTIONS) * BRANCHES, -1)
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": 0}

    def stock() -> int:
        model.generate(
            batch, attention_mask=torch.ones_like(batch), do_sample=True, **lengths
        ).cpu()
        return len(batch) * TOKENS

    def ours() -> int:
        solver.engine.reset()
        return sum(result.tokens.sampled for result in solver.solve_many(QUESTIONS))

    def rate(sample: Callable[[], int]) -> float:
        sample()  # which pays for starting up
        start = time.perf_counter()
        return sample() / (time.perf_counter() - start)

    return f"{rate(ours):,.0f} tokens per second, and transformers' generate {rate(stock):,.0f}"


def _first_step(step: Callable[[Path], float], policy: Path) -> str:
    loss = step(policy)
    return _verdict(math.isfinite(loss), f"its first loss is {loss:.2g}")


def _policy_learns(policy: Path) -> str:
    trained = train_policy(policy, SAMPLES, policy.with_name("sft"), steps=40, learning_rate=3e-3)
    answer = Solver(trained, max_tokens=TOKENS).solve(QUESTIONS[0]).answer
    return _verdict(answer == "19", f"taught to answer 19, it answers {answer}")


def _adapter_learns(policy: Path) -> str:
    """In the precisions in which the default run trains and then samples."""
    training = RungTraining().model_dump(exclude={"epochs"})
    training |= {"steps": 40, "learning_rate": 1e-2}
    trained = train_policy(policy, SAMPLES, policy.with_name("adapter"), **training)
    answer = Solver(trained, max_tokens=TOKENS, dtype="auto").solve(QUESTIONS[0]).answer
    return _verdict(answer == "19", f"taught to answer 19, it answers {answer}")


def _verifier_learns(policy: Path, backbone: str) -> str:
    steps: Any = {"steps": 30, "learning_rate": 1e-3} if backbone == "own" else {}
    folder = train_verifier(policy, SAMPLES, policy.with_name(backbone), backbone=backbone, **steps)
    right, wrong = (one or 0.0 for one in Solver(policy, folder).score("Sum?", [RIGHT, WRONG]))
    return _verdict(right > wrong + 0.3, f"it scores right {right:.2f} and wrong {wrong:.2f}")
