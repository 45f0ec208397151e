"""Answers from a closed set: a letter, or true and false."""

import re
import unicodedata

from branchwise.tasks.grading.grader import Grader

_OPTION = r"(?i:(?:option|choice|letter) )"
_LETTER = re.compile(
    # A lone lower-case letter counts; "a" or "I" that starts a phrase does not.
    rf"{_OPTION}?\(?(?:([A-Ja-j])(?=$|[).:,]|[\u0900-\ud7a3])"
    r"|([B-H])(?= )|([AI])(?= (?:because|since|as|-|\()))"
)
_FORMULA = re.compile(r" ?(?:[=+^<>]|\\(?:times|cdot|approx))")  # E = hf names no option
_HEDGE = re.compile(r"\)?(?:,| or| and|/) ?\(?[A-J]\)?(?:$|[.,])")


class ChoiceGrader(Grader):
    """Multiple choice, with options lettered A to J."""

    def read(self, text: str, boxed: bool) -> str | None:
        text = re.sub(r"\\(?:text|textbf|mathrm)|[*$`{}]|\\[()]", "", text).strip()
        letter = _LETTER.match(unicodedata.normalize("NFKC", text).replace("。", "."))
        if letter is None or (boxed and _FORMULA.match(letter.string, letter.end())):
            return None
        hedge = _HEDGE.match(letter.string, letter.end())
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
            short = re.match(r"\W*(yes|no)(?:\W*$|[.,!:;])", re.sub(r"\\text\w*", "", text.lower()))
            return {"yes": "true", "no": "false"}[short[1]] if short else None
        return "true" if (verdict[2] == "true") != bool(verdict[1]) else "false"

    def implied(self, solution: str) -> str | None:
        return self.read(solution.strip().rpartition("\n")[2], boxed=False)

    def equivalent(self, gold: str, answer: str) -> bool:
        plain = gold.strip(" .").lower()
        return super().equivalent({"yes": "true", "no": "false"}.get(plain, gold), answer)

    def understands(self, gold: str) -> bool:
        return self.equivalent(gold, "true") or self.equivalent(gold, "false")
