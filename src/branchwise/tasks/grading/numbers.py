"""Numeric answers, however they are spelled, compared as exact fractions."""

import functools
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from branchwise.tasks.grading.extraction import MAX_ANSWER_CHARS, reply_of
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.grading.units import unit_at
from branchwise.tasks.problem import Problem

UNANSWERABLE = "None"  # GSM-Plus's gold for a question that lacks a needed fact

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "萬": 10**4, "만": 10**4, "亿": 10**8, "億": 10**8, "억": 10**8}
_SCALE = "|".join(_SCALES)
_NUMBER = re.compile(
    r"(?P<sign>(?<![A-Za-z\d_)])-)?(?<![\d.])"
    rf"(?:(?:(?P<whole>\d+) )?(?P<over>{_DECIMAL}) ?/ ?(?P<under>-?{_DECIMAL})"
    rf"|(?P<decimal>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?)"
    rf"(?: ?(?P<scale>{_SCALE})(?![A-Za-z]))?"
)
_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
_RESPELLINGS = [
    (r"[−–－]|负(?=\d)", "-"),
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"\\(?:text|mathrm|mbox|textbf|mathbf)\s*\{([^{}]*)\}", r" \1"),
    (r"\\?[$€£¥₹]|\\[()\[\]!]|\*\*|`|\^ ?\{?\\circ\}?|°|\\?%", ""),
    (r"\\[,;: ]|~|\s+", " "),
    (r"\\([dt]?frac) ?(\d) ?(\d)", r"\\\1{\2}{\3}"),
    (r"(?<=\d) ?\(\)$", ""),  # what is left of a unit such as (%)
    (r"- ?\\[dt]?frac ?\{(\d+)\} ?\{(\d+)\}", r"-\1/\2"),
    (r" ?\\[dt]?frac ?\{(-?[\d.,]+)\} ?\{(-?[\d.,]+)\}", r" \1/\2"),
    (r"(?<=\d) ?(?:\\times|\\cdot|×|x|\*) ?10 ?\^ ?(?:\{([-+]?\d+)\}|([-+]?\d+))", r"e\1\2"),
    (r"^ *(?:-|negative|minus) +(?=\d)", "-"),
    (r"^ *(-?\d{1,3}) (\d{3}) (\d{3})(?![\d/])", r"\1,\2,\3"),
    (r"^ *(-?\d{1,3}) (\d{3})(?![\d/])", r"\1,\2"),
    (r"½", " 1/2"),
    (r" {2,}", " "),
]
_DECIMAL_COMMAS = [
    # A comma before one or two digits is a decimal mark, unless it is one of a list or a pair.
    (r"(?<![\d,.(\[{])(\d{1,3})\.(\d{3}),(\d{1,2})(?![\d,])", r"\1\2.\3"),
    (r"(?<![\d,.(\[{])(\d+)(?:,|\{,\})(\d{1,2})(?!\d|,\d|[)\]])", r"\1.\2"),
]
_NO_ANSWER = re.compile(
    r"^none\b(?! of)|cannot be (?:determined|answered)|(?:not enough|insufficient) information",
    re.IGNORECASE,
)
_UNIT_POWER = r"(?<=[a-z])\^\{?[23]\}?(?!\d)"  # as in m^2
# A number beside one of these is only a part of a formula, as 3 is in 3\sqrt{2}.
_SYMBOL = (
    r"\\(?:sqrt|pi|ln|log|exp|sin|cos|tan|binom|pm|infty)(?![a-z])|[√∛π±]|(?<![a-z])(?:sqrt|pi\b)"
)
_SYMBOLIC = re.compile(
    rf"(?:[^\s=≈]{{1,40}} ?(?<![a-z,:] ))?(?:{_SYMBOL})(?: ?[\d{{(/\[][^\s=≈]*)?"
)
_ALGEBRAIC = re.compile(
    r"\d(?:[abeinxyz](?![a-zA-Z\d])|[!²³(]|[a-z] ?[-+]| ?[-+*^] ?[{(]?[a-z](?![a-z]))"
    r"|(?<![a-zA-Z\\])[a-z]\^|\\(?:[dt]?frac|theta|alpha|beta|lambda|overline|bar|dot)"
)
_TYPESET_UNIT = re.compile(
    r"(?:\\frac\{)?\\(?:text|mathrm|mbox)\b(?<=.)[^\d]*(?:\^\{?-?\d[^\d]*)*$"
)
_OPENING_SUM = re.compile(rf"[\d.]+ ?[-+*×/] ?[\d.]*(?:{_SYMBOL})\S*|\d+[xyz]\b(?! [a-z])")
_BRACKETED_UNIT = re.compile(r"(?<=\d) ?[(\[]([^\W\d][^\d()\[\]]*)\^?\d?[)\]]$")
_PLAIN = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,5})?")
_LEAD_IN = re.compile(r"(?:(?:about|approximately|exactly|therefore|thus|[a-z] ?=|[≈:,])\s*)*")


@functools.lru_cache(maxsize=1 << 12)
def respell(text: str) -> str:
    """Text with currency, LaTeX and Markdown taken off its numbers."""
    for pattern, replacement in () if _is_whole(text) else _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


@functools.lru_cache(maxsize=1 << 12)
def value(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    if _is_whole(text):
        return Fraction(int(text))
    number = _NUMBER.fullmatch(respell(text[: MAX_ANSWER_CHARS + 1]).lstrip("+").rstrip("."))
    if number is None or len(text) > MAX_ANSWER_CHARS:
        return None
    parts = {name: part.replace(",", "") for name, part in number.groupdict("").items()}
    if parts["decimal"]:
        size = Fraction(parts["decimal"]) * Fraction(10) ** int(parts["exponent"] or 0)
    elif Fraction(parts["under"]):
        size = int(parts["whole"] or 0) + Fraction(parts["over"]) / Fraction(parts["under"])
    else:
        return None
    return size * _SCALES.get(parts["scale"], 1) * (-1 if parts["sign"] else 1)


def _is_whole(text: str) -> bool:
    """Whether it is a few digits and nothing else, as most answers are."""
    return len(text) < 20 and text.isascii() and text.isdigit()


def same_number(one: str, other: str) -> bool | None:
    """Whether two numbers are equal; None unless both are numbers.

    A decimal written to six or more significant places may be the other number rounded.
    """
    first, second = value(one), value(other)
    if first is None or second is None:
        return None
    for text, rounded, exact in ((one, first, second), (other, second, first)):
        places = re.fullmatch(r"-?\d*\.(0*+\d{6,})", text.strip())
        if places and round(exact, len(places[1])) == rounded:
            return True
    return first == second


def plain_number(answer: str) -> Decimal | None:
    """The value of mere digits that are too few to be another number rounded."""
    return Decimal(answer) if _PLAIN.fullmatch(answer) else None


class NumberGrader(Grader):
    decimal_commas = True  # False: "2,3" is a list

    def _respell(self, text: str) -> str:
        for pattern, replacement in _DECIMAL_COMMAS if self.decimal_commas else ():
            text = re.sub(pattern, replacement, text)
        return respell(text)

    def read(self, text: str, boxed: bool) -> str | None:
        if _PLAIN.fullmatch(plain := text.removesuffix(".")):
            return plain
        bold = re.search(r"\*\*([^*]*\d[^*]*)\*\*", text)
        unitless = _TYPESET_UNIT.sub("", text) if boxed else text
        text = unitless if re.search(r"\d", unitless) and not re.search(_SCALE, text) else text
        text = self._respell(bold[1] if bold else text)
        if _NO_ANSWER.search(text):
            return UNANSWERABLE
        sentence = _LEAD_IN.sub("", re.split(r"(?<=[.!?])\s+(?=[A-Z])", text)[0], count=1)
        if formula := _formula(sentence, boxed):
            return formula
        if _SYMBOLIC.match(sentence):  # what it comes to counts
            sentence = re.split(r"≈|\\approx", sentence)[-1].strip()
        first = _NUMBER.match(sentence.lstrip("(+"))
        if first is None:
            return _last_number(sentence) or _number_word(sentence)
        after = first.string[first.end() :]
        if (
            re.match(r"(?: [a-z]+)? ?(?:[-+*/×÷^=]|x |\\(?:times|cdot|div))", after)
            and "=" in after
        ):
            result = _NUMBER.search(re.split(r",? (?:since|because)", after)[0].rpartition("=")[2])
            return result[0] if result else None
        # A sum left undone, or a hedge, is kept whole, and so equals no number.
        unsettled = re.match(
            r"(?: ?[-+*×÷^,] ?| or | to |\.|:|[eE])\{?-?\d[\d.]*+(?! ?[a-z])", after
        )
        return first[0] + (unsettled[0].rstrip(".") if unsettled else "")

    def implied(self, solution: str) -> str | None:
        ending = solution[-MAX_ANSWER_CHARS:].strip()
        if bold := re.findall(r"\*\*[^*\n]*\d[^*\n]*\*\*", ending.rpartition("\n")[2]):
            return self.read(bold[-1], boxed=False)
        if _NO_ANSWER.search(ending.rpartition("\n")[2]):
            return UNANSWERABLE
        return _last_number(self._respell(ending))

    def equivalent(self, gold: str, answer: str) -> bool:
        if _PLAIN.fullmatch(gold) and _PLAIN.fullmatch(answer):
            return Decimal(gold) == Decimal(answer)
        gold = self._without_unit(gold)
        same = same_number(gold, answer)
        if same is None:  # as text, "6!" would be 6
            return value(gold) is None and super().equivalent(gold, answer)
        return same

    def vote_key(self, answer: str) -> Decimal | None:
        return plain_number(answer)

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> list[float | None]:
        return in_the_golds_unit(problems, solutions, verdicts)

    def understands(self, gold: str) -> bool:
        return gold == UNANSWERABLE or value(self._without_unit(gold)) is not None

    def _without_unit(self, gold: str) -> str:
        if _PLAIN.fullmatch(gold):
            return gold
        gold = _BRACKETED_UNIT.sub(r" \1", self._respell(gold))
        number = _NUMBER.match(gold)
        is_unit = number and re.fullmatch(
            r" ?[^\W\d][^\d]*", re.sub(_UNIT_POWER, "", gold[number.end() :])
        )
        return number[0] if number and is_unit and not re.search(_SYMBOL, gold) else gold


def in_the_golds_unit(
    problems: Sequence[Problem], solutions: Sequence[str], verdicts: Sequence[float | None]
) -> list[float | None]:
    """A reply may leave the gold's unit out. If it gives that number only others, it is wrong."""

    def contradicts(gold: str, solution: str) -> bool:
        number = _NUMBER.match(gold := _BRACKETED_UNIT.sub(r" \1", respell(gold)))
        rest = gold[number.end() :] if number else ""
        if not (number and (unit := unit_at(rest))) or len(rest) == 1:  # 2s may be twice s
            return False
        reply = respell(reply_of(solution)[-MAX_ANSWER_CHARS:])
        same = [found for found in _NUMBER.finditer(reply) if same_number(number[0], found[0])]
        units = [unit_at(reply[found.end() :]) for found in same]
        return bool(units and units[-1]) and unit not in units

    return [
        0.0 if verdict and contradicts(problem.gold or "", solution) else verdict
        for problem, solution, verdict in zip(problems, solutions, verdicts, strict=True)
    ]


def _formula(sentence: str, boxed: bool) -> str | None:
    """The answer, if that is a formula. It is kept whole, and so equals no number."""
    result = re.split(r"=|≈|\\approx", sentence)[-1].strip()
    if boxed and (re.search(_SYMBOL, result) or _ALGEBRAIC.search(re.sub(_UNIT_POWER, "", result))):
        return result
    opening = _SYMBOLIC.match(sentence) or _OPENING_SUM.match(sentence)
    opening = opening if result == sentence.strip() else None
    return opening[0].rstrip(".,") if opening else None


def _last_number(text: str) -> str | None:
    text = re.sub(_UNIT_POWER, "", text)
    if not (numbers := [*_NUMBER.finditer(text)]):
        return None
    last = numbers[-1]
    formulas = _SYMBOLIC.finditer(text) if re.search(_SYMBOL, text) else ()
    around = (one for one in formulas if one.start() <= last.start() < one.end())
    return next(around, last)[0].rstrip(".,")


def _number_word(text: str) -> str | None:
    words = _WORDS.split()
    word = re.match(r"[a-z]+(?![-a-z]| of\b| hundred| thousand)", text.lower())
    return str(words.index(word[0])) if word and word[0] in words else None
