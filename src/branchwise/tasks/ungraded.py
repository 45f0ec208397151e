"""A solution that could not be graded is neither right nor wrong."""

from collections import Counter

from branchwise.errors import InputError
from branchwise.progress import notice

RARE = 0.02  # the default of `task.most_ungraded`
CRASHES = (Exception, SystemExit)  # a grader may run code that exits
ALWAYS_TOLERATED = 2  # so that one mishap does not stop a small run


class Ungraded(Exception):
    """Why there is no verdict. A grader raises it, or gives it in place of one reward."""

    @classmethod
    def of(cls, error: BaseException) -> "Ungraded":
        if isinstance(error, Ungraded):
            return error
        return cls(f"the grader raised {type(error).__name__}: {error!s:.200}")


class NoGold(Ungraded):
    """The problem has nothing to judge by, which is no failure of the grader."""

    def __init__(self, reason: str = "there is no gold answer to grade against") -> None:
        super().__init__(reason)


class UngradedCount:
    """The ungraded among a run's `total` solutions or problems."""

    def __init__(self, total: int, most: float, unit: str = "solutions") -> None:
        self.total, self.most, self.unit = total, most, unit
        self.reasons: Counter[str] = Counter()

    def add(self, reason: str | None) -> None:
        if reason:
            self.reasons[reason] += 1

    def __len__(self) -> int:
        return self.reasons.total()

    def __str__(self) -> str:
        ((reason, count),) = self.reasons.most_common(1)
        because = "because" if count == len(self) else "mostly because"
        return f"{len(self)} of {self.total} {self.unit} are ungraded, {because} {reason}"

    @property
    def are_too_many(self) -> bool:
        """If they are more than rare, the others are no fair sample."""
        return len(self) > max(self.most * self.total, min(ALWAYS_TOLERATED, self.total // 2))

    def settle(self) -> None:
        """Stop if they are too many, and else say that they are left out."""
        if self.are_too_many:
            raise InputError(
                f"{self}. Mend that and run again, or raise task.most_ungraded above {self.most:g}"
            )
        if len(self):
            notice(f"{self}. They count as neither right nor wrong")
