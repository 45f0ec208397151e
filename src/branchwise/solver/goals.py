"""What a user may want of a threshold."""

from typing import Self

from pydantic import Field, model_validator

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

    @model_validator(mode="after")
    def _one_at_most(self) -> Self:
        if len(self.wanted) > 1:
            raise ValueError(f"{' and '.join(self.wanted)} do not go together; name one goal")
        return self
