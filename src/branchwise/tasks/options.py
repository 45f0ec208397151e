"""The options of a multiple-choice row, however they are laid out, and its gold as a letter."""

import ast
import itertools
import re
import string
from collections import Counter
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.tasks.cells import Columns, column, how_to_set, text_of
from branchwise.tasks.records import Record, column_key

LETTERS = string.ascii_uppercase
OPTION_COLUMNS = ("options", "choices", "endings", "answer_choices")
_OWN_COLUMN = re.compile(
    r"(?!(?:option|choice|ending)s$)"
    r"(?:(?:(?:option|choice|ending|opt(?=\d|[ _-])|op(?=[a-j]$))[ _-]?"
    r"|(?:mc_)?ans(?:wer)?(?:[ _-]|(?=\d)))([a-z]|\d\d?)|\(?([a-z])[).]?)"
)


class Options(NamedTuple):
    texts: list[str]
    keys: list[str]  # the file's own labels; empty if it has none
    columns: list[str]

    def listed(self) -> str:
        return "\n".join(f"{a}. {text}" for a, text in zip(LETTERS, self.texts, strict=False))


def options_of(record: Record, columns: Columns) -> Options | None:
    if columns.options == "none":
        return None
    if name := column(record, "options", columns.options, OPTION_COLUMNS):
        found, used = _labelled(record, record.cells[name]), [name]
    else:
        own = _own_columns(record)
        found, used = [(key, record.cells[name]) for key, name in own.items()], [*own.values()]
    pairs = [(key, text_of(record, value)) for key, value in found]
    while pairs and pairs[-1][1] is None:  # this row has fewer than the others
        pairs.pop()
    if len(pairs) > len(LETTERS):
        raise InputError(f"{record.place}: {len(pairs)} options, and at most 26 can be lettered")
    texts = [text or "" for _, text in pairs]
    lettered = [re.match(rf"\(?{a}[).:] ?", text) for a, text in zip(LETTERS, texts, strict=False)]
    if all(lettered):
        texts = [text[mark.end() :] for text, mark in zip(texts, lettered, strict=True) if mark]
    # A number in a column's name says nothing of how the answers count.
    keys = [str(key) for key, _ in pairs if key is not None] if name else []
    return Options(texts, keys, used) if texts else None


def _own_columns(record: Record) -> dict[str, str]:
    """By label, the columns that hold one option each."""
    marks = {name: _OWN_COLUMN.fullmatch(column_key(name)) for name in record.cells}
    named = {mark[1].upper(): name for name, mark in marks.items() if mark and mark[1]}
    bare = {mark[2].upper(): name for name, mark in marks.items() if mark and mark[2]}
    if named:
        labels = sorted(named, key=lambda label: label.zfill(2))
        numbers = [[str(n) for n in range(first, first + len(labels))] for first in (0, 1)]
        if len(labels) > 1 and [one.lstrip("0") or "0" for one in labels] not in [
            [*LETTERS[: len(labels)]],
            *numbers,
        ]:
            raise InputError(
                f"{record.place}: the options {', '.join(named.values())} have a gap; rename them, "
                f"or leave them out with {how_to_set('options', 'none')}"
            )
        return {label: named[label] for label in labels} if len(labels) > 1 else {}
    run = {letter: bare[letter] for letter in itertools.takewhile(bare.__contains__, LETTERS)}
    return run if len(run) > 1 and _are_options(record, run) else {}


def _are_options(record: Record, lettered: dict[str, str]) -> bool:
    """Columns a, b and c can be anything, such as a problem's operands."""
    cells = {name: str(value).strip().upper() for name, value in record.cells.items()}
    texts = {cells.pop(name) for name in lettered.values()}
    words = {text for text in texts if not re.fullmatch(r"[-\d.]*", text)}
    is_named = any(cell.strip("().") in lettered or cell in words for cell in cells.values())
    return is_named or (len(lettered) > 2 and lettered["A"].isupper())


def _labelled(record: Record, value: Any) -> list[tuple[Any, Any]]:
    """Each option with its own label, or None."""
    if isinstance(value, str) and value.strip():
        try:
            value = ast.literal_eval(value.strip())  # as pandas or JSON write a list into a cell
        except (ValueError, SyntaxError, MemoryError, RecursionError):
            value = _written_out(value.strip())
        if not isinstance(value, list | dict) or len(value) < 2:
            raise InputError(
                f"{record.place}: cannot tell the options apart in {value!r:.60}; give a list "
                'such as ["3", "4"], one a line, or a column each. To leave them out, set '
                + how_to_set("options", "none")
            )
    match value:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            return [*zip(labels, texts, strict=True)]
        case dict():
            return [*value.items()]
        case list():
            return [
                (one.get("label"), one.get("text", one)) if isinstance(one, dict) else (None, one)
                for one in value
            ]
    return []


def _written_out(text: str) -> list[str]:
    """One a line; or all on a line, each after its letter."""
    parts = re.split(r"(?:^|[ ,;]+)\(?([A-Za-z]) ?[).] ", text)
    in_order = LETTERS.startswith("".join(parts[1::2]).upper())
    return parts[2::2] if "\n" not in text and not parts[0] and in_order else text.splitlines()


class Lettering:
    """Turns one file's golds into letters, and checks that they all count in one way."""

    def __init__(self, gold_is: str | None) -> None:
        self.gold_is = gold_is
        self.readings: Counter[str] = Counter()
        self.saw_zero = False
        self.may_pass = 1  # indices without a 0 among them

    def letter(self, record: Record, options: Options, gold: str, typed_as_number: bool) -> str:
        letters = LETTERS[: len(options.texts)]
        if self.gold_is in (None, "letter"):
            if not self.gold_is and gold.islower() and len(gold) == 1 and gold in options.texts:
                raise self._unclear(record.place, f"the answer '{gold}' is a letter and an option")
            if gold in options.keys:
                return letters[options.keys.index(gold)]
            if (mark := re.fullmatch(r"\(?([A-Za-z])[).]?", gold)) and mark[1].upper() in letters:
                return mark[1].upper()
            several = re.sub(r"[ ,;()]|\band\b", "", gold)
            if len(several) > 1 and {*several} <= {*letters} and gold not in options.texts:
                return ", ".join(sorted({*several}))
        number = int(gold.partition(".")[0]) if re.fullmatch(r"\d{1,2}(\.0)?", gold) else -1
        texts = [text.casefold() for text in options.texts]
        meanings = {"index": number, "position": number - 1}
        meanings["text"] = texts.index(gold.casefold()) if gold.casefold() in texts else -1
        possible = [how for how, at in meanings.items() if at in range(len(letters))]
        # Data sets that store a number mean an index. In a spreadsheet it is more often the text.
        usual = ("index", "text") if typed_as_number else ("text", "index")
        how = next(
            (one for one in ([self.gold_is] if self.gold_is else usual) if one in possible), None
        )
        if how is None:
            raise self._unclear(record.place, f"the answer {gold!r:.60} names none of the options")
        if meanings["index"] != meanings["text"]:
            self.readings[how] += 1
        if len(self.readings) > 1:
            raise self._unclear(
                record.place, "some answers are an option's index and some its text"
            )
        self.may_pass = min(self.may_pass, len(options.columns) == 1)  # a list counts from 0
        self.saw_zero |= number == 0 or "answer_index" in record.cells
        return letters[meanings[how]]

    def finish(self, source: str) -> None:
        """One row cannot show how it counts, and is taken to count as most data sets do."""
        if not (self.gold_is or self.saw_zero) and self.readings["index"] > self.may_pass:
            raise self._unclear(source, "the answers would count from 0, but none is 0")

    @staticmethod
    def _unclear(place: str, what: str) -> InputError:
        return InputError(
            f"{place}: {what}; say whether an answer is a letter, an index from 0, a position from "
            f"1 or an option's text, with {how_to_set('gold_is', 'letter|index|position|text')}"
        )
