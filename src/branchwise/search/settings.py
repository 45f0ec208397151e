"""Every setting of a search. docs/search.md says which method reads which."""

from typing import Literal

from pydantic import Field, PositiveInt

from branchwise.settings import Settings


class SearchSettings(Settings):
    method: str = "beam"
    n: PositiveInt | None = None  # solutions wanted; None: the method's own number
    budget: PositiveInt | None = None  # sampled tokens a problem
    rounds: PositiveInt | None = None  # most iterations; None: the method's own number

    # The shape of the tree
    node: Literal["step", "token"] | PositiveInt = "step"
    beam: PositiveInt = 4
    width: PositiveInt = 4
    root_width: PositiveInt | None = None
    depth: PositiveInt | None = None  # most steps in a path
    step_tokens: PositiveInt = 128
    max_tokens: PositiveInt = 512  # most tokens in a solution
    finish_at_limit: bool = False  # a path of max_tokens counts as a whole answer
    trees: Literal["shared", "cleared", "separate"] = "shared"

    # Sampling
    temperature: float = Field(1.0, ge=0)
    top_k: PositiveInt | None = None
    top_p: float = Field(1.0, gt=0, le=1)

    # The three parts that an algorithm is handed
    merge: Literal["none", "exact", "edit", "embedding", "kmeans"] = "exact"
    merge_distance: float = Field(0.15, ge=0)
    merge_clusters: PositiveInt = 4
    merge_value: Literal["max", "mean", "min"] = "max"
    select: Literal["value", "thompson", "ucb", "top1"] = "value"
    thompson_tries: PositiveInt = 20
    confidence: float = Field(1.0, ge=0)  # standard deviations in an upper or lower bound
    aggregate: Literal["majority", "best", "weighted", "lcb", "top1"] | None = None
    normalise: Literal["range", "minmax"] = "range"
    path_score: Literal["last", "min", "product", "mean"] = "last"

    # TS-LLM's MCTS and depth-first search
    simulations: PositiveInt = 5
    leaves: PositiveInt = 1  # simulations in flight together
    c_base: float = Field(19652, gt=0)
    c_init: float = Field(3.0, ge=0)
    move_temperature: float | None = Field(None, ge=0)
    noise: float | None = Field(None, ge=0, le=1)
    noise_alpha: float = Field(0.3, gt=0)
    prune_ratio: float = Field(0.7, ge=0, lt=1)
    prune_value: float | None = None

    # Fetch's MCTS and LiteSearch, and REBASE
    c_uct: float = Field(0.6, ge=0)
    rollouts: PositiveInt = 2
    min_rounds: int = Field(40, ge=0)
    expected_accuracy: float = Field(0.95, gt=0, lt=1)
    rebase_temperature: float = Field(0.2, gt=0)

    @property
    def needs_uncertainty(self) -> bool:
        return self.select != "value" or self.aggregate in ("lcb", "top1")

    @property
    def needs_embedder(self) -> bool:
        return self.merge in ("embedding", "kmeans")
