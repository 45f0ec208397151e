"""The host's time for a decoding step on the CUDA path, by the length of the context.

    python benchmarks/host.py

It is all that the engine does between two steps: the trie, the slot tables, the graph's inputs,
sampling and the steps' ends. The model's pass, which is the device's part, is left out, and the
vocabulary is tiny. So it needs no GPU.
"""

import random
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from branchwise.engine.cache import CachedRunner
from branchwise.engine.policies.local import LocalPolicy
from branchwise.engine.policy import Order
from branchwise.engine.trie import Cursor, Meter
from branchwise.search.node import Node, Step
from branchwise.search.requests import Draw, Sample, Sampling
from branchwise.tasks.format import Codec, StepFormat
from branchwise.training.tokenizer import train_tokenizer

ROWS, STEPS, SIZE = 64, 200, 8


@torch.inference_mode()
def milliseconds(context: int) -> tuple[float, float]:
    """The medians of a decoding step, and of finding a known path again, as scoring does."""
    words, rng = train_tokenizer(["a"], 300, None), random.Random(0)
    shape = {"hidden_size": SIZE, "intermediate_size": SIZE, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(words), num_hidden_layers=1, **shape)
    runner: Any = CachedRunner(AutoModelForCausalLM.from_config(config), 1 << 32)
    runner._grow(ROWS * (context + STEPS + 1))
    runner._pass = lambda tokens, *_: [torch.ones(len(tokens), SIZE)]
    runner.passes.fast_paths = ["graphs", "kernel"]
    runner.passes.checked = {("graphs", True), ("kernel", False)}
    runner.passes.graphs.record = lambda work: work
    policy = LocalPolicy(runner, Codec(StepFormat(), words))
    policy.codec.stops = set()

    roots = [Node(Step((*rng.choices(range(1, 250), k=context),), ""), n) for n in range(ROWS)]
    draws = [Draw(root, root.key, STEPS + 1, Sampling()) for root in roots]
    policy.submit(Order(None, Sample(draws, "solution"), Meter()))
    policy.step()  # which reads the prompts

    def timed(work: Any) -> float:
        start = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - start)

    steps = [timed(policy.step) for _ in range(STEPS)]
    walks = [
        timed(lambda: runner.trie.follow(Cursor(roots[0].tokens(), Meter()))) for _ in range(9)
    ]
    return statistics.median(steps), statistics.median(walks)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for length in (500, 8_000, 32_000):
        step, walk = milliseconds(length)
        print(f"{ROWS} rows of {length:,} tokens: a step {step:.2f} ms, a known path {walk:.2f} ms")
