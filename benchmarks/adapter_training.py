"""Training one adapter with branchwise and with TRL's SFTTrainer, side by side on a CPU.

python benchmarks/adapter_training.py prontoqa/train.jsonl

All get the same examples, rank, batch size and learning rates. Each adapter's loss on held-out
examples is then measured in float32.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from branchwise.files import read_jsonl
from branchwise.models.loading import Loading, load_model, load_tokenizer
from branchwise.runtime.process import tune_process
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.problem import Problem
from branchwise.training.examples import imitation_examples
from branchwise.training.settings import SftSettings
from branchwise.training.sft import Imitation

FORMAT = StepFormat(prompt="{question}\n")
BATCH, RATE, HELD_OUT = 4, 1e-3, 16
OURS: dict[str, Any] = {
    "auto": {},
    "bfloat16": {"precision": "bfloat16"},
    "top 20": {"lora": {"top_layers": 20}},
}
THEIRS = [("float32", "sdpa"), ("bfloat16", "sdpa"), ("bfloat16", "eager")]


def ours(model: str, problems: list[Problem], changes: dict[str, Any], folder: Path) -> float:
    shared = {"batch_size": BATCH, "learning_rate": RATE, "schedule": "linear", "warmup": 0}
    settings = SftSettings.parse(shared | {"lora": {}} | changes)
    with Imitation(Path(model), problems, FORMAT.stored(), settings, 0, folder / "work") as work:
        start = time.perf_counter()
        work.run(folder / "adapter")
    return time.perf_counter() - start


def theirs(model: str, examples: list[Any], dtype: str, attention: str, folder: Path) -> float:
    loaded = load_model(model, Loading(dtype))
    loaded.set_attn_implementation(attention)
    config = SFTConfig(
        str(folder / "work"),
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        num_train_epochs=1,
        use_cpu=True,
        bf16=dtype == "bfloat16",
        activation_checkpointing=False,
        dataset_kwargs={"skip_prepare_dataset": True},
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    data = {"train_dataset": Dataset.from_list(examples), "processing_class": load_tokenizer(model)}
    trainer = SFTTrainer(loaded, config, peft_config=lora, **data)
    start = time.perf_counter()
    trainer.train()
    trainer.model.save_pretrained(folder / "adapter")
    return time.perf_counter() - start


@torch.no_grad()
def loss_of(adapter: Path, examples: list[Any]) -> float:
    model = load_model(adapter)
    batches = ({key: torch.tensor([own]) for key, own in one.items()} for one in examples)
    return sum(float(model(**batch).loss) for batch in batches) / len(examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--examples", type=int, default=48)
    given = parser.parse_args()
    tune_process()
    rows = read_jsonl(given.file)[: HELD_OUT + given.examples]
    problems = [Problem(row["question"], solutions=(row["answer"][0]["text"],)) for row in rows]
    examples = imitation_examples(problems, Codec(FORMAT, load_tokenizer(given.model)), 1 << 20)
    tokens = sum(len(one["input_ids"]) for one in examples[HELD_OUT:])
    for (name, changes), setup in zip(OURS.items(), THEIRS, strict=True):
        for system in (f"branchwise, {name}", f"TRL, {' with '.join(setup)}"):
            with tempfile.TemporaryDirectory() as scratch:
                if system.startswith("TRL"):
                    seconds = theirs(given.model, examples[HELD_OUT:], *setup, Path(scratch))
                else:
                    seconds = ours(given.model, problems[HELD_OUT:], changes, Path(scratch))
                loss = loss_of(Path(scratch, "adapter"), examples[:HELD_OUT])
            print(f"{system}: {tokens / seconds:.0f} tokens a second, loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
