"""What copies of one question share, and what near-duplicates do."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

# A capitalised word is a name, or opens a sentence and says little.
_NAME_OR_NUMBER = re.compile(r"\b[A-Z][a-z]+\b|\d+(?:[.,]\d+)*")
_PRONOUNS = {"he", "she", "his", "her", "him", "s"}  # they change with the name
LEAST_WORDS = 5  # a shorter pattern, such as "what is", would join unrelated questions
LEAST_OF_A_TEMPLATE = 20  # questions

Grouping = Literal["question", "pattern"]


@functools.lru_cache(maxsize=64)  # a question's rows come together
def identity(question: str) -> str:
    """What two copies of one question share."""
    return " ".join(question.casefold().split())


def pattern(question: str) -> str:
    """What two questions share that differ only in their numbers, names and punctuation."""
    words = re.findall(r"\w+|[+*/=^<>]", _NAME_OR_NUMBER.sub(" ", question).casefold())
    words = [word for word in words if word not in _PRONOUNS]
    return " ".join(words) if len(words) >= LEAST_WORDS else identity(question)


def _wording(pattern: str) -> str:
    """Sums of any length that are asked for in the same words have one wording."""
    return " ".join(re.findall(r"\w+", pattern))


class Keys:
    """Gives questions that count as one the same key."""

    def __init__(
        self,
        questions: Sequence[str],
        by: Grouping | None = None,
        is_wording: Callable[[str], bool] = lambda pattern: False,
    ) -> None:
        """Without `by`, a pattern that most `questions` share is only the task's wording too."""
        self._by, self._is_wording, self._template = by, is_wording, None
        if by is None and len(distinct := {*questions}) > LEAST_OF_A_TEMPLATE:
            ((commonest, count),) = Counter(_wording(pattern(one)) for one in distinct).most_common(
                1
            )
            self._template = (
                commonest if count > max(len(distinct) / 2, LEAST_OF_A_TEMPLATE) else None
            )

    def __call__(self, question: str) -> str:
        if self._by == "question" or _wording(own := pattern(question)) == self._template:
            return identity(question)
        return identity(question) if self._is_wording(own) else own


def groups_of(
    questions: Sequence[str], named: Sequence[str] = (), keys: Keys | None = None
) -> list[int]:
    """For each question, the position of the first one that shares its key or its `named` group."""
    keys, leaders = keys or Keys(questions), [*range(len(questions))]

    def leader(at: int) -> int:
        while leaders[at] != at:
            leaders[at] = leaders[leaders[at]]
            at = leaders[at]
        return at

    for labels in (map(keys, questions), named):
        first: dict[str, int] = {}
        for at, label in enumerate(labels):
            if label:
                earlier, later = sorted([leader(first.setdefault(label, at)), leader(at)])
                leaders[later] = earlier
    return [*map(leader, range(len(questions)))]
