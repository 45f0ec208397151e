"""Settings of the stages that make training data."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from branchwise.models.cards import Layers
from branchwise.settings import Settings


class RewardSettings(Settings):
    """For a task whose answers cannot be checked."""

    model: str | None = None
    """An entry of `reward_models`, or any sequence classifier. The reward is its one logit, or the
    log-odds of its last label."""
    range: tuple[float, float] = (-5.0, 5.0)
    """The rewards that become the labels 0 and 1. Labels beyond them are clipped."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The reward model's precision."""
    trust_remote_code: bool = False
    """Whether the reward model's own code may run."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.range[0] >= self.range[1]:
            raise ValueError("range goes from low to high")
        return self


class CollectSettings(Settings):
    search: dict[str, Any] = {}
    """Search settings. Unset, it is `mcts-alpha` with `n: 4` and the first verifier."""
    problems: PositiveInt | None = None
    """The most training problems searched. They are drawn anew in each round."""
    enough: PositiveInt | None = None
    """A problem's search ends, or never begins, once all rounds together have found so many
    distinct right solutions. That leaves the tokens to the hard problems."""
    paths: Literal["returned", "finished"] = "finished"
    """Whether to keep only the solutions that the method returns, or all that are finished in its
    tree."""


class RolloutSettings(Settings):
    file: str | None = None
    """Samples under `data/raw` to learn from, in place of the policy's own. Those of test problems
    are left out. If none is of a validation problem, the policy samples these."""
    problems: PositiveInt | None = None
    """The most training problems sampled, and as many of the newest from feedback. Rounds still
    search them all."""
    samples: PositiveInt = 16
    """The number of solutions sampled per training problem and checkpoint. Duplicates are
    dropped."""
    branches: int = Field(0, ge=0)
    """The number of further solutions per problem, in pairs that go on from a step of an earlier
    one. They teach a verifier to compare siblings after the first step."""
    keep: PositiveInt | None = None
    """The most distinct solutions kept of those."""
    validation_samples: PositiveInt = 8
    """The number of solutions per validation problem. They come from the final policy, and serve to
    choose and diagnose verifiers."""
    sampling: dict[str, Any] = {}
    """Search settings, such as `temperature`, `max_tokens` and `batch`."""
    layers: Layers | None = None
    """The layers whose hidden states are stored for probes."""


class PoolSettings(Settings):
    samples: PositiveInt = 16
    """The number of samples per problem."""


class StepLabelSettings(Settings):
    file: str | None = None
    """Existing labels under `data/raw`, in place of rollouts."""
    problems: PositiveInt | None = None
    """The most training problems whose solutions are labelled."""
    per_problem: PositiveInt = 4
    """The number of solutions per problem whose steps are labelled."""
    completions: PositiveInt = 8
    """The number of rollouts from each step."""
    rule: Literal["soft", "hard", "first-error", "forced"] = "soft"
    """Whether a label is the share of those that end right, or whether any does. `first-error`
    bisects for the first step from which none does. `forced` samples thinking of its own, and
    labels whether an answer that is forced there is the one that the thinking ends in."""
    most_steps: PositiveInt = 32
    """The most labels per solution. In a longer one, neighbouring steps are joined."""
    sampling: dict[str, Any] = {}
    """Search settings for those rollouts."""


class PairSettings(Settings):
    route: Literal["consistency", "prompting"] = "consistency"
    """How pairs are labelled: by their effect on what follows, or by asking a model."""
    problems: PositiveInt | None = None
    """The most training problems searched."""
    per_expansion: PositiveInt = 8
    """The most pairs taken from one set of siblings."""
    search: dict[str, Any] = {"method": "tree-sample", "n": 2}
    """Search settings, for the search that the siblings come from."""
    # Consistency (Fetch, equation 4 and appendix A)
    continuations: PositiveInt = 1
    """For `consistency`, the number of continuations sampled after each step (Fetch's K)."""
    horizon: Literal["step", "solution"] = "step"
    """For `consistency`, how far a continuation goes."""
    same_below: float = Field(0.02, ge=0)
    """Steps are the same if swapping them changes the continuations' probability by less (Fetch's
    α)."""
    different_above: float = Field(0.08, ge=0)
    """Steps differ if the change is larger (Fetch's β). Pairs in between are dropped."""
    # Prompting
    judge: str | None = None
    """For `prompting`, the model that is asked."""
    judge_url: str | None = None
    """An OpenAI-compatible server that has `judge`. It needs the `remote` extra."""
    judge_key_variable: str | None = None
    """The environment variable that holds that server's key. It is like `api_key_variable`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.same_below > self.different_above:
            raise ValueError("same_below must not exceed different_above")
        if (self.route == "prompting") != (self.judge is not None):
            raise ValueError("route: prompting and judge go together")
        return self
