"""A model's thinking, which comes before its reply. In our text it is always in <think> tags."""

import re
from typing import Any, NamedTuple

OPEN, CLOSE = "<think>", "</think>"
CLOSING = f"\n{CLOSE}\n\n"  # as models write it
# How other families mark it, each known by a token that its vocabulary has.
OTHER_MARKS = {
    "[THINK]": ("[THINK]", "[/THINK]"),
    "<seed:think>": ("<seed:think>", "</seed:think>"),
    "<|channel>": ("<|channel>thought", "<channel|>"),
    "<|channel|>": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}
REPLY_AT_ONCE = "<|channel|>final<|message|>"  # gpt-oss, when it does not think


class Parts(NamedTuple):
    thinking: str
    reply: str
    is_open: bool  # whether the text ends inside the thinking


def split_thinking(text: str) -> Parts:
    if not text.lstrip().startswith(OPEN):
        return Parts("", text, False)
    thinking, closed, reply = text.lstrip().removeprefix(OPEN).partition(CLOSE)
    return Parts(thinking.strip(), reply.lstrip(), not closed)


def without_unfinished(text: str, *marks: str) -> str:
    """Without the beginning of a mark at its end."""
    starts = (mark[:size] for mark in marks for size in range(1, len(mark)))
    return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))


class Marks:
    """Turns a model's own marks into our tags and back. Decoding would drop control tokens."""

    def __init__(self, tokenizer: Any) -> None:
        added = {one.content: one.special for one in tokenizer.added_tokens_decoder.values()}
        self._own = next((OTHER_MARKS[one] for one in OTHER_MARKS if one in added), (OPEN, CLOSE))
        self._tokenizer, self.has_channels = tokenizer, "<|channel|>" in added
        controls = {*tokenizer.all_special_tokens, *filter(added.get, added)} - {OPEN, CLOSE}
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._plain = self._own == (OPEN, CLOSE) and not added.get(CLOSE)
        # A mark of several tokens shows only once it is whole.
        self._long = [mark for mark in self._own if mark not in added]

    def decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=self._plain, clean_up_tokenization_spaces=False
        )
        if self._plain:
            return text
        text = self.ours(text).replace(REPLY_AT_ONCE, "")
        whole = without_unfinished(text, *self._long)
        return self._controls.sub("", whole if self._controls.match(text, len(whole)) else text)

    def ours(self, text: str) -> str:
        return text.replace(self._own[1], CLOSE).replace(self._own[0], OPEN)

    def theirs(self, text: str) -> str:
        return text.replace(CLOSE, self._own[1]).replace(OPEN, self._own[0])
