"""Sets of real numbers, rewritten as the unions of intervals that math-verify can compare."""

import re

_EVERYTHING = r"(-\infty, \infty)"
_RESPELLINGS = [
    (r"\\(?:left|right|big)(?![a-z])|\\[,;:! ]|\\q?quad|~", " "),
    (r"\\(?:text|mathrm|mbox)\s*\{\s*,?\s*(or|and)\s*\}", r" \1 "),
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
_BUILDER = re.compile(
    r"\\\{\s*[a-z]\s*(?:\\in\s*ℝ)?\s*(?:\\mid|\\middle\s*\||\\colon|\\vert|[|:])(.+)\\\}"
)
_VARIABLE = re.compile(r"[a-z]")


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
    intervals = [*map(_interval, parts)]
    return r" \cup ".join(map(str, intervals)) if all(intervals) else answer


def _interval(condition: str) -> str | None:
    """Of bounds on one variable, such as `1 < x ≤ 2` or `x > 1 and x ≤ 2`; or one as it is."""
    if re.fullmatch(r"\s*[(\[][^,]+,[^,]+[)\]]\s*", condition) and "infty" in condition:
        return condition.strip()
    if hole := re.fullmatch(r"\s*[a-z]\s*≠([^,≠]+)", condition):
        return rf"(-\infty, {hole[1]}) \cup ({hole[1]}, \infty)"
    ends: dict[bool, str] = {}  # by whether it is the upper one
    for chain in condition.split(" and "):
        terms = [term.strip() for term in re.split("([<>≤≥])", chain)]
        if len(terms) == 1:
            return None
        for left, sign, right in zip(terms[:-1:2], terms[1::2], terms[2::2], strict=True):
            on_the_left = bool(_VARIABLE.fullmatch(left))
            is_upper, bound = (sign in "<≤") == on_the_left, right if on_the_left else left
            if on_the_left == bool(_VARIABLE.fullmatch(right)) or is_upper in ends:
                return None
            brackets = "[]" if sign in "≤≥" else "()"
            ends[is_upper] = bound + brackets[1] if is_upper else brackets[0] + bound
    return ", ".join([ends.get(False, r"(-\infty"), ends.get(True, r"\infty)")])
