"""Settings of the training stages."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from branchwise.models.cards import Uncertainty, VerifierKind
from branchwise.settings import Pattern, Settings
from branchwise.tasks.reading import HubSource


class Lora(Settings):
    rank: PositiveInt = 16
    alpha: float = Field(32, gt=0)


class Optimisation(Settings):
    epochs: float = Field(1, ge=0)
    steps: PositiveInt | None = None  # if set, in place of epochs
    batch_size: PositiveInt = 16
    accumulation: PositiveInt = 1
    optimiser: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = Field(2e-5, gt=0)
    schedule: Literal["cosine", "linear", "constant", "trapezoid"] = "cosine"
    warmup: float = Field(0.03, ge=0, lt=1)  # a share of all steps
    weight_decay: float = Field(0, ge=0)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bfloat16 where it is native
    gradient_checkpointing: bool = False


class BaseSettings(Optimisation):
    model: str | None = None  # a Hugging Face id or a folder
    config: dict[str, Any] | None = None  # or: a transformers configuration, to train from nothing
    vocabulary: PositiveInt = 2048  # most tokens, for a model trained from nothing

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.model is None) == (self.config is None):
            raise ValueError("set either model, or config to train one from nothing")
        if self.config is not None and "model_type" not in self.config:
            raise ValueError("config needs a model_type, such as llama or gpt2")
        return self


class SftSettings(Optimisation):
    lora: Lora | None = None
    checkpoints: PositiveInt = 3  # evenly spaced; the last is the policy
    per_problem: PositiveInt | None = None  # most worked solutions
    replay: int = Field(0, ge=0)  # practice examples mixed in


class ValueTraining(Optimisation):
    """What a whole verifier and a head on a frozen one have in common."""

    seed: int = 0  # added to the pipeline's, so that ensemble members differ
    head_learning_rate: float | None = Field(None, gt=0)
    td_lambda: float = Field(1, ge=0, le=1)  # 1 is Monte Carlo
    td_warmup: int = Field(768, ge=0)  # steps over which TD targets replace outcomes
    uncertainty: Uncertainty | None = None
    per_problem: PositiveInt | None = None  # most rollouts
    last_checkpoint: bool = False  # only the final policy's rollouts: TS-LLM's "pure" data
    exclude: Pattern | None = None  # questions never to be trained on
    random_tokens: bool = False  # UVM's RTN: the same labels, on noise


class VerifierSettings(ValueTraining):
    kind: VerifierKind = "value"
    start: Literal["policy", "base"] = "policy"
    lora: Lora | None = None
    score_range: tuple[float, float] = (0.0, 1.0)  # the targets for wrong and for right
    step_labels: str | None = None  # the entry of `step_labels` that a process model learns from

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.score_range[0] >= self.score_range[1]:
            raise ValueError("score_range goes from low to high")
        if (self.kind == "process") != (self.step_labels is not None):
            raise ValueError("kind: process and step_labels go together")
        if self.td_lambda < 1 and self.kind in ("outcome", "process"):
            raise ValueError(f"td_lambda has no meaning for kind: {self.kind}")
        return self


class HeadSettings(ValueTraining):
    verifier: str  # whose backbone stays frozen under the new head
    uncertainty: Uncertainty = Uncertainty()
    learning_rate: float = Field(1e-3, gt=0)


class EmbedderSettings(Optimisation):
    pairs: str  # the entry of `pairs` to learn from
    model: str | None = None  # an encoder to start from; None: the workspace's base model


class RewardModelSettings(Optimisation):
    model: str  # to start from
    file: str | None = None  # under data/raw, with the columns `chosen` and `rejected`
    hub: HubSource | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.file is None) == (self.hub is None):
            raise ValueError("set either file or hub")
        return self


class BaselineSettings(Settings):
    method: Literal["rejection", "ppo", "grpo"]
    tokens: PositiveInt  # to sample in all
    sampling: dict[str, Any] = {}  # search settings, such as temperature and max_tokens

    # PPO and GRPO
    problems: PositiveInt = 16  # a batch of experience
    samples: int = Field(8, ge=2)  # a problem
    batch_size: PositiveInt = 32  # rollouts a forward pass
    optimiser: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = Field(1e-6, gt=0)  # falls to 0 with the tokens left
    kl: float = Field(0.02, ge=0)
    clip: float = Field(0.2, gt=0)

    # PPO
    passes: PositiveInt = 2  # over a batch of experience
    critic: str | None = None  # a verifier to start from; None: the policy with a new head
    critic_learning_rate: float | None = Field(None, gt=0)
    discount: float = Field(1.0, gt=0, le=1)
    gae_lambda: float = Field(0.95, ge=0, le=1)
