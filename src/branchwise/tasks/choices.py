"""Answers from a closed set: a letter, or true and false."""

import re

from branchwise.tasks.grader import Grader

_OPTION = r"(?i:(?:option|choice|letter) )"
_LETTER = re.compile(
    # A lone lower-case letter counts; "a" or "I" that starts a phrase does not.
    rf"{_OPTION}?\(?(?:([A-Ja-j])(?=$|[).:,])|([B-H])(?= )|(A)(?= (?:because|since|as|-|\()))"
)
_HEDGE = re.compile(r"\)?(?:,| or| and|/) ?\(?[A-J]\)?(?:$|[.,])")


class ChoiceGrader(Grader):
    """Multiple choice, with options lettered A to J."""

    def read(self, text: str, boxed: bool) -> str | None:
        text = re.sub(r"\\(?:text|textbf|mathrm)|[*$`{}]|\\[()]", "", text).strip()
        letter = _LETTER.match(text)
        if letter is None:
            return None
        hedge = _HEDGE.match(text, letter.end())
        return text[: hedge.end()] if hedge else letter[letter.lastindex or 0].upper()

    def implied(self, solution: str) -> str | None:
        last_line = solution.strip().rpartition("\n")[2]
        named = re.findall(rf"(?:{_OPTION}|\(|\*\*)([A-J])\b", last_line)
        return named[-1] if named else self.read(last_line, boxed=False)

    def equivalent(self, gold: str, answer: str) -> bool:
        return (self.read(gold, boxed=False) or gold) == answer

    def understands(self, gold: str) -> bool:
        return len(self.read(gold, boxed=False) or "") == 1


class TruthGrader(Grader):
    def read(self, text: str, boxed: bool) -> str | None:
        verdict = re.search(r"\b(not )?(true|false)\b(?! or)(?<!or false)", text.lower())
        if verdict is None:
            return None
        return "true" if (verdict[2] == "true") != bool(verdict[1]) else "false"

    def implied(self, solution: str) -> str | None:
        return self.read(solution.strip().rpartition("\n")[2], boxed=False)

    def understands(self, gold: str) -> bool:
        return self.equivalent(gold, "true") or self.equivalent(gold, "false")
