"""Trained models in their ordinary forms, for those who do not have branchwise."""

import os
from pathlib import Path

import torch
from jinja2 import Template
from transformers import AutoModelForTokenClassification

from branchwise.errors import InputError
from branchwise.files import atomic, check_empty
from branchwise.models.cards import PolicyCard, VerifierCard, vocabulary_fingerprint
from branchwise.models.loading import Loading, adapter_chain, explained, load_model, load_tokenizer
from branchwise.progress import notice
from branchwise.solver.given import Policy, policy_name
from branchwise.tasks.format import Codec, StepFormat
from branchwise.training.examples import save_policy
from branchwise.verifiers.model import Verifier

MODEL_CARD = Path(__file__).with_name("model_card.md.jinja")


def export_policy(policy: Policy, folder: str | os.PathLike[str]) -> Path:
    """As one whole model, with any adapter merged into its weights."""
    check_empty(target := Path(folder))
    card = PolicyCard.find(name := policy_name(policy))
    # In 16 bits, an adapter's small changes would be rounded away.
    model = load_model(name, Loading("float32" if len(adapter_chain(name)) > 1 else "auto"))
    with atomic(target) as draft:
        save_policy(model, load_tokenizer(name), draft, card.task if card else {})
    return target


def export_verifier(
    policy: Policy, verifier: str | os.PathLike[str], folder: str | os.PathLike[str]
) -> Path:
    """The policy supplies the tokenizer."""
    card, target = VerifierCard.load(Path(verifier)), Path(folder)
    if card.probe:
        raise InputError(
            f"{verifier} is a probe, which pools its policy's states in a way that no token "
            "classifier does; train a verifier with `backbone: own` to export"
        )
    if card.head_width:
        raise InputError(f"{verifier} has a head_width, and a token classifier's head is linear")
    check_empty(target)
    tokenizer = load_tokenizer(name := policy_name(policy))
    if vocabulary_fingerprint(tokenizer) != card.vocabulary:
        raise InputError(f"{verifier} was trained with another tokenizer than {name}'s")
    if card.uncertainty:
        notice("the export has the verifier's values, and not its uncertainty")
    codec = Codec(StepFormat.of(card.task), tokenizer)
    classifier = _classifier(Verifier.load(Path(verifier)))
    # Under a key of the configuration, where the text can never be taken for code or Markdown.
    classifier.config.step_format = {
        "prompt": codec.prompt_text("{question}"),
        "add_special_tokens": not codec.chat,
        "separator": codec.format.separator,
    }
    with atomic(target) as draft:
        classifier.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        about = Template(MODEL_CARD.read_text(), keep_trailing_newline=True).render(card=card)
        (draft / "README.md").write_text(about)
    return target


@torch.no_grad()
def _classifier(verifier: Verifier) -> AutoModelForTokenClassification:
    """With a calibration, its two logits give the score by a softmax. Otherwise it has one."""
    config, calibration = verifier.backbone.config, verifier.card.calibration
    labels = ["wrong", "right"] if calibration else ["value"]
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: number for number, label in enumerate(labels)}
    with explained(config.model_type):
        model = AutoModelForTokenClassification.from_config(config)
    model.base_model.load_state_dict(verifier.backbone.state_dict())
    (head,) = (layer for layer in model.children() if isinstance(layer, torch.nn.Linear))
    slope, shift = calibration or (1.0, 0.0)
    head.weight.zero_()[-1] = slope * verifier.head.mean.weight[0]
    head.bias.zero_()[-1] = slope * verifier.head.mean.bias[0] + shift
    return model
