"""A reward model from preference pairs, through TRL (the Bradley-Terry loss)."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed
from trl import RewardConfig, RewardTrainer

from branchwise.files import Row
from branchwise.models.loading import Loading, explained, pick_device, without_load_report
from branchwise.training import loop
from branchwise.training.examples import held_out
from branchwise.training.settings import RewardModelSettings
from branchwise.verifiers.public import Classifier, classifier_input


def train_reward_model(
    pairs: Sequence[tuple[str, str, str]],
    settings: RewardModelSettings,
    seed: int,
    output: Path,
    scratch: Path,
) -> Row:
    """Returns the loss curve, and how often it ranks the pairs of held-out questions rightly."""
    set_seed(seed)
    held = held_out((question for question, _, _ in pairs), seed, "a reward model")
    model, tokenizer = _untrained(settings.model)

    def ids(question: str, reply: str) -> list[int]:
        return classifier_input(model, tokenizer, question, reply)["input_ids"]

    examples = [
        {"chosen_ids": ids(question, chosen), "rejected_ids": ids(question, rejected)}
        for question, chosen, rejected in pairs
        if question not in held
    ]
    arguments = loop.arguments(settings, len(examples), seed, scratch)
    trainer = loop.ours(RewardTrainer)(
        model,
        # Centred, so that rewards stay around 0 and one range suits them.
        RewardConfig(**arguments, max_length=None, center_rewards_coefficient=0.01),
        settings,
        train_dataset=Dataset.from_list(examples),
        processing_class=tokenizer,
    )
    curve = trainer.run("reward model")
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)

    saved = Classifier(str(output), Loading(device_map=pick_device("auto")))
    rewards = saved.rewards(
        [saved.encode(q, one) for q, *both in pairs if q in held for one in both]
    )
    right = [chosen > other for chosen, other in zip(rewards[::2], rewards[1::2], strict=True)]
    return {"curve": curve, "held_out_pairs": len(right), "accuracy": fmean(right)}


def _untrained(name: str) -> tuple[Any, Any]:
    with explained(name) as source, without_load_report():
        # TRL passes no segment ids in training, so scoring must not either.
        inputs = ["input_ids", "attention_mask"]
        tokenizer = AutoTokenizer.from_pretrained(source, model_input_names=inputs)
        model = AutoModelForSequenceClassification.from_pretrained(
            source, num_labels=1, dtype="float32", ignore_mismatched_sizes=True
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    return model, tokenizer
