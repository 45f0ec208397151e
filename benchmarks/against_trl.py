"""TRL with LoRA, given the problems and the time of a finished `adapt` workspace. Run it there.

python benchmarks/against_trl.py sft|grpo

Each learning rate gets a pilot. The best then trains on, until it has had the whole time. If it
gets worse than its pilot, the next lower rate does so too. The checkpoint that is best on
validation is tested, greedily and beside the workspace's own runs. A second call goes on after
the last training that was finished.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from branchwise import Problem, Solver
from branchwise.data.lessons import bare_answers
from branchwise.files import Row, read_versioned, write_json
from branchwise.models.loading import has_bfloat16
from branchwise.reports.metrics import MEASURES, difference, load_rows
from branchwise.runtime.process import tune_process
from branchwise.tasks.format import messages_of
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems
from branchwise.tasks.task import Task
from branchwise.workspace import layout
from branchwise.workspace.params import Params

# GRPO diverges at 5e-4, though only after more updates than a pilot makes.
RATES = {"sft": (2e-4, 5e-4, 1e-3), "grpo": (1e-4, 2e-4)}
PILOT_SHARE, CHECKPOINTS, MOST_EPOCHS = 1 / 10, 4, 10
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


class Timed(TrainerCallback):
    """Saves a checkpoint at even times, and stops at the last."""

    def __init__(self, seconds: float, count: int) -> None:
        start = time.monotonic()
        self.due = [start + seconds * n / count for n in range(1, count + 1)]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if time.monotonic() >= self.due[0] or state.global_step == state.max_steps:
            self.due.pop(0)
            control.should_save = True
        control.should_training_stop |= not self.due


def trainer_for(method: str, task: Task, rate: float, max_tokens: int, folder: Path) -> Any:
    problems = load_problems(layout.TRAIN)
    shared = {"output_dir": str(folder), "learning_rate": rate, "lr_scheduler_type": "constant"}
    # Weights in bfloat16 take half the time of float32 ones under autocast, which is the default.
    dtype = "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"
    shared |= {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": dtype}}
    shared |= {"activation_checkpointing": False, "save_strategy": "no", "report_to": "none"}
    given = {"model": str(layout.BASE.resolve()), "peft_config": LoraConfig(**LORA)}

    def prompt(problem: Problem) -> Row:
        return {"prompt": messages_of(task.format.turns(problem.question))}

    if method == "sft":
        worked = [one for one in problems if one.solutions] or bare_answers(task, problems)
        replies = ([{"role": "assistant", "content": one.solutions[0]}] for one in worked)
        rows = [prompt(p) | {"completion": r} for p, r in zip(worked, replies, strict=True)]
        config = SFTConfig(**shared, per_device_train_batch_size=4, num_train_epochs=MOST_EPOCHS)
        return SFTTrainer(args=config, train_dataset=Dataset.from_list(rows), **given)

    def reward(completions: list[Any], index: list[int], **_: Any) -> list[float | None]:
        texts = [one[0]["content"] for one in completions]
        return [one.reward for one in task.grade([problems[at] for at in index], texts)]

    rows = [prompt(problem) | {"index": at} for at, problem in enumerate(problems)]
    sizes = {"num_generations": 8, "per_device_train_batch_size": 4}
    sizes |= {"gradient_accumulation_steps": 4, "max_completion_length": max_tokens}
    data = {"train_dataset": Dataset.from_list(rows), "reward_funcs": reward}
    return GRPOTrainer(args=GRPOConfig(**shared, **sizes), **data, **given)


def accuracy(rows: list[Any]) -> float:
    return fmean(map(MEASURES["accuracy"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=RATES)
    method = parser.parse_args().method
    tune_process()
    sys.path.append(".")  # for the workspace's grader
    params = Params.load()
    task, seconds = load_task(params.task), 3600 * params.hours
    if method == "sft":  # it needs no examples either, and is faster without
        posing = {"shots": 0, "prompt": params.adapting.prompt or task.format.prompt}
        task.format = task.format.model_copy(update=posing)
    greedy: Row = params.rollouts.sampling | {"batch": 64}

    def rows(adapter: Path, split: str) -> list[Any]:
        problems = load_problems(layout.PROBLEMS / f"{split}.jsonl")
        return [one.row() for one in Solver(adapter, task=task, **greedy).solve_many(problems)]

    def trained(
        rate: float, seconds: float, count: int, start: Path | None = None
    ) -> dict[Path, float]:
        """The checkpoints, with their scores on validation."""
        folder = layout.PROGRESS / f"trl-{method}-{rate}-{seconds:.0f}"
        if not (record := folder / "scores.json").is_file():
            shutil.rmtree(folder, ignore_errors=True)
            trainer = trainer_for(method, task, rate, greedy["max_tokens"], folder)
            trainer.add_callback(Timed(seconds, count))
            trainer.train(resume_from_checkpoint=start and str(start))
            adapters = sorted(folder.glob("checkpoint-*"))
            scores = {one.name: accuracy(rows(one, "validation")) for one in adapters}
            write_json(record, {"format_version": 1, "scores": scores})
        scores = read_versioned(record, 1)["scores"]
        print(f"rate {rate}, {seconds:.0f} seconds, on validation: {scores}", file=sys.stderr)
        return {folder / name: score for name, score in scores.items()}

    pilots = {rate: trained(rate, PILOT_SHARE * seconds, 1) for rate in RATES[method]}
    first = max(pilots, key=lambda rate: max(pilots[rate].values()))
    runs = dict(pilots)
    for rate in sorted((one for one in pilots if one <= first), reverse=True):
        whole = trained(rate, (1 - PILOT_SHARE) * seconds, CHECKPOINTS, *pilots[rate])
        runs[rate] = pilots[rate] | whole
        if max(whole.values(), default=1) >= max(pilots[rate].values()):
            break
    _, rate, best = max((s, r, one) for r, own in runs.items() for one, s in own.items())
    tested = rows(best, "test")
    figures: Row = {"learning_rate": rate, "checkpoint": best.name, "accuracy": accuracy(tested)}
    for run in ("untouched", params.recommended):
        theirs = difference(tested, load_rows(layout.RUNS / run), MEASURES["accuracy"])
        figures[f"less {run}"] = theirs
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
