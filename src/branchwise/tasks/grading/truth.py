"""Answers that are true or false, or yes or no."""

import re

from branchwise.tasks.grading.grader import Grader

_MEANINGS = {"yes": "true", "no": "false", "true": "true", "false": "false"}
_LEADING = re.compile(
    r"\W*(?:(?:so|therefore|thus|hence|verdict|conclusion)\W+)?"
    r"(?:(yes)\b(?! or |/| and no|\W+(?:let|i can|i will|sure))"
    r"|(no)\b(?!\W+(?:wait|let))(?=\W*$|[*_\"'}]*[.,!:;)]|[*_\"']* *[-—–(] |[*_\"']* *[—(]"
    r"|[*_\"']+ "
    r"| (?:because|since|as|it|he|she|they|this|that|the|there|i)\b)"
    r"|(true|false)\b(?=\W*$|[*_]*[.,!]))"
)
_TRAILING = re.compile(r"(?:[,?:!]|\bsay) \W{0,3}(yes|no)(?:\W*$|, )")
_INSIDE = re.compile(r"((?:not|n't) (?:be )?)?\b(true|false)\b(?! or)(?<!or false)")
_CONCLUDING = re.compile(
    r"\W*(?:so|therefore|thus|hence|in conclusion)\b.*\b(?:statement|claim|it) is"
)


class TruthGrader(Grader):
    def read(self, text: str, boxed: bool) -> str | None:
        """A stated yes or no counts, and not the words of its explanation."""
        text = _plain(text)
        if stated := _stated(text):
            return stated
        if (verdict := _INSIDE.search(text)) is None:
            return None
        return "true" if (verdict[2] == "true") != bool(verdict[1]) else "false"

    def implied(self, solution: str) -> str | None:
        lines = _plain(solution).strip().splitlines() or [""]
        opening = None if _CONCLUDING.match(lines[-1]) else _stated(lines[0])
        return _stated(lines[-1]) or opening or self.read(lines[-1], boxed=False)

    def equivalent(self, gold: str, answer: str) -> bool:
        return super().equivalent(_MEANINGS.get(gold.strip(" .").lower(), gold), answer)

    def understands(self, gold: str) -> bool:
        return self.equivalent(gold, "true") or self.equivalent(gold, "false")


def _plain(text: str) -> str:
    return re.sub(r"\\text\w*", "", text.lower())


def _stated(text: str) -> str | None:
    found = _LEADING.match(text) or _TRAILING.search(text)
    return _MEANINGS[found[found.lastindex or 0]] if found else None
