"""What a user may want of a threshold."""

from typing import Self

from pydantic import Field, model_validator

from branchwise.errors import InputError
from branchwise.search.settings import SearchSettings
from branchwise.settings import Settings


class Goal(Settings):
    wanted_accuracy: float | None = Field(None, gt=0, le=1)
    """The share of the problems to solve. The threshold of `escalate`, or else of `thinking_exit`
    or `early_stop`, is fitted on validation to reach it cheaply."""
    wanted_loss: float | None = Field(None, gt=0, lt=1)
    """The same for the accuracy that may be lost, against never stopping early."""
    wanted_cost: float | None = Field(None, gt=0)
    """The same for the most that a problem may cost on average: in sampled tokens, or in money if
    there is a `price`."""

    @property
    def wanted(self) -> dict[str, float]:
        return self.model_dump(include={*Goal.model_fields}, exclude_none=True)

    def check_goal(self, search: SearchSettings, escalates: bool) -> None:
        """That the search has a threshold which can be fitted to this goal."""
        is_single = search.method == "greedy" or (search.traits.independent and search.n == 1)
        if not (escalates or search.exits_thinking or search.early_stop == "beta"):
            raise InputError(
                "a goal needs a threshold to fit: set escalate, thinking_exit or early_stop: beta"
            )
        if search.exits_thinking and not (escalates or is_single):
            raise InputError(
                "thinking_exit is fitted on single solutions, so set method: greedy or n: 1; a "
                "vote can then take the exit_confidence that this gives"
            )
        if self.wanted_accuracy and search.least_confidence:
            raise InputError("wanted_accuracy does not go with least_confidence, which lowers it")

    @model_validator(mode="after")
    def _one_at_most(self) -> Self:
        if len(self.wanted) > 1:
            raise ValueError(f"{' and '.join(self.wanted)} do not go together; name one goal")
        return self
