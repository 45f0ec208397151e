"""branchwise and transformers' `generate` on one GPU, with the same model and searches.

    python benchmarks/gpu.py

The model has the shape of Qwen2.5-1.5B and random weights, so nothing is downloaded. Its samples
all run to their limit, which suits `generate`: no row of a batch waits for another. Both get
their scores for free.
"""

import argparse
import random
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rivals import Ask, Complete, on_rival
from transformers import AutoModelForCausalLM, Qwen2Config

from branchwise import Solver
from branchwise.files import Row
from branchwise.models.loading import Loading, load_model, pick_device
from branchwise.reports.tables import markdown
from branchwise.runtime.process import tune_process
from branchwise.training.tokenizer import train_tokenizer

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
SHAPE |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151_936}
PROMPT_TOKENS = 256
COMMON: Row = {"temperature": 0.7, "max_tokens": 128, "step_tokens": 32, "dtype": "bfloat16"}
SEARCHES: dict[str, Row] = {
    "best of 16": {"method": "sample", "n": 16, "aggregate": "best"},
    "beam of 4 by 4": {"method": "beam", "beam": 4, "width": 4},
}


def score(question: str, solution: str) -> float:
    return zlib.crc32(solution.encode()) / 2**32


def make_model(folder: Path) -> None:
    tokenizer = train_tokenizer(["a"], 300, None)  # a token for each byte
    config = Qwen2Config(**SHAPE, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    with pick_device("auto"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def generating(model: Any) -> Complete:
    """All waiting draws are one batch."""

    def complete(asks: Sequence[Ask]) -> list[list[int]]:
        prompts = [ask.prompt for ask in asks for _ in range(ask.draws)]
        longest = max(map(len, prompts))
        ids = torch.tensor([(-1,) * (longest - len(one)) + one for one in prompts]).to(model.device)
        output = model.generate(
            ids.clamp(min=0),
            attention_mask=ids >= 0,
            max_new_tokens=max(ask.max_tokens for ask in asks),
            **{"do_sample": True, "temperature": asks[0].temperature, "top_k": 0},
            pad_token_id=0,
        )
        drawn: list[list[int]] = output[:, longest:].tolist()
        return drawn

    return complete


def tokens_a_second(solver: Solver, problems: int) -> float:
    """Of a second run on other questions, as the first compiles kernels and records graphs."""
    for seed in range(2):
        rng = random.Random(f"{solver.settings.method} {problems} {seed}")
        questions = ["".join(rng.choices("bcdefg", k=PROMPT_TOKENS)) for _ in range(problems)]
        start = time.perf_counter()
        sampled = sum(result.tokens.sampled for result in solver.solve_many(questions))
        seconds = time.perf_counter() - start
    return sampled / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", type=int, default=[1, 16, 64])
    counts = parser.parse_args().problems
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder))
        ours = Solver(folder, f"function:{__name__}:score", **COMMON)
        stock = load_model(folder, Loading("bfloat16", pick_device("auto")))
        ours.load()
    rows = [["search", "problems", "branchwise", "generate", "ratio"]]
    for name, search in SEARCHES.items():
        own = ours.variant(**search)
        theirs = on_rival(own, generating(stock), own.engine.verifier)
        for count in counts:
            fast, slow = (tokens_a_second(solver, count) for solver in (own, theirs))
            rows.append([name, str(count), f"{fast:,.0f}", f"{slow:,.0f}", f"{fast / slow:.1f}"])
            print(*rows[-1], file=sys.stderr)
    print(f"Tokens per second\n\n{markdown(rows)}")


if __name__ == "__main__":
    tune_process()
    main()
