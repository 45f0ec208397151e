"""The base model: a copy of a pretrained one, or one trained from nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from branchwise.errors import InputError
from branchwise.models.cards import PolicyCard, policy_identity
from branchwise.models.loading import (
    Loading,
    adapter_config,
    context_length,
    load_config,
    load_model,
    load_tokenizer,
)
from branchwise.models.pinning import pin
from branchwise.models.revisions import hub_revision
from branchwise.settings import unknown
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.problem import Problem
from branchwise.training import loop
from branchwise.training.examples import IGNORED, imitation_examples, save_policy
from branchwise.training.settings import BaseSettings
from branchwise.training.tokenizer import train_tokenizer

TOKENIZER_SAMPLE = 20_000  # examples


def copy_pretrained(settings: BaseSettings, task: dict[str, Any], output: Path) -> None:
    """A Hub model's weights are pinned by their revision, and all others by a copy."""
    name, trust = str(settings.model), settings.trust_remote_code
    model = load_model(name, Loading("auto", trust_remote_code=trust))
    tokenizer, identity = load_tokenizer(name, trust), policy_identity(name)
    must_copy = settings.copy_weights or trust or Path(name).exists() or adapter_config(name)
    revision = None if must_copy else hub_revision(name)
    if revision and pin(name.partition("@")[0], revision, output):
        for part in (load_config(name), model.generation_config, tokenizer):
            part.save_pretrained(output)
        PolicyCard(task=task, identity=identity).save(output)
    else:
        save_policy(model, tokenizer, output, task, identity)


def pretrain(
    corpus: Sequence[Problem],
    task: dict[str, Any],
    word_pattern: str | None,
    settings: BaseSettings,
    seed: int,
    output: Path,
    scratch: Path,
) -> loop.Curve:
    if not any(problem.solutions for problem in corpus):
        raise InputError("a model cannot be trained from nothing without worked solutions")
    form = StepFormat.of(task)
    sample = [*corpus[:TOKENIZER_SAMPLE], *corpus[TOKENIZER_SAMPLE:][-TOKENIZER_SAMPLE:]]
    texts = (form.pose(p.question) + solution for p in sample for solution in p.solutions)
    tokenizer = train_tokenizer(texts, settings.vocabulary, word_pattern)

    set_seed(seed)
    model = _untrained(dict(settings.config or {}), tokenizer)
    model.loss_type = "ForCausalLM"  # transformers cannot guess it from GPT-2's class name
    examples = imitation_examples(corpus, Codec(form, tokenizer), context_length(model))
    trainer = loop.ours(Trainer)(
        model,
        TrainingArguments(**loop.arguments(settings, len(examples), seed, scratch)),
        settings,
        data_collator=_pad,
        train_dataset=examples,
    )
    curve = trainer.run("pretraining")
    save_policy(model, tokenizer, output, task)
    return curve


def _untrained(values: dict[str, Any], tokenizer: Any) -> Any:
    model_type, end = values.pop("model_type"), tokenizer.eos_token_id
    try:
        defaults = AutoConfig.for_model(model_type)
    except ValueError:
        raise InputError(f"base.config.model_type: transformers has no '{model_type}'") from None
    known = [*defaults.to_dict(), *defaults.attribute_map]
    if stray := values.keys() - known:  # transformers would store it, and ignore it
        raise InputError(f"base.config: {unknown('setting', min(stray), known)}")
    special = {"bos_token_id": end, "eos_token_id": end}
    try:
        config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **special, **values)
        model = AutoModelForCausalLM.from_config(config)
        with torch.no_grad():  # some shapes are only found not to fit when they are used
            model.eval()(torch.tensor([[end]]))
    except Exception as error:  # each architecture has its own checks, and kinds of error
        raise InputError(f"base.config: {' '.join(str(error).split())}") from None
    return model.train()


def _pad(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """On the right, where causal attention needs no mask."""
    longest = max(len(example["input_ids"]) for example in examples)
    return {
        name: torch.tensor([e[name] + [filler] * (longest - len(e[name])) for e in examples])
        for name, filler in (("input_ids", 0), ("labels", IGNORED))
    }
