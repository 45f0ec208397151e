"""Settings of the stages that make training data."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from branchwise.settings import Settings


class RewardSettings(Settings):
    """For a task whose answers cannot be checked."""

    model: str | None = None  # an entry of `reward_models`, or any sequence classifier
    range: tuple[float, float] = (-5.0, 5.0)  # the rewards that become the labels 0 and 1
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.range[0] >= self.range[1]:
            raise ValueError("range goes from low to high")
        return self


class CollectSettings(Settings):
    search: dict[str, Any] = {}
    problems: PositiveInt | None = None  # most training problems searched, drawn anew each round
    paths: Literal["returned", "finished"] = "finished"  # the method's own, or all in its tree


class RolloutSettings(Settings):
    samples: PositiveInt = 16  # a problem and checkpoint
    keep: PositiveInt | None = None  # most distinct ones of those
    validation_samples: PositiveInt = 8  # from the final policy, for the verifiers' diagnostics
    sampling: dict[str, Any] = {}  # search settings, such as temperature, max_tokens and batch


class StepLabelSettings(Settings):
    file: str | None = None  # existing labels under data/raw, in place of rollouts
    per_problem: PositiveInt = 4  # solutions whose steps are labelled
    completions: PositiveInt = 8  # from each step
    rule: Literal["soft", "hard"] = "soft"  # the share that end right, or whether any does
    sampling: dict[str, Any] = {}


class PairSettings(Settings):
    route: Literal["consistency", "prompting"] = "consistency"
    problems: PositiveInt | None = None  # most training problems searched
    per_expansion: PositiveInt = 8  # most pairs from one set of siblings
    search: dict[str, Any] = {"method": "tree-sample", "n": 2}  # where the siblings come from
    # Consistency (Fetch, equation 4 and appendix A)
    continuations: PositiveInt = 1  # K, from each of the two steps
    horizon: Literal["step", "solution"] = "step"
    same_below: float = Field(0.02, ge=0)  # α
    different_above: float = Field(0.08, ge=0)  # β
    # Prompting
    judge: str | None = None  # a model; with judge_url, its name on that server
    judge_url: str | None = None  # an OpenAI-compatible server; the key is OPENAI_API_KEY

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.same_below > self.different_above:
            raise ValueError("same_below must not exceed different_above")
        if (self.route == "prompting") != (self.judge is not None):
            raise ValueError("route: prompting and judge go together")
        return self
