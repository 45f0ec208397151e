"""Sets of real numbers, rewritten as the unions of intervals that math-verify can compare."""

import re

from branchwise.tasks.grading.numbers import value

_EVERYTHING = r"(-\infty, \infty)"
_RESPELLINGS = [
    (r"\\(?:left|right|big|middle)(?![a-z])|\\[,;:! ]|\\q?quad|~", " "),
    (r"\\(?:text|mathrm|mbox)\s*\{\s*,?\s*(or|and)\s*\}", r" \1 "),
    (r"\\text\{\s*或\s*\}|或", " or "),
    (r"(?i)^\\text\{all real(?:s| numbers)\}$", "ℝ"),
    (r"(?i)^\\text\{no (?:real )?solutions?\}$", "∅"),
    (r"\\(?:lor|vee)\b|∨", " or "),
    (r"\\(?:land|wedge)\b|∧", " and "),
    (r"\\le(?:q(?:slant)?)?(?![a-z])|<=", "≤"),
    (r"\\ge(?:q(?:slant)?)?(?![a-z])|>=", "≥"),
    (r"\\neq?(?![a-z])|!=", "≠"),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    ("∪", r"\\cup "),
    (r"\\mathbb\s*\{?R\}?", "ℝ"),
]
_EMPTY = re.compile(
    r"\\(?:varnothing|emptyset)|[∅Ø]|\\\{\s*\\\}|(?i:\\text\{\s*(?:the )?empty set\})"
)
_VARIABLE = r"(?:[a-df-z]|\\(?:theta|alpha|beta|lambda))"
_BUILDER = re.compile(
    rf"\\\{{\s*{_VARIABLE}\s*(?:\\in\s*ℝ)?\s*(?:\\mid|\\colon|\\vert|[|:])(.+)\\\}}"
)


def as_intervals(answer: str) -> str:
    """The answer as it is, unless it spells a set in a way that math-verify would misread."""
    text = answer
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"^\s*[a-zA-Z]\s*\\in(?![a-z])", "", text).strip()
    if _EMPTY.fullmatch(text):
        return r"\emptyset"
    if text == "ℝ":
        return _EVERYTHING
    builder = _BUILDER.fullmatch(text)
    parts = re.split(r",?\s+or\s+", builder[1] if builder else text)
    if not (builder or len(parts) > 1 or " and " in text):
        return answer.replace("∪", r"\cup ")
    terms = (term.strip() for part in parts for term in re.split("[<>≤≥≠=]| and ", part))
    is_a_list = all("=" in part for part in parts)  # which math-verify reads as it is
    if is_a_list or len({term for term in terms if re.fullmatch(_VARIABLE, term)}) > 1:
        return answer
    intervals = [*map(_interval, parts)]
    return r" \cup ".join(map(str, intervals)) if all(intervals) else answer


def _interval(condition: str) -> str | None:
    """Of bounds on one variable, such as `1 < x ≤ 2` or `x > 1 and x ≤ 2`; or one as it is."""
    if re.fullmatch(r"\s*[(\[][^,]+,[^,]+[)\]]\s*", condition) and _is_ordered(condition):
        return condition.strip()
    if hole := re.fullmatch(r"\s*[a-z]\s*≠([^,≠]+)", condition):
        return rf"(-\infty, {hole[1]}) \cup ({hole[1]}, \infty)"
    if point := re.fullmatch(rf"\s*{_VARIABLE}\s*=([^,=]+)", condition):
        return rf"\{{{point[1]}\}}"
    ends: dict[bool, str] = {}  # by whether it is the upper one
    for chain in condition.split(" and "):
        terms = [term.strip() for term in re.split("([<>≤≥])", chain)]
        if len(terms) == 1:
            return None
        for left, sign, right in zip(terms[:-1:2], terms[1::2], terms[2::2], strict=True):
            on_the_left = bool(re.fullmatch(_VARIABLE, left))
            is_upper, bound = (sign in "<≤") == on_the_left, right if on_the_left else left
            if on_the_left == bool(re.fullmatch(_VARIABLE, right)) or is_upper in ends:
                return None
            brackets = "[]" if sign in "≤≥" else "()"
            ends[is_upper] = bound + brackets[1] if is_upper else brackets[0] + bound
    interval = ", ".join([ends.get(False, r"(-\infty"), ends.get(True, r"\infty)")])
    return interval if _is_ordered(interval) else None


def _is_ordered(interval: str) -> bool:
    """False for (3, 1), which can only be a point."""
    low, high = (value(end.strip(" ()[]")) for end in interval.split(",", 1))
    return low is None or high is None or low < high
