"""Every setting of a search. Each method declares which of them it reads."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from branchwise.search.declaration import METHODS, declared
from branchwise.settings import Settings, unknown

# How a policy is sampled, whatever the method.
SAMPLING_KEYS = {"temperature", "top_k", "top_p", "max_tokens", "finish_at_limit"}
SAMPLING_KEYS |= {"thinking_budget", "least_thinking"}
SCORED_AGGREGATIONS = ("best", "weighted", "lcb", "top1")


class SearchSettings(Settings):
    method: str = "beam"
    """A built-in search method, or your own as `module:name`."""
    options: dict[str, Any] = {}
    """The options that your own method declares. Each may also be set like any other key."""
    n: PositiveInt | None = None
    """The number of solutions wanted. Each method has a number of its own."""
    budget: PositiveInt | None = None
    """The most tokens sampled per problem. It is never exceeded."""
    file_budget: PositiveInt | None = None
    """For `sample`, the most tokens sampled for all problems together. They go to those whose
    vote is most in doubt."""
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
    normalise: Literal["range", "minmax", "odds"] = "range"
    """How a score becomes the weight of a vote: as a probability p, spread from 0 to 1 over the
    candidates, or as the odds p / (1 − p)."""
    sharpness: float = Field(1.0, gt=0, le=16)
    """The power to which weights are raised. The higher it is, the nearer the vote comes to
    `best`."""
    path_score: Literal["last", "min", "product", "mean"] = "last"
    """How a path's score follows from the scores of its steps."""

    calibration: tuple[float, float, float] | None = None
    """Gives each answer a `confidence`. `calibrate` fits these three weights."""

    # Stopping once the vote is settled
    early_stop: Literal["none", "beta", "window"] = "none"
    """The rule that ends a search once its vote is settled."""
    stop_confidence: float = Field(0.95, gt=0.5, lt=1)
    """For `beta`, the probability needed that the leading answer would stay ahead."""
    wave: PositiveInt = 2
    """For `beta`, the number of solutions drawn between two looks at the vote."""
    window: int = Field(5, ge=2)
    """For `window`, the number of solutions in a row that have to agree."""

    # TS-LLM's MCTS and depth-first search
    simulations: PositiveInt = 5
    """The number of simulations per move."""
    leaves: PositiveInt = 1
    """The number of simulations in flight together. More fill the batches of a single question."""
    c_base: float = Field(19652, gt=0)
    """The base of PUCT's exploration weight."""
    c_init: float = Field(3.0, ge=0)
    """The initial exploration weight of PUCT."""
    reward_span: float | None = Field(None, gt=0)
    """The width of the range of rewards that `c_init` and `c_uct` are meant for, such as 2 for
    TS-LLM's −1 and 1. Unset, it is that of the workspace's `reward.range` if a reward model
    judges, and else that of the verifier's scores."""
    move_temperature: float | None = Field(None, ge=0)
    """The temperature at which a move is drawn from the visit counts. Unset, it is 0, or 1 if `n`
    is above 1."""
    noise: float | None = Field(None, ge=0, le=1)
    """The share of Dirichlet noise in the root's priors. Unset, it is 0, or 0.25 if `n` is above
    1."""
    noise_alpha: float = Field(0.3, gt=0)
    """The concentration of that noise."""
    prune_ratio: float = Field(0.7, ge=0, lt=1)
    """The share of each node's children that is dropped."""
    prune_value: float | None = None
    """The least value that a child needs to be kept."""

    # Fetch's MCTS and LiteSearch, and REBASE
    c_uct: float = Field(0.6, ge=0)
    """The exploration weight of UCT."""
    rollouts: PositiveInt = 2
    """The number of rollouts that value a leaf."""
    min_rounds: int = Field(40, ge=0)
    """The least number of iterations."""
    expected_accuracy: float = Field(0.95, gt=0, lt=1)
    """The wanted chance that one of a node's children succeeds."""
    rebase_temperature: float = Field(0.2, gt=0)
    """The temperature of the softmax that divides a level's samples."""

    # Particle filtering and DeepConf
    entropic: bool = False
    """Whether to soften the weights early on, if a few particles would take over."""
    warm_up: PositiveInt = 16
    """The number of traces that set the bar. Later ones are drawn in waves of this size too."""
    keep_share: float = Field(0.9, gt=0, le=1)
    """The share of the warm-up's traces that the bar lets pass. The paper uses 0.9 and 0.1."""

    # Widening
    fading: float = Field(0.7, gt=0, lt=1)
    """What is left of a node's promise each time that it has been expanded."""
    good_enough: float = Field(0.8, ge=0, le=1)
    """The search ends when `n` solutions, by default one, have this score."""

    @classmethod
    def gathered(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """The method's own options are checked, and go under `options`."""
        name = values.get("method")
        own = isinstance(name, str) and (":" in name or name in METHODS) and declared(name).options
        if not own or not isinstance(values.get("options", {}), Mapping):
            return values
        loose = {key: values[key] for key in own.model_fields if key in values}
        if taken := own.model_fields.keys() & cls.model_fields:
            raise ValueError(f"{name} cannot have an option {min(taken)}, as that is a setting")
        options = {**values.get("options", {}), **loose}
        if stray := options.keys() - own.model_fields:
            raise ValueError(unknown(f"option of {name}", min(stray), own.model_fields))
        checked = own.model_validate(options).model_dump(mode="json", exclude_unset=True)
        return {key: values[key] for key in values if key not in loose} | {"options": checked}

    @field_validator("aggregate")
    @classmethod
    def _known_aggregation(cls, name: str | None) -> str | None:
        if name and ":" not in name and name not in (known := ("majority", *SCORED_AGGREGATIONS)):
            raise ValueError(unknown("aggregation", name, known))
        return name

    @model_validator(mode="after")
    def _check_thinking(self) -> Self:
        if self.limits_thinking and self.node == "token":
            raise ValueError("thinking_budget and least_thinking do not work with node=token")
        if (self.least_thinking or 0) > (self.thinking_budget or math.inf):
            raise ValueError("least_thinking must not exceed thinking_budget")
        return self

    @property
    def limits_thinking(self) -> bool:
        return bool(self.thinking_budget or self.least_thinking)

    @property
    def needs_uncertainty(self) -> bool:
        return self.select != "value" or self.aggregate in ("lcb", "top1")

    @property
    def needs_embedder(self) -> bool:
        return self.merge in ("embedding", "kmeans")
