"""The settings that the tree and the vote read, whatever the method."""

import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from branchwise.json_schemas import grammar_of
from branchwise.settings import Settings, unknown

# How a policy is sampled, whatever the method.
SAMPLING_KEYS = {"temperature", "top_k", "top_p", "max_tokens", "finish_at_limit"}
THINKING_KEYS = {"thinking_budget", "least_thinking", "thinking_exit", "exit_confidence"}
THINKING_KEYS |= {"exit_agreeing", "exit_every"}
SAMPLING_KEYS |= {*THINKING_KEYS, "json_schema"}
# What a goal fits, and a reasoning effort may change.
THRESHOLD_KEYS = {"escalate_below", "exit_every", "exit_confidence"}
THRESHOLD_KEYS |= {"early_stop", "stop_confidence"}
Effort = Literal["minimal", "low", "medium", "high", "max"]
SCORED_AGGREGATIONS = ("best", "weighted", "lcb", "top1")


class TreeSettings(Settings):
    method: str = "beam"
    """A built-in search method, or your own as `module:name`."""
    options: dict[str, Any] = {}
    """The options that your own method declares. Each may also be set like any other key."""
    n: PositiveInt | None = None
    """The number of solutions wanted. Each method has a number of its own."""
    budget: PositiveInt | None = None
    """The most tokens sampled per problem. It is never exceeded."""
    rounds: PositiveInt | None = None
    """The most iterations. Unset, it is 50 for `best-first` and `litesearch`, 200 for
    `widening`, 400 for `mcts-simulate`, and 1,000 for the rest."""

    # The shape of the tree
    node: Literal["step", "token"] | PositiveInt = "step"
    """What a node holds: one step, one of the likeliest tokens, or this many tokens."""
    beam: PositiveInt = 4
    """The number of paths kept at each level."""
    width: PositiveInt = 4
    """The number of children sampled per node."""
    root_width: PositiveInt | None = None
    """The number of first steps sampled, if it differs from `width`."""
    depth: PositiveInt | None = None
    """The most steps in a path that is expanded. Whole samples end only at `max_tokens`."""
    step_tokens: PositiveInt = 128
    """The most tokens in a node. A longer step continues in the node below."""
    max_tokens: PositiveInt = 512
    """The most tokens in a solution."""
    finish_at_limit: bool = False
    """Whether a path of `max_tokens` tokens counts as a whole answer."""
    thinking_budget: PositiveInt | None = None
    """The most tokens of thinking. The thinking is then closed, so that the model answers."""
    least_thinking: PositiveInt | None = None
    """The fewest tokens of thinking. A model that stops sooner is given "Wait," to go on from."""
    thinking_exit: Literal["none", "agreement", "probe"] = "none"
    """The rule that ends the thinking once the answer is settled. `agreement` forces an answer now
    and then, and `probe` asks the verifier. Both also end a loop."""
    exit_confidence: float = Field(0.9, gt=0, le=1)
    """How sure that rule has to be. With 1 the thinking goes on, and every forced answer is
    recorded."""
    exit_agreeing: PositiveInt = 2
    """For `agreement`, the number of forced answers in a row that have to agree."""
    exit_every: PositiveInt = 64
    """The fewest tokens of thinking between two looks at it. Each look is at the end of a step."""
    trees: Literal["shared", "cleared", "separate"] = "shared"
    """Where `n` solutions come from: one tree, one tree whose statistics are cleared each time (for
    `mcts-alpha`), or `n` trees."""

    # Sampling
    temperature: float = Field(1.0, ge=0)
    """The sampling temperature."""
    top_k: PositiveInt | None = None
    """Sample only among this many of the likeliest tokens."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample only among the likeliest tokens that have this much probability together."""
    json_schema: str | None = None
    """A JSON Schema that the whole reply has to fit. A reply that does not has no answer. On torch
    and without thinking, only tokens that fit are sampled."""

    # The three parts that an algorithm is handed
    merge: Literal["none", "exact", "edit", "embedding", "kmeans"] = "exact"
    """Which sibling steps count as one: none, identical ones, or those that are close by edit
    distance, by embedding or by k-means on embeddings."""
    merge_distance: float = Field(0.15, ge=0)
    """The distance at which clustering stops, for `edit` and `embedding`. With the embedder
    `policy-states`, it is 0.005 unless you set it."""
    merge_clusters: PositiveInt = 4
    """The number of clusters, for `kmeans`."""
    merge_value: Literal["max", "mean", "min"] = "max"
    """How a merged node's value follows from its members' values."""
    select: Literal["value", "thompson", "ucb", "top1"] = "value"
    """Which candidates go on. All rules but `value` need a verifier with uncertainty."""
    thompson_tries: int = Field(20, ge=1, le=100_000)
    """How often Thompson sampling draws to find a candidate that is not yet taken."""
    confidence: float = Field(1.0, ge=0)
    """The number of standard deviations in the bounds of `ucb` and `lcb`."""
    aggregate: str | None = None
    """How the answer is chosen: `majority`, `best`, `weighted`, `lcb`, `top1`, or your own
    `module:function`. Unset, it is `weighted` with a verifier and `majority` without."""
    normalise: Literal["range", "minmax", "odds", "logit"] = "range"
    """How a score becomes the weight of a vote: as a probability p, spread from 0 to 1 over the
    candidates, as the odds p / (1 − p), or as the log-odds less those of `neutral`."""
    neutral: float = Field(0.2, gt=0, lt=1)
    """For `logit`, the score that counts for nothing. A solution below it votes against its own
    answer."""
    sharpness: float = Field(1.0, gt=0, le=16)
    """The power to which weights are raised. The higher it is, the nearer the vote comes to
    `best`."""
    path_score: Literal["last", "min", "product", "mean"] = "last"
    """How a path's score follows from the scores of its steps."""

    calibration: tuple[float, float, float] | None = None
    """Gives each answer a `confidence`. `calibrate` fits these three weights."""
    least_confidence: float = Field(0, ge=0, le=1)
    """An answer whose `confidence` is lower is withheld, and has the status `unsure`."""
    escalate_below: tuple[Annotated[float, Field(ge=0, le=1)], ...] = ()
    """For each tier of `escalate` but the last, the `confidence` below which a problem moves on.
    With 1, every problem does."""
    efforts: dict[Effort, dict[str, Any]] = {}
    """The thresholds that the server uses for each `reasoning_effort`. A goal fits them."""

    # Stopping once the vote is settled
    early_stop: Literal["none", "beta", "window"] = "none"
    """The rule that ends a search once its vote is settled."""
    stop_confidence: float | None = Field(None, gt=0.5, lt=1)
    """For `beta`, the probability needed that the leading answer would stay ahead. Unset, it is
    0.95, and in a weighted vote of `n` samples it falls from 0.9 to 0.5 as those are drawn."""
    wave: PositiveInt = 2
    """For `beta`, the number of solutions drawn between two looks at the vote."""
    window: int = Field(5, ge=2)
    """For `window`, the number of solutions in a row that have to agree."""

    @field_validator("aggregate")
    @classmethod
    def _known_aggregation(cls, name: str | None) -> str | None:
        if name and ":" not in name and name not in (known := ("majority", *SCORED_AGGREGATIONS)):
            raise ValueError(unknown("aggregation", name, known))
        return name

    @field_validator("json_schema", mode="before")
    @classmethod
    def _usable_schema(cls, schema: Any) -> Any:
        text = json.dumps(schema) if isinstance(schema, dict) else schema
        if isinstance(text, str):
            grammar_of(text)
        return text

    @field_validator("efforts")
    @classmethod
    def _only_thresholds(cls, efforts: dict[Effort, dict[str, Any]]) -> Any:
        if stray := {key for own in efforts.values() for key in own} - THRESHOLD_KEYS:
            raise ValueError(unknown("threshold", min(stray), THRESHOLD_KEYS))
        return efforts

    @model_validator(mode="after")
    def _check_thinking(self) -> Self:
        if self.limits_thinking and self.node == "token":
            raise ValueError("limits on thinking do not work with node=token")
        if (self.least_thinking or 0) > (self.thinking_budget or math.inf):
            raise ValueError("least_thinking must not exceed thinking_budget")
        return self

    @property
    def limits_thinking(self) -> bool:
        return bool(self.thinking_budget or self.least_thinking or self.exits_thinking)

    @property
    def exits_thinking(self) -> bool:
        return self.thinking_exit != "none"

    @property
    def needs_uncertainty(self) -> bool:
        return self.select != "value" or self.aggregate in ("lcb", "top1")

    @property
    def needs_embedder(self) -> bool:
        return self.merge in ("embedding", "kmeans")
