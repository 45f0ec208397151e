"""Settings of the training stages."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from branchwise.models.cards import POOLINGS, Layers, Pooling, Uncertainty, VerifierKind
from branchwise.settings import Pattern, Settings
from branchwise.tasks.reading import HubSource

PROBE_RANKING = 0.3


class Lora(Settings):
    rank: PositiveInt = 16
    """The adapter's rank."""
    alpha: float = Field(32, gt=0)
    """The adapter's scale."""
    top_layers: PositiveInt | None = None
    """The number of layers adapted, from the last one down. Those below need no backward pass."""


class Optimisation(Settings):
    epochs: float = Field(1, ge=0)
    """The number of passes over the data."""
    steps: PositiveInt | None = None
    """The number of updates. If set, it replaces `epochs`."""
    batch_size: PositiveInt = 16
    """The number of examples per forward pass, over all processes."""
    accumulation: PositiveInt = 1
    """The number of batches per update."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """The optimiser. `muon` is much better for small models that are trained from scratch."""
    learning_rate: float | None = Field(None, gt=0)
    """The highest learning rate. Unset, it is 2e-5 for whole weights. For an adapter it is 0.001
    on a model that is up to 1,000 wide, and less on a wider one."""
    schedule: Literal["cosine", "linear", "constant", "trapezoid"] = "cosine"
    """How the learning rate falls."""
    warmup: float = Field(0.03, ge=0, lt=1)
    """The share of the updates over which the learning rate rises."""
    weight_decay: float = Field(0, ge=0)
    """The weight decay."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of training. `auto` is bfloat16 where the hardware has it. Under a policy's
    adapter, it also has the frozen weights in int8 where sampling has."""
    weights: Literal["float32", "bfloat16"] = "float32"
    """The precision in which the weights are held. `bfloat16` suits the frozen base of an adapter,
    which itself stays in float32. Without an adapter, it loses small updates."""
    gradient_checkpointing: bool = False
    """Whether to save memory by computing activations twice."""


class BaseSettings(Optimisation):
    model: str | None = None
    """A Hugging Face id or a folder."""
    config: dict[str, Any] | None = None
    """In place of `model`, a transformers configuration with a `model_type`, to train from
    scratch."""
    trust_remote_code: bool = False
    """Whether that model's own code may run, in all stages."""
    copy_weights: bool = False
    """Whether a Hub model's weights are copied into the workspace, so that `dvc push` sends them.
    Otherwise the workspace links to them at one revision, and a clone gets them from the Hub."""
    vocabulary: PositiveInt = 2048
    """The most tokens of the tokenizer that is trained with such a model."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.model is None) == (self.config is None):
            raise ValueError("set either model, or config to train one from nothing")
        if self.config is not None and "model_type" not in self.config:
            raise ValueError("config needs a model_type, such as llama or gpt2")
        return self


class SftSettings(Optimisation):
    lora: Lora | None = None
    """Trains an adapter in place of all weights."""
    checkpoints: PositiveInt = 3
    """The number of evenly spaced checkpoints. The last is the policy, and rollouts come from
    all."""
    per_problem: PositiveInt | None = None
    """The most worked solutions per problem."""
    replay: int = Field(0, ge=0)
    """The number of practice examples mixed in."""


class ValueTraining(Optimisation):
    """What a whole verifier and a head on a frozen one have in common."""

    seed: int = 0
    """Added to the workspace's seed, so that the members of an ensemble differ."""
    head_learning_rate: float | None = Field(None, gt=0)
    """The head's learning rate, if it differs from `learning_rate`."""
    td_lambda: float = Field(1, ge=0, le=1)
    """Below 1, steps learn from TD(λ) targets in place of the outcome alone."""
    td_warmup: int | None = Field(None, ge=0)
    """The number of updates over which TD targets replace outcomes. Unset, it is a fifth of all,
    and at most 768."""
    uncertainty: Uncertainty | None = None
    """Adds UVM's uncertainty head."""
    per_problem: PositiveInt | None = None
    """The most rollouts per problem."""
    last_checkpoint: bool = False
    """Whether to learn only from the final policy's rollouts (TS-LLM's "pure" data)."""
    exclude: Pattern | None = None
    """A regular expression for questions that are never trained on, to study a shift."""
    random_tokens: bool = False
    """Whether to train on random tokens with the same labels (UVM's RTN)."""


class VerifierSettings(ValueTraining):
    kind: VerifierKind = "value"
    """Where it learns: after every step, at every token, at the end, or from step labels."""
    backbone: Literal["own", "policy"] = "own"
    """`own` fine-tunes a copy of the model, and `policy` makes a probe."""
    ranking: float | None = Field(None, ge=0)
    """The weight of a loss on pairs of a right and a wrong solution of one problem. It needs
    cross-entropy. Unset, it is 0.3 for a probe and 0 otherwise."""

    # With a backbone of its own
    loss: Literal["squared", "cross-entropy"] = "squared"
    """The loss of a fine-tuned verifier."""
    checkpoints: PositiveInt = 1
    """The number of evenly spaced checkpoints. The one that ranks best on validation is kept."""
    calibrate: bool | None = None
    """Whether to fit the scores to the chance of being right, on validation. Unset, it is done
    after cross-entropy."""
    head_width: PositiveInt | None = None
    """Gives the head a hidden layer of this width, as in TS-LLM. Such a verifier cannot be
    exported."""
    start: Literal["policy", "base"] = "policy"
    """The model that a fine-tuned verifier starts from."""
    lora: Lora | None = None
    """Trains an adapter in place of all weights."""
    score_range: tuple[float, float] = (0.0, 1.0)
    """The targets for a wrong and for a right solution."""
    step_labels: str | None = None
    """The entry of `step_labels` that a `process` verifier learns from."""

    # A probe. Its layers and its penalty are chosen among these on validation.
    layers: Layers = "auto"
    """A probe's layers, counted from 1. `auto` is those at 5/8, 6/8 and 7/8 of the depth. Each is
    tried alone, and all together."""
    penalties: tuple[PositiveFloat, ...] = Field((10.0, 3.0, 1.0, 0.3, 0.1), min_length=1)
    """The penalties on a probe's weights that are tried."""
    pools: tuple[Pooling, ...] = Field(POOLINGS, min_length=1)
    """The ways in which a probe pools a path's hidden states."""

    @property
    def is_probe(self) -> bool:
        return self.backbone == "policy"

    @property
    def ranking_weight(self) -> float:
        return PROBE_RANKING * self.is_probe if self.ranking is None else self.ranking

    @property
    def unread(self) -> list[str]:
        """The keys that are set, and have no meaning for this backbone."""
        of_probes = {"layers", "penalties", "pools"}
        of_others = {*Optimisation.model_fields, "head_learning_rate", "td_warmup", "loss"}
        of_others |= {"checkpoints", "calibrate", "start", "lora", "random_tokens", "head_width"}
        return sorted(self.model_fields_set & (of_others if self.is_probe else of_probes))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ranking and not self.is_probe and self.loss == "squared":
            raise ValueError("ranking compares log-odds, so it needs loss: cross-entropy")
        if self.score_range[0] >= self.score_range[1]:
            raise ValueError("score_range goes from low to high")
        if (self.kind == "process") != (self.step_labels is not None):
            raise ValueError("kind: process and step_labels go together")
        if self.td_lambda < 1 and self.kind in ("outcome", "process"):
            raise ValueError(f"td_lambda has no meaning for kind: {self.kind}")
        return self


class HeadSettings(ValueTraining):
    verifier: str
    """The verifier whose backbone stays frozen under the new head."""
    uncertainty: Uncertainty = Uncertainty()
    """The shape of the head."""
    learning_rate: float = Field(1e-3, gt=0)
    """The highest learning rate."""


class EmbedderSettings(Optimisation):
    pairs: str
    """The entry of `pairs` to learn from."""
    model: str | None = None
    """An encoder to start from. Unset, it is the base model."""
    pooling: Literal["mean", "cls", "lasttoken"] | None = None
    """How its tokens become one vector; SimCSE has `cls`. Unset, a sentence-transformers model
    keeps its own, a causal model gets the last token, and any other the mean."""
    tested_on: str | None = None
    """A file under `data/raw` with the columns `a`, `b` and `label`, from 0 to 1. Its pairs take
    the place of held-out ones when the embedder is measured."""


class RewardModelSettings(Optimisation):
    model: str
    """The model to start from."""
    file: str | None = None
    """A file under `data/raw` with the columns `chosen` and `rejected`."""
    hub: HubSource | None = None
    """In place of `file`, a Hugging Face data set."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.file is None) == (self.hub is None):
            raise ValueError("set either file or hub")
        return self


class BaselineSettings(Settings):
    method: Literal["rejection", "unfiltered", "ppo", "grpo"]
    """Rejection sampling, PPO or GRPO. `unfiltered` is a control, which trains as rejection
    sampling does but on wrong samples too."""
    tokens: PositiveInt
    """The number of tokens to sample in all. GRPO turns it into updates by the rollouts' mean
    length."""
    sampling: dict[str, Any] = {}
    """Search settings, such as `temperature` and `max_tokens`."""

    steps: PositiveInt | None = None
    """For `rejection` and `unfiltered`, the number of updates, in place of `iteration.distil`'s."""
    keep: PositiveInt | None = None
    """For those two, the most solutions learned per problem, in place of `iteration.distil`'s."""
    most_problems: PositiveInt | None = None
    """For those two, the most training problems that share the tokens."""

    # PPO and GRPO
    problems: PositiveInt = 16
    """For PPO and GRPO, the number of problems in a batch of experience."""
    samples: int = Field(8, ge=2)
    """For PPO and GRPO, the number of samples per problem."""
    batch_size: PositiveInt = 32
    """The number of rollouts per forward pass, and for PPO per update."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """The optimiser."""
    learning_rate: float = Field(1e-6, gt=0)
    """The first learning rate. It falls linearly to 0."""
    kl: float = Field(0.02, ge=0)
    """The penalty for moving away from the first policy."""
    clip: float = Field(0.2, gt=0)
    """How far the ratio of probabilities may move from 1."""

    # PPO
    passes: PositiveInt = 2
    """For PPO, the number of passes over a batch of experience."""
    critic: str | None = None
    """For PPO, the verifier that the value model starts from. Unset, it is the policy with a new
    head."""
    critic_learning_rate: float | None = Field(None, gt=0)
    """The value model's learning rate, if it differs from `learning_rate`."""
    discount: float = Field(1.0, gt=0, le=1)
    """For PPO, the discount of later rewards."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """For PPO, the λ of generalised advantage estimation."""

    @property
    def distils(self) -> bool:
        """Whether it samples once, and then trains as a round does."""
        return self.method in ("rejection", "unfiltered")
