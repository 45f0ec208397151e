"""Text that spells a control token, such as <|im_end|>, and has to stay text.

Quote what others wrote, put it into a prompt or a template, and then encode the whole. Each control
token that was typed is cut in two, and the pieces are encoded apart.
"""

import functools
import re
import uuid
from collections.abc import Callable
from typing import Any

_CUT = uuid.uuid4().hex  # which no one can type


def quoter(tokenizer: Any) -> Callable[[str], str]:
    added = tokenizer.added_tokens_decoder.values()
    controls = {*tokenizer.all_special_tokens, *(one.content for one in added if one.special)}
    spellings = "|".join(re.escape(token) for token in sorted(controls) if len(token) > 1)
    first_letter = re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)
    return functools.partial(first_letter.sub, rf"\g<0>{_CUT}")


def unquoted(text: str, *tokens: str) -> str:
    """With these tokens whole again."""
    for token in tokens:
        text = text.replace(f"{token[0]}{_CUT}{token[1:]}", token)
    return text


def encode(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    first, *rest = text.split(_CUT)
    tokens = list(tokenizer.encode(first, add_special_tokens=add_special_tokens, verbose=False))
    for piece in rest:
        tokens += tokenizer.encode(piece, add_special_tokens=False, verbose=False)
    return tokens
