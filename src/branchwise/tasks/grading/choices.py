"""Answers that are one or several letters."""

import re
import unicodedata

from branchwise.tasks.grading.grader import Grader

_OPTION = r"(?i:(?:option|choice|letter)s? )"
_REASON = r" (?:because|since|as|which|-|—|–|\()"
_LETTER = re.compile(
    # A lone lower-case letter counts; "a" or "I" that starts a phrase does not.
    rf"{_OPTION}?[(\[]?(?:([A-Za-j]|(?<=\()[k-z])(?=$|[)\]:,;、&/]|\.(?![A-Za-z]\.)"
    r"|[\u0900-\ud7a3])"
    rf"|([B-H])(?= )|([A-Z])(?={_REASON}| (?:and|or|&) | is\b| [A-Z]\b))"
)
_RUN = re.compile(rf"{_OPTION}?\(?([A-J]{{2,}})(?=$|[).,;]|{_REASON})")  # as in AC
_SPACED = re.compile(r"[A-Z](?: [A-Z])+(?=$|\.)|[a-j](?:(?:, ?|,? and )[a-j])+(?=$|\.)")
_FURTHER = re.compile(
    rf"[)\]]?(?P<link> ?[,;、/&和] ?(?:and |or )?| and | or | ?(?=\())"
    rf"{_OPTION}?[(\[]?(?P<letter>[A-Z])"
    rf"(?=[)\]]?(?:$|[.,;:、/&和]|{_REASON}| (?:and|or|are|both|only)\b))"
)
# As in "(A) 2 and (C) 3", where each comes with its text.
_WITH_TEXT = re.compile(r"(?:,| and|, and|;) (?:\(([A-Z])\)|([A-Z])[.)]) \S")
_FORMULA = re.compile(r" ?(?:[=+^<>]|\\(?:times|cdot|approx))")  # E = hf names no option
_DISMISSED = r"\)? (?:(?:is|are) (?:also )?(?:not|wrong|incorrect|ruled out)|isn't|aren't)\b"
_NAMED = re.compile(
    rf"(?P<against>\b(?:not|than|unlike|over) )?(?:{_OPTION}\(?|\(|\*\*)(?P<letter>[A-Z])\b"
    rf"(?!\**{_DISMISSED})"
)
_OWN_CHOICE = re.compile(
    r"(?i:\b(?:I|we)(?:['’](?:d|ll|m)| would| will| am)? "
    r"(?:go(?:ing)? (?:with|for)|choose|pick|select|say|opt for)):? (?P<after>.{1,40})"
    r"|(?:(?i:\b(?:it(?: is|['’]s)|(?:pick|choice|option)(?: here)? is"
    r"|correct (?:option|choice)s?:))"
    r" |故选)(?P<plain>\(?[A-Z]\b.{0,40}|[A-J]{2,}\W*$)"
    r"|(?:^|[.,;:] |\b(?:[Ss]o|and|but|[Oo]nly|[Bb]oth|[Tt]hus|[Tt]herefore|[Hh]ence) )"
    rf"(?P<before>{_OPTION}?\(?[A-Z]\)?(?:(?:,|,? and) {_OPTION}?\(?[A-Z]\)?){{0,8}})"
    r"(?: \([^()\n]{1,60}\))? (?:is|are|must be) (?:both |therefore )?(?:the )?(?:only )?"
    r"(?:right|correct|best|answer)\b(?!-)"
)
_JSON_LIST = re.compile(r"""\[["'][A-Z]["'](?:, ?["'][A-Z]["'])*\]""")
_CONTRAST = re.compile(r"\b(?:whereas|while|because|since)\b")


def _plain(text: str) -> str:
    text = re.sub(r"\\(?:textbf|text|mathrm)|[*$`{}]|\\[()]", "", text).replace("\\ ", " ")
    return " ".join(unicodedata.normalize("NFKC", text).replace("。", ".").split())


class ChoiceGrader(Grader):
    """Multiple choice, with options lettered A to Z. Several letters are a set, written `A, C`."""

    def stated(self, solution: str) -> str | None:
        # "\boxed{A} and \boxed{C}" is one answer, and "the answers are" states one too.
        solution = re.sub(r"\}\$?(?:,| and|, and) \$?\\boxed\{", ", ", solution)
        solution = re.sub(r"(?i)\b(answer|option|choice)s are\b", r"\1 is", solution)
        return super().stated(
            _JSON_LIST.sub(lambda one: re.sub(r"[\"'\[\]]", "", one[0]).join('""'), solution)
        )

    def read(self, text: str, boxed: bool) -> str | None:
        text = re.sub("^[Bb]oth ", "", _plain(text))
        if (run := _RUN.match(text)) and _is_selection(run[1]):
            return ", ".join(sorted(run[1]))
        if spaced := _SPACED.match(text):
            return ", ".join(sorted({*re.findall(r"\b[A-Z]\b", spaced[0].upper())}))
        first = _LETTER.match(text)
        if first is None or text.startswith("N/A") or (boxed and _FORMULA.match(text, first.end())):
            return None
        letters, end, is_hedge = [first[first.lastindex or 0].upper()], first.end(), False
        while further := _FURTHER.match(text, end):
            letters.append(further["letter"])
            end, is_hedge = further.end(), is_hedge or bool(re.search("or|/", further["link"]))
        if re.match(_DISMISSED, text[end:]) and letters[1:]:  # as in "B, C and D are wrong"
            return letters[0]
        if re.match(r"[.)] (?![Bb]oth|\()", text[end:]):
            sentence = re.split(
                r"[a-z]\. |\b(?:whereas|while|but|not|because|since)\b", text[end:]
            )[0]
            if not re.search(r"\b(?:wrong|incorrect|is|are)\b", sentence):
                later = map("".join, _WITH_TEXT.findall(sentence))
                letters += [letter for letter in later if letter > letters[-1]]
        return (" or " if is_hedge else ", ").join(sorted({*letters}))

    def implied(self, solution: str) -> str | None:
        """What the last line settles on, or else an earlier one, or else the reply's opening."""
        *earlier, last = solution.strip().splitlines() or [""]
        if found := self._own_choice(last) or self._named(last):
            return found
        opening = re.match(r"\(?([A-Z])(?:[.)]|$)", _plain(earlier[0])) if earlier else None
        is_a_list = any(re.match(r"\(?[A-Z][.)] ", _plain(line)) for line in earlier[1:])
        own = next(filter(None, map(self._own_choice, reversed(earlier))), None)
        return own or (opening[1] if opening and not is_a_list else None)

    def _own_choice(self, line: str) -> str | None:
        claims = reversed([*_OWN_CHOICE.finditer(_plain(line))])
        return next(
            filter(
                None, (self.read(c["after"] or c["plain"] or c["before"], False) for c in claims)
            ),
            None,
        )

    def _named(self, line: str) -> str | None:
        opening = (
            None if re.match(rf"{_OPTION}?\(?[A-Z]{_DISMISSED}", line) else self.read(line, False)
        )
        for part in _CONTRAST.split(line):
            if named := [one["letter"] for one in _NAMED.finditer(part) if not one["against"]]:
                return opening if named[-1] in (opening or "") else named[-1]
        return opening

    def equivalent(self, gold: str, answer: str) -> bool:
        return (self.read(gold, boxed=False) or gold) == answer

    def understands(self, gold: str) -> bool:
        letters = self.read(gold, boxed=False)
        return letters is not None and " or " not in letters


def _is_selection(letters: str) -> bool:
    """Whether capitals in a row are options, and not a word or a formula such as CH."""
    in_order = [*letters] == sorted(letters)
    return len({*letters}) == len(letters) and (in_order or max(letters) <= "E")
