"""Answers from a closed set: one or several letters, or true and false."""

import re
import unicodedata

from branchwise.tasks.grading.grader import Grader

_OPTION = r"(?i:(?:option|choice|letter)s? )"
_REASON = r" (?:because|since|as|-|—|–|\()"
_LETTER = re.compile(
    # A lone lower-case letter counts; "a" or "I" that starts a phrase does not.
    rf"{_OPTION}?[(\[]?(?:([A-Za-j]|(?<=\()[k-z])(?=$|[)\]:,;、&/]|\.(?![A-Za-z]\.)|[\u0900-\ud7a3])"
    rf"|([B-H])(?= )|([A-Z])(?={_REASON}| (?:and|or|&) | is\b| [A-Z]\b))"
)
_RUN = re.compile(rf"{_OPTION}?\(?([A-J]{{2,}})(?=$|[).,;]|{_REASON})")  # as in AC
_FURTHER = re.compile(
    rf"[)\]]?(?P<link>\s*[,;、/&和]\s*(?:and |or )?| and | or | ){_OPTION}?[(\[]?(?P<letter>[A-Z])"
    rf"(?=[)\]]?(?:$|[.,;:、/&和]|{_REASON}| (?:and|or|are|both|only|[A-Z])\b))"
)
_FORMULA = re.compile(r" ?(?:[=+^<>]|\\(?:times|cdot|approx))")  # E = hf names no option
_NAMED = rf"(?:{_OPTION}\(?|\(|\*\*)([A-Z])\b"
_OWN_CHOICE = re.compile(
    r"(?i:\b(?:I|we)(?:['’](?:d|ll|m)| would| will| am)? "
    r"(?:go(?:ing)? (?:with|for)|choose|pick|select|say|opt for)):? (?P<after>.{1,40})"
    rf"|(?<![\w(])(?P<before>{_OPTION}?\(?[A-Z]\)?(?:(?:,|,? and) {_OPTION}?\(?[A-Z]\)?){{0,8}})"
    r"(?: \([^()\n]{1,60}\))? (?:is|are|must be) (?:both |therefore )?(?:the )?(?:only )?"
    r"(?:right|correct|best|answer)\b"
)
_CLAUSES = re.compile(r"[.;,] |\b(?:whereas|while|but)\b|(?=\b(?:not|rather than|unlike)\b)")
_DISMISSAL = re.compile(
    r"^(?:not|rather than|unlike)\b|\b(?:wrong|incorrect|ruled out|is not|isn't)\b"
    r"|\b(?:is|are|does|do) ?$"
)
_CONTRAST = re.compile(r"\b(?:whereas|while|because|since)\b")


def _plain(text: str) -> str:
    text = re.sub(r"\\(?:textbf|text|mathrm)|[*$`{}]|\\[()]", "", text).replace("\\ ", " ")
    return " ".join(unicodedata.normalize("NFKC", text).replace("。", ".").split())


class ChoiceGrader(Grader):
    """Multiple choice, with options lettered A to Z. Several letters are a set, written `A, C`."""

    def read(self, text: str, boxed: bool) -> str | None:
        text = _plain(text)
        if (run := _RUN.match(text)) and _is_selection(run[1]):
            return ", ".join(sorted(run[1]))
        first = _LETTER.match(text)
        if first is None or (boxed and _FORMULA.match(text, first.end())):
            return None
        letters, end, is_hedge = {first[first.lastindex or 0].upper()}, first.end(), False
        while further := _FURTHER.match(text, end):
            letters.add(further["letter"])
            end, is_hedge = further.end(), is_hedge or bool(re.search("or|/", further["link"]))
        if text.startswith(")", end):  # each may have its text, as in "(A) 2 and (C) 3"
            sentence = re.split(r"\. |\b(?:whereas|while|but|not|because|since)\b", text[end:])[0]
            if not _DISMISSAL.search(sentence):
                letters.update(re.findall(r" and \(([A-Z])\)", sentence))
        return (" or " if is_hedge else ", ").join(sorted(letters))

    def implied(self, solution: str) -> str | None:
        """The last letter that the reply calls its own, or else that its last line names."""
        for line in reversed(solution.strip().splitlines()):
            for found in reversed([*_OWN_CHOICE.finditer(_plain(line))]):
                if own := self.read(found["after"] or found["before"], boxed=False):
                    return own
        last_line = solution.strip().rpartition("\n")[2]
        for part in _CONTRAST.split(last_line):
            kept = (one for one in _CLAUSES.split(part) if not _DISMISSAL.search(one))
            if named := re.findall(_NAMED, " ".join(kept)):
                whole = self.read(last_line, boxed=False) or ""
                return whole if named[-1] in whole else named[-1]
        return None if _DISMISSAL.search(last_line) else self.read(last_line, boxed=False)

    def equivalent(self, gold: str, answer: str) -> bool:
        return (self.read(gold, boxed=False) or gold) == answer

    def understands(self, gold: str) -> bool:
        letters = self.read(gold, boxed=False)
        return letters is not None and " or " not in letters


def _is_selection(letters: str) -> bool:
    """Whether capitals in a row are options, and not a word or a formula such as CH."""
    in_order = [*letters] == sorted(letters)
    return len({*letters}) == len(letters) and (in_order or max(letters) <= "E")


_YES_OR_NO = re.compile(
    r"\W*(?:(?:so|therefore|thus|hence)\W+)?(?:(yes)\b(?! or |/)|(no)\b(?=\W*$|[*_\"'}]*[.,!:;)]"
    r"|[*_]* *[-—–(] |[*_]* *[—(]|[*_]* (?:because|since|as|it|he|she|they|this|that|the|there)\b"
    r"|[*_]+ ))"
)


class TruthGrader(Grader):
    def read(self, text: str, boxed: bool) -> str | None:
        if stated := _yes_or_no(text):
            return stated
        verdict = re.search(r"\b(not )?(true|false)\b(?! or)(?<!or false)", text.lower())
        if verdict is None:
            return None
        return "true" if (verdict[2] == "true") != bool(verdict[1]) else "false"

    def implied(self, solution: str) -> str | None:
        """A reply that opens with yes or no goes on to explain it, whatever words that takes."""
        lines = solution.strip().splitlines() or [""]
        return _yes_or_no(lines[-1]) or _yes_or_no(lines[0]) or self.read(lines[-1], boxed=False)

    def equivalent(self, gold: str, answer: str) -> bool:
        plain = gold.strip(" .").lower()
        return super().equivalent({"yes": "true", "no": "false"}.get(plain, gold), answer)

    def understands(self, gold: str) -> bool:
        return self.equivalent(gold, "true") or self.equivalent(gold, "false")


def _yes_or_no(text: str) -> str | None:
    found = _YES_OR_NO.match(re.sub(r"\\text\w*", "", text.lower()))
    return found and ("true" if found[1] else "false")
