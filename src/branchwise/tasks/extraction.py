"""Where in a solution an answer is stated. What counts as an answer is the grader's to say."""

import re
from collections import deque
from collections.abc import Iterator

MAX_ANSWER_CHARS = 2_000
MARKERS_TRIED = 50  # from the end; bounds the work on a model that repeats itself

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z]) *")
_MARKER = re.compile(
    rf"(?P<box>{_BOX.pattern})"
    # Before a word or a numbered title, `####` is a Markdown heading.
    r"|(?<!#)####(?!#) *+(?=None\b|(?:true|false|yes|no|[A-J])\W*$|(?![A-Za-z]|\*\*[A-Za-z]"
    r"|\d+[.)] +\**[A-Za-z]))"
    r"|\banswer(?: to [\w ]{1,40}?)?\** (?:is|should be|would be|must be)\b(?! not\b)(?:\**:)?"
    r"|(?P<label>\banswer\** ?[:=]|^ {0,3}\**(?-i:A):|^[#* ]{0,8}(?:final )?answer[* ]{0,3}$)",
    re.IGNORECASE | re.MULTILINE,
)
_CHECKING = re.compile(r"\b(?:check|verify|test|confirm)(?:ing)? (?:\w+ ){0,2}$", re.IGNORECASE)
_OVERRULING = re.compile(
    r"####|\b(?:final|wait|correct(?:ion|ed)?|mistake|error|wrong|sorry|oops|instead)\b"
    r"|(?<![a-z] )\bactually\b",
    re.IGNORECASE,
)
_NEXT_PROBLEM = re.compile(
    r"\n[ #*\[]{0,8}(?:Question|Q|Problem|Exercise|Human|User|Input)(?: ?\d{0,3})\**[:\]]"
    r"|<\|(?:endoftext|im_end|im_start|eot_id)\|>|</s>"
)


def without_run_on(solution: str) -> str:
    """The solution up to where the model, having answered, makes up another problem."""
    first = _MARKER.search(solution)
    next_problem = _NEXT_PROBLEM.search(solution, first.end()) if first else None
    return solution[: next_problem.start()] if next_problem else solution


def stated_answers(solution: str) -> Iterator[tuple[str, bool]]:
    """The text that each marker introduces, and whether it was boxed.

    The last comes first, so that a self-correction wins. A mere remark after a box does not.
    """
    markers = deque(_MARKER.finditer(solution), maxlen=MARKERS_TRIED)
    box = max((marker.end() for marker in markers if marker["box"]), default=len(solution))
    overruled = _OVERRULING.search(solution, box)
    for marker in reversed(markers):
        if box < marker.end() <= (overruled.start() if overruled else len(solution)):
            continue
        rest = solution[marker.end() : marker.end() + MAX_ANSWER_CHARS + 2]
        if marker["box"]:
            if content := _box_content(rest):
                yield content, True
            continue
        if marker["label"] and _CHECKING.search(solution[: marker.start()][-40:]):
            continue  # "To check our answer: ..." introduces working
        line, _, more = re.sub(r"^(?:\*\*\s|\s|\\\[\s|\$\$\s)+", "", rest).partition("\n")
        opens_solution = marker["label"] and not solution[: marker.start()].strip("*# \n")
        # "A: There are 15 trees ..." labels a whole solution, not its answer.
        if opens_solution and more.strip() and len(line.split()) > 3:
            continue
        if line and not _BOX.search(line):
            yield line.strip(), False


def _box_content(text: str) -> str | None:
    if not text.startswith("{"):
        braceless = re.match(r"[^\s$]+", text)
        return braceless[0].rstrip(".,") if braceless else None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()].strip()
    return None
