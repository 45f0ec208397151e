"""Where in a solution an answer is stated. What counts as an answer is the grader's to say."""

import re
from collections import deque
from collections.abc import Iterator

MAX_ANSWER_CHARS = 2_000
MARKERS_TRIED = 50  # from the end; bounds the work on a model that repeats itself

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z]) *")
# "Answer" and "question" in the languages of MGSM and MMMLU.
_ANSWER = (
    "antwort|réponse|respuesta|resposta|risposta|ответ|jibu|jawaban(?:nya)?|ìdáhùn|idahun"
    "|答案|答え|回答|정답|답변|উত্তর|उत्तर|సమాధానం|คำตอบ|الإجابة|الجواب"
)
_IS = r"(?:ist|lautet|est|es|é|è|ni|adalah|jẹ́|হল|है|هي|هو)(?= |:)|是|为|為|は|은|는|คือ"
_QUESTION = (
    "Question|Q|Problem|Exercise|Human|User|Input|Frage|Aufgabe|Pregunta|Pergunta|Domanda|Вопрос"
    "|Задача|Swali|Pertanyaan|Ìbéèrè|问题|問題|题目|질문|문제|প্রশ্ন|प्रश्न|ప్రశ్న|โจทย์|คำถาม|سؤال|السؤال"
)
_THINKING = "think|thinking|thought|seed:think"
_MARKER = re.compile(
    rf"(?P<box>{_BOX.pattern})"
    # Before a word or a numbered title, `####` is a Markdown heading.
    r"|(?<!#)####(?!#) *+(?=None\b|(?:true|false|yes|no|[A-J])\W*$|(?![A-Za-z]|\*\*[A-Za-z]"
    r"|\d+[.)] +\**[A-Za-z]))"
    r"|(?P<tag><answer>)|(?P<key>[\"'](?:final[_ ])?answer[\"'] ?: ?)"
    rf"|(?:{_ANSWER})\** ?(?:(?:{_IS})(?: ?[:：])?|[:：—])"
    r"|\b(?:correct|right|best) (?:option|choice) (?:is|would be):?(?= \W{0,3}(?-i:[A-Z])\b)"
    r"|\banswer(?: to [\w ]{1,40}?)?\** (?:is|should be|would be|must be)\b(?! not\b)(?:\**[:：])?"
    r"|(?P<label>\banswer\** ?[:：=]|^ {0,3}\**(?-i:A):|^[#* ]{0,8}(?:final )?answer[* ]{0,3}$)",
    re.IGNORECASE | re.MULTILINE,
)
_CHECKING = re.compile(r"\b(?:check|verify|test|confirm)(?:ing)? (?:\w+ ){0,2}$", re.IGNORECASE)
_OVERRULING = re.compile(
    r"####|\b(?:final|wait|correct(?:ion|ed)?|mistake|error|wrong|sorry|oops|instead)\b"
    r"|(?<![a-z] )\bactually\b",
    re.IGNORECASE,
)
_NEXT_PROBLEM = re.compile(
    rf"\n[ #*\[]{{0,8}}(?:{_QUESTION})(?: ?\d{{0,3}})\** ?[:：\]]"
    r"|<\|(?:endoftext|im_end|im_start|eot_id)\|>|</s>"
)


def without_thinking(solution: str) -> str:
    """A chat template may have opened the thinking. Thinking that never closes leaves nothing."""
    solution = re.split(rf"</(?:{_THINKING})>|\[/THINK\]", solution)[-1]
    return re.split(rf"<(?:{_THINKING})>|\[THINK\]", solution)[0]


def reply_of(solution: str) -> str:
    """What follows any thinking, up to where a model that has answered makes up another problem."""
    solution = without_thinking(solution)
    first = _MARKER.search(solution)
    next_problem = _NEXT_PROBLEM.search(solution, first.end()) if first else None
    return solution[: next_problem.start()] if next_problem else solution


def stated_answers(solution: str) -> Iterator[tuple[str, bool]]:
    """The text that each marker introduces, and whether it was boxed.

    The last comes first, so that a self-correction wins. A mere remark after a box comes
    only after that box.
    """
    markers = deque(_MARKER.finditer(solution), maxlen=MARKERS_TRIED)
    box = max((marker.end() for marker in markers if marker["box"]), default=len(solution))
    overruled = _OVERRULING.search(solution, box)
    end_of_remarks = overruled.start() if overruled else len(solution)

    def rank(marker: re.Match[str]) -> tuple[int, int]:
        is_remark = box < marker.end() <= end_of_remarks and not (marker["tag"] or marker["key"])
        return box - 1 if is_remark else marker.end(), marker.end()

    for marker in sorted(markers, key=rank, reverse=True):
        rest = solution[marker.end() : marker.end() + MAX_ANSWER_CHARS + 2]
        if marker["box"]:
            if content := _box_content(rest):
                yield content, True
            continue
        if marker["tag"]:
            rest = " ".join(rest.partition("</answer>")[0].split())
        if marker["key"] and (
            value := re.match(r"\"((?:\\.|[^\"\\])*)\"|'([^']*)'|([^,}\n]*)", rest)
        ):
            rest = "".join(value.groups("")).replace("\\\\", "\\")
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
