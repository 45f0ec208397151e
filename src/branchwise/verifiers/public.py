"""Other people's reward models, each with the exact input that it was trained on.

A format turns a question and steps into tokens that end where the last step's score is read. So
a path's tokens extend its parent's, and the prefix cache serves them.
"""

import bisect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from branchwise.errors import InputError
from branchwise.models.loading import Loading, context_length, load_tokenizer, load_whole
from branchwise.tasks import literal

SHEPHERD_TAG = "ки"
QWEN_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."
QWEN_TAG = "<extra_0>"
CLASSIFIED_AT_ONCE = 32


class StepModel(NamedTuple):
    model: Any
    tokenizer: Any
    encode: Callable[[str, Sequence[str]], list[int]]  # of a question and steps, both quoted
    log_odds: Callable[[torch.Tensor], torch.Tensor]  # of "right", from a final hidden state


def math_shepherd(name: str, loading: Loading) -> StepModel:
    model, tokenizer = _load(AutoModelForCausalLM, name, loading)

    def encode(question: str, steps: Sequence[str]) -> list[int]:
        tagged = "\n".join(
            f"{_numbered(step, n)} {SHEPHERD_TAG}" for n, step in enumerate(steps, 1)
        )
        return literal.encode(tokenizer, f"{question} {tagged}", add_special_tokens=True)

    return StepModel(model, tokenizer, encode, _plus_against_minus(model, tokenizer))


def _numbered(step: str, number: int) -> str:
    return step if re.match(r"Step \d+:", step) else f"Step {number}: {step}"


def rlhflow(name: str, loading: Loading) -> StepModel:
    model, tokenizer = _load(AutoModelForCausalLM, name, loading)

    def encode(question: str, steps: Sequence[str]) -> list[int]:
        turns = []
        for step in [f"{question} {steps[0]}", *steps[1:]]:
            turns += [{"role": "user", "content": step}, {"role": "assistant", "content": "+"}]
        return _chat(tokenizer, turns[:-1], add_generation_prompt=True)

    return StepModel(model, tokenizer, encode, _plus_against_minus(model, tokenizer))


def qwen(name: str, loading: Loading) -> StepModel:
    def head(size: int) -> nn.Module:
        return nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 2))

    model, tokenizer = _load(_qwen2_with("score", head), name, loading)
    tag = tokenizer.convert_tokens_to_ids(QWEN_TAG)
    if QWEN_TAG not in tokenizer.get_vocab():
        raise InputError(f"{name} has no {QWEN_TAG} token, so it is not in Qwen's format")

    def encode(question: str, steps: Sequence[str]) -> list[int]:
        contents = QWEN_SYSTEM, question, "".join(step + QWEN_TAG for step in steps)
        roles = zip(("system", "user", "assistant"), contents, strict=True)
        tokens = _chat(tokenizer, [{"role": role, "content": text} for role, text in roles])
        return tokens[: len(tokens) - tokens[::-1].index(tag)]

    return StepModel(model, tokenizer, encode, lambda hidden: log_odds(model.score(hidden)))


def skywork(name: str, loading: Loading) -> StepModel:
    def head(size: int) -> nn.Module:
        return nn.ModuleDict({"summary": nn.Linear(size, 1)})

    model, tokenizer = _load(_qwen2_with("v_head", head), name, loading)
    newline = literal.encode(tokenizer, "\n")[-1]

    def encode(question: str, steps: Sequence[str]) -> list[int]:
        tokens = literal.encode(tokenizer, f"{tokenizer.bos_token or ''}{question}\n")
        for line in "\n".join(steps).split("\n"):
            tokens += [*literal.encode(tokenizer, line), newline]
        return tokens

    return StepModel(
        model, tokenizer, encode, lambda hidden: log_odds(model.v_head["summary"](hidden))
    )


def trl(name: str, loading: Loading, separator: str = "\n") -> StepModel:
    model, tokenizer = _load(AutoModelForTokenClassification, name, loading)
    head = model.score if hasattr(model, "score") else model.classifier

    def encode(question: str, steps: Sequence[str]) -> list[int]:
        tokens = [tokenizer.bos_token_id] if tokenizer.bos_token_id is not None else []
        tokens += literal.encode(tokenizer, question)
        for step in steps:
            tokens += literal.encode(tokenizer, step) + literal.encode(tokenizer, separator)
        return tokens

    return StepModel(model, tokenizer, encode, lambda hidden: log_odds(head(hidden)))


STEP_FORMATS: dict[str, Callable[..., StepModel]] = {
    "math-shepherd": math_shepherd,
    "rlhflow": rlhflow,
    "qwen": qwen,
    "skywork": skywork,
    "trl": trl,
}


class Classifier:
    """Any sequence classifier, as a reward for a whole answer."""

    def __init__(self, name: str, loading: Loading) -> None:
        self.model, self.tokenizer = _load(AutoModelForSequenceClassification, name, loading)
        self._at_once = CLASSIFIED_AT_ONCE if self.model.config.pad_token_id is not None else 1

    def encode(self, question: str, answer: str) -> dict[str, list[int]]:
        return classifier_input(self.model, self.tokenizer, question, answer)

    @torch.inference_mode()
    def rewards(self, inputs: Sequence[dict[str, list[int]]]) -> list[float]:
        """The logit of a model with one label; with more, the log-odds of the last."""
        order = sorted(range(len(inputs)), key=lambda index: len(inputs[index]["input_ids"]))
        size = self._at_once if self.tokenizer.pad_token else 1
        rewards: dict[int, float] = {}
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            padded = self.tokenizer.pad(
                [inputs[index] for index in batch],
                padding=size > 1,
                padding_side="right",
                return_tensors="pt",
            )
            logits = self.model(**padded.to(self.model.device)).logits
            rewards.update(zip(batch, log_odds(logits).tolist(), strict=True))
        return [rewards[index] for index in range(len(inputs))]


def classifier_input(
    model: Any, tokenizer: Any, question: str, answer: str
) -> dict[str, list[int]]:
    """A chat for a chat model, and else a pair of texts. For training and for scoring."""
    longest = min(context_length(model), tokenizer.model_max_length)
    if tokenizer.chat_template:
        question, answer = map(literal.quoter(tokenizer), (question, answer))

        def chat(cut: int) -> list[int]:
            turns = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer[cut:]},
            ]
            return _chat(tokenizer, turns)

        if len(tokens := chat(0)) > longest:  # the answer loses its start, before the question does
            tokens = chat(
                bisect.bisect_left(
                    range(len(answer)), True, key=lambda cut: len(chat(cut)) <= longest
                )
            )
        return {"input_ids": tokens[-longest:]}
    tokenizer.truncation_side = "left"
    options = {"truncation": True, "max_length": longest, "split_special_tokens": True}
    encoded = dict(tokenizer([(question, answer)], **options))
    return {name: rows[0] for name, rows in encoded.items()}


def log_odds(logits: torch.Tensor) -> torch.Tensor:
    logits = logits.float()
    return logits[:, -1] - (logits[:, :-1].logsumexp(dim=-1) if logits.shape[1] > 1 else 0)


def _load(kind: Any, name: str, loading: Loading) -> tuple[Any, Any]:
    return load_whole(kind, name, loading), load_tokenizer(name, loading.trust_remote_code)


def _qwen2_with(attribute: str, head: Callable[[int], nn.Module]) -> type:
    """The class that these checkpoints ship as remote code: a stock backbone, and a head."""
    from transformers import Qwen2Model, Qwen2PreTrainedModel

    class Qwen2WithHead(Qwen2PreTrainedModel):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = Qwen2Model(config)
            self.add_module(attribute, head(config.hidden_size))
            self.post_init()

    return Qwen2WithHead


def _plus_against_minus(model: Any, tokenizer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    signs = [literal.encode(tokenizer, sign)[-1] for sign in "-+"]
    return lambda hidden: log_odds(model.get_output_embeddings()(hidden)[:, signs])


def _chat(tokenizer: Any, turns: list[dict[str, str]], **options: Any) -> list[int]:
    if not tokenizer.chat_template:
        raise InputError(f"{tokenizer.name_or_path} has no chat template, which its format needs")
    return literal.encode(
        tokenizer, tokenizer.apply_chat_template(turns, tokenize=False, **options)
    )
