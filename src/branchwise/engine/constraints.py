"""Keeping a draw to the tokens with which it can still fit its JSON Schema."""

import functools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from branchwise.engine.policy import Draft
from branchwise.json_schemas import grammar_of
from branchwise.tasks.format import Codec


class Constraints:
    def __init__(self, codec: Codec, vocabulary: int) -> None:
        self._codec, self._vocabulary = codec, vocabulary
        self._start = functools.lru_cache(maxsize=32)(self._new_matcher)
        # Each with the position up to which it has read its row.
        self._matchers: WeakKeyDictionary[Draft, tuple[LLMatcher, int]] = WeakKeyDictionary()

    def applied(self, rows: Sequence[Draft], logits: torch.Tensor) -> torch.Tensor:
        bound = [at for at, row in enumerate(rows) if row.sampling.json_schema]
        if not bound or self._codec.format.thinking or self._codec.opens_thinking:
            return logits
        banned = np.zeros(logits.shape, bool)
        for at in bound:
            banned[at] = ~self._allowed(rows[at])
        return logits.masked_fill(torch.from_numpy(banned).to(logits.device), -torch.inf)

    def _allowed(self, row: Draft) -> np.ndarray:
        fresh = row not in self._matchers and self._start(row.sampling.json_schema).deep_copy()
        matcher, read = (fresh, row.start) if fresh else self._matchers[row]
        matcher.consume_tokens(row.cursor.tokens[read:])
        self._matchers[row] = matcher, len(row.cursor.tokens)
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: self._vocabulary] > 0
        if not allowed.any():  # a dead end, which then has no answer
            allowed[self._codec.end] = True
        return allowed

    def _new_matcher(self, schema: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar_of(schema), log_level=0)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        codec = self._codec
        ends = [codec.end, *sorted(codec.stops - {codec.end})]
        return from_tokenizer(codec.tokenizer, max(self._vocabulary, len(codec.tokenizer)), ends)
