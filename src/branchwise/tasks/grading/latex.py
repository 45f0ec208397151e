"""Answers in LaTeX. Plain cases are settled here, and the rest by math-verify."""

import re
from collections.abc import Hashable, Sequence

from branchwise.tasks.grading import numbers
from branchwise.tasks.grading.extraction import MAX_ANSWER_CHARS
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.grading.sets import as_intervals
from branchwise.tasks.grading.symbolic import symbolically_equal
from branchwise.tasks.problem import Problem

_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_TEXT = re.compile(r"\\(?:text|textbf|textrm|mathrm|mbox)\s*\{([^{}]*)\}")
_PROSE = re.compile(r"(?<![\\{a-zA-Z])(?!sqrt|sin|cos|tan|log|exp)[a-zA-Z]{3,}")
_INEQUALITY = re.compile(r"[<>≤≥]|\\[lg](?:eq?|t)(?![a-z])")
_REMARK = re.compile(
    r"(?:in)?correct|right|wrong|unique|valid|verified|consistent|reasonable|below"
)


class _InProse(numbers.NumberGrader):
    decimal_commas = False


class LatexGrader(Grader):
    def read(self, text: str, boxed: bool) -> str | None:
        if boxed:
            return text
        sentence = re.split(r"(?<=\.)\s+(?=[A-Z])", text.replace("**", ""))[0].rstrip(" .")
        if formulas := _formulas(sentence):
            listed = not re.sub(r"\b(?:and|or)\b|[,\s]", "", _FORMULA.sub("", sentence))
            is_union = " or " in sentence and all(map(_INEQUALITY.search, formulas))
            return (" or " if is_union else ", ").join(formulas) if listed else formulas[0]
        if not _PROSE.search(sentence) or as_intervals(sentence) != sentence:
            return sentence or None
        if number := _InProse().read(sentence, boxed=False):
            return number
        return sentence if len(sentence.split()) <= 2 and not _REMARK.search(sentence) else None

    def stated(self, solution: str) -> str | None:
        # "\boxed{2} and \boxed{7}" is one answer with two parts.
        solution = re.sub(r"([<>][^{}]*)\}\$? or \$?\\boxed\{", r"\1 or ", solution)
        return super().stated(re.sub(r"\}\$?(?:,| and|, and) \$?\\boxed\{", ", ", solution))

    def implied(self, solution: str) -> str | None:
        last_line = solution[-MAX_ANSWER_CHARS:].strip().rpartition("\n")[2]
        if formulas := _formulas(last_line):
            return formulas[-1].rpartition("=")[2].strip()
        if last_line and not _PROSE.search(last_line) and "=" not in last_line:
            return self.read(last_line, boxed=False)
        return _InProse().implied(solution)

    def equivalent(self, gold: str, answer: str) -> bool:
        if _spelling(gold) == _spelling(answer):
            return True
        same = numbers.same_number(_without_unit(gold), _without_unit(answer))
        if same is None:
            return symbolically_equal(*(_as_latex(as_intervals(one)) for one in (gold, answer)))
        return same

    def vote_key(self, answer: str) -> Hashable | None:
        return numbers.plain_number(answer)

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> list[float | None]:
        return numbers.in_the_golds_unit(problems, solutions, verdicts)


def _formulas(text: str) -> list[str]:
    return ["".join(groups).strip().rstrip(".,") for groups in _FORMULA.findall(text)]


def _spelling(answer: str) -> str:
    """The answer without what only changes how it is typeset."""
    answer = _TEXT.sub(r"\1", answer).replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
    answer = re.sub(r"(?<=\d)\s+(?=\d)", "_", answer)  # "1 1/2" is not "11/2"
    answer = re.sub(r"\\(?:left|right|displaystyle)\b|\\[,;!$]|\\ |[\s$]", "", answer).rstrip(".")
    if re.fullmatch(r"\(?[A-Z]\)?", answer):
        return answer.strip("()")
    return answer.casefold() if re.fullmatch(r"[A-Za-z]{3,}", answer) else answer


def _without_unit(answer: str) -> str:
    unit = r"(?<=[\d}])(?:\\[,; ]|[\s~])*+\\(?:text|mathrm|mbox)\s*\{[^{}\d]{2,}\}(?:\^\{?\d\}?)?$"
    return re.sub(rf"{unit}|(?<=\d) \([a-z ]{{3,}}\)$", "", answer)


def _as_latex(answer: str) -> str:
    answer = re.sub(r"(?<=\d)e([-+]?\d+)", r" \\times 10^{\1}", answer)
    answer = re.sub(r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}", answer)
    answer = re.sub(r"(\\sqrt\[\w+\]) ?(\w)", r"\1{\2}", answer)
    answer = re.sub(r"√\(?([\d.]+|\w)\)?", r"\\sqrt{\1}", answer)
    answer = re.sub(r"(?<![\\a-zA-Z])pi\b|π", r"\\pi ", answer)
    return re.sub(r"(?<!\\)\$", "", answer).replace("−", "-").replace("∞", "\\infty ")
