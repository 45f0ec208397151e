"""Markdown's fenced blocks, as models really write them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# A fence opens a line or follows prose, or closes a line of code. Elsewhere it is in a string.
_FENCE = re.compile(r"(?m)(?:^[ \t]*(?:`{3,}|~{3,})|(?<![`\"'])`{3,})[ \t]*([\w+#-]*)[ \t]*\r?$\n?")
_ON_ONE_LINE = re.compile(r"```(?:[a-z]+ )?([^`\n]+)```")


class Segment(NamedTuple):
    start: int
    end: int
    fenced: bool


def segments(text: str) -> Iterator[Segment]:
    """The stretches between fences. A fence that names a language always opens a block."""
    start, fenced = 0, False
    for fence in _FENCE.finditer(text):
        yield Segment(start, fence.start(), fenced)
        start, fenced = fence.end(), bool(fence[1]) or not fenced
    yield Segment(start, len(text), fenced)


def code_blocks(text: str) -> list[str]:
    if (inline := _ON_ONE_LINE.findall(text)) and text.count("```") == 2 * len(inline):
        return inline
    blocks = [text[one.start : one.end] for one in segments(text) if one.fenced]
    if blocks and not any(map(str.strip, blocks)):  # the prompt has opened the only one
        return [text[: next(segments(text)).end]]
    return [block for block in blocks if block.strip()]
