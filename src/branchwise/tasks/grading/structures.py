"""Answers that are JSON, compared as values and marked field by field."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from branchwise.tasks.grading.extraction import without_thinking
from branchwise.tasks.grading.grader import Grader, Reward
from branchwise.tasks.problem import Problem

_OPENING = re.compile(r"[{\[]")
MOST_TRIED = 200  # openings; each that fails costs a pass over the text

Fields = dict[tuple[str | int, ...], Hashable]  # the plain values, by their path


def _refuse(constant: str) -> None:
    raise json.JSONDecodeError("not JSON", constant, 0)


_DECODER = json.JSONDecoder(parse_constant=_refuse)


class JsonGrader(Grader):
    """The order of keys, the spacing and the spelling of numbers do not count."""

    def extract(self, solution: str) -> str | None:
        """A reply that is all JSON, or else its last object, or else its last list."""
        for text in (solution, reply := without_thinking(solution)):
            if fields_of(text):
                return spelled(_DECODER.decode(text))
        found = sorted(values_in(reply), key=lambda value: isinstance(value, dict))
        return spelled(found[-1]) if found else None

    def stated(self, solution: str) -> str | None:
        return self.extract(solution)

    def understands(self, gold: str) -> bool:
        return bool(fields_of(gold))

    def equivalent(self, gold: str, answer: str) -> bool:
        return _share(gold, answer) == 1

    def vote_key(self, answer: str) -> Hashable | None:
        return frozenset(fields_of(answer).items()) or None

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> Sequence[Reward]:
        def marks(problem: Problem, solution: str) -> float:
            answer = self.extract(solution) or ""
            return max(_share(str(gold), answer) for gold in (problem.gold, *problem.accepted))

        work = zip(problems, solutions, verdicts, strict=True)
        return [marks(p, solution) if verdict == 0 else verdict for p, solution, verdict in work]


def _share(gold: str, answer: str) -> float:
    """Of the fields that either has, those on which they agree."""
    wanted, given = fields_of(gold), fields_of(answer)
    return len(wanted.items() & given.items()) / max(len(wanted | given), 1)


def fields_of(text: str) -> Fields:
    """Empty if the text is not JSON."""
    try:
        unseen: list[tuple[tuple[str | int, ...], Any]] = [((), _DECODER.decode(text))]
    except (ValueError, RecursionError):
        return {}
    fields: Fields = {}
    while unseen:
        path, value = unseen.pop()
        if value and isinstance(value, dict | list):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            unseen += [((*path, key), part) for key, part in parts]
        else:  # to Python, True is 1
            fields[path] = value if type(value) in (int, float) else json.dumps(value)
    return fields


def values_in(text: str) -> Iterator[Any]:
    """The objects and lists in a text, without those inside another."""
    end = 0
    for _ in range(MOST_TRIED):
        if not (opening := _OPENING.search(text, end)):
            return
        try:
            value, end = _DECODER.raw_decode(text, opening.start())
            yield value
        except (ValueError, RecursionError) as error:
            end = max(getattr(error, "pos", 0), opening.end())


def spelled(value: Any) -> str:
    """Half of a surrogate pair stays an escape."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()
