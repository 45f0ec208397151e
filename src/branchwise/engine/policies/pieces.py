"""A stand-in for the tokenizer of a model that is known only by its text."""

import itertools
from typing import Any, ClassVar

USUAL_PIECE = 4  # characters


class PieceTokenizer:
    """A token is a piece of text, as the number that its bytes spell. So it needs no vocabulary."""

    name_or_path = chat_template = "(the back end's own)"
    eos_token_id, unk_token = 0, None
    added_tokens_decoder: ClassVar[dict[int, Any]] = {}
    all_special_tokens = ()

    def __len__(self) -> int:
        return 0

    def tokenize(self, text: str, count: int | None = None) -> list[str]:
        """In `count` even pieces, which may be empty."""
        count = count or -(-len(text) // USUAL_PIECE)
        bounds = (len(text) * number // max(count, 1) for number in range(count + 1))
        return [text[start:end] for start, end in itertools.pairwise(bounds)]

    def encode(self, text: str, count: int | None = None, **_: Any) -> list[int]:
        pieces = self.tokenize(text, count)
        return [int.from_bytes(f"\1{piece}".encode(errors="replace")) for piece in pieces]

    def decode(self, tokens: list[int], **_: Any) -> str:
        return "".join(one.to_bytes(-(-one.bit_length() // 8)).decode()[1:] for one in tokens)

    def apply_chat_template(self, messages: list[dict[str, str]], **_: Any) -> str:
        return "".join(f"{message['content']}\n" for message in messages)
