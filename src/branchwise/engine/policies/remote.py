"""The remote back end. Each draw is a streamed request of its own, so no server needs `n`.

Stop strings are not used, as servers disagree on whether the tokens of one are returned.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from branchwise.engine.backend import Site
from branchwise.engine.model_settings import Needs
from branchwise.engine.policies.openai_client import NATURAL_ENDS, Chunk, Servers
from branchwise.engine.policies.threaded import ThreadedPolicy
from branchwise.engine.policy import Draft, Pick
from branchwise.engine.tops import mark_of, marked
from branchwise.engine.trie import Cursor
from branchwise.errors import InputError, ServerError
from branchwise.verifiers.features import TOP_TOKENS

PROBE = "One, two, three,"


class RemotePolicy(ThreadedPolicy):
    def __init__(self, site: Site) -> None:
        name, codec, context, settings, options, _ = site
        self._servers = Servers(name, options)
        super().__init__(codec, min(context, self._servers.context or context), settings)
        self.is_paid = self._servers.is_paid
        self._probe = list(codec.steps([PROBE], finished=False)[0])
        sample = self._first_chunk(self._probe, 1) or self._servers.stream(
            next, self._probe, max_tokens=1
        )
        self._logprobs = sample.logprobs is not None
        self._top_tokens = 0  # the most that the server has been seen to give
        if sample.tokens and sample.text.strip() not in codec.text((*sample.tokens,)):
            raise InputError(f"the server's model has another tokenizer than {name}")

    def lacks(self, needs: Needs) -> str | None:
        top_tokens = needs.top_tokens
        if needs.logprobs and not self._logprobs:
            return "log-probabilities"
        if top_tokens > self._top_tokens:
            sample = self._first_chunk(self._probe, top_tokens)
            if sample is None or len(sample.top) < top_tokens:
                return f"the ids of the {top_tokens} likeliest tokens"
            self._top_tokens = top_tokens
        return None

    def likeliest(self, cursors: Sequence[Cursor], count: int) -> list[list[Pick]]:
        def top(cursor: Cursor) -> list[Pick]:
            options: dict[str, Any] = {"max_tokens": 1, "temperature": 0, "logprobs": count}
            picks = self._servers.stream(next, cursor.tokens, **options).top
            # Where the likeliest token ends the text, a server may say nothing of the others.
            return sorted(picks, key=lambda pick: -pick[1])[:count] or [(self.codec.end, 0.0)]

        for cursor in cursors:
            cursor.meter.tokens += 1
        return list(self._threads.map(top, cursors))

    def _first_chunk(self, prompt: list[int], logprobs: int) -> Chunk | None:
        """None if the server refuses to give that many log-probabilities."""
        try:
            return self._servers.stream(
                next, prompt, max_tokens=1, temperature=0, logprobs=logprobs
            )
        except ServerError as error:
            if error.status not in (400, 422):
                raise
            return None

    def draw(self, blank: Draft) -> Draft:
        def read(chunks: Iterator[Chunk]) -> Draft:
            draft = replace(blank, cursor=blank.cursor.fork())  # an attempt starts afresh
            mark = mark_of(draft.cursor.tokens) if self.tops else 0
            for token, logprob, top in self._picks(chunks):
                mark = marked(mark, token)
                if self.tops and top:
                    self.tops.keep(mark, 1, [[logprob for _, logprob in top]])
                if draft.order.cancelled or draft.append(self.codec, token, logprob):
                    return draft
            if not draft.drawn:
                raise ServerError(
                    "the server has no room for another token: raise its context", 400
                )
            draft.cut(self.codec)  # at a limit of the server's own
            return draft

        listed = {"logprobs": TOP_TOKENS if self.tops else 1} if self._logprobs else {}
        options = blank.sampling.of_any_back_end | listed
        # A spare token or two: a character in several tokens is sent only when it is whole.
        most = min(blank.max_tokens + 4, self.context - len(blank.cursor.tokens))
        return self._servers.stream(
            read,
            blank.cursor.tokens,
            lambda: blank.order.cancelled,
            seed=blank.seed,
            max_tokens=most,
            **options,
        )

    def _whole_characters(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """vLLM sends a character's first tokens before its text, so they wait for that."""
        held = None
        for chunk in chunks:
            if held:
                tokens = [*(held.tokens or ()), *(chunk.tokens or ())]
                logprobs = [*(held.logprobs or ()), *(chunk.logprobs or ())]
                chunk = Chunk(held.text + chunk.text, tokens, logprobs, held.top, chunk.finish)
            # A busy server sends several tokens at once, so whole characters may come before it.
            own = self.codec.text((*(chunk.tokens or ()),))
            is_partial = own.endswith("\N{REPLACEMENT CHARACTER}") and chunk.text.strip() in own
            if is_partial and not chunk.finish:
                held = chunk
            else:
                held = None
                yield chunk

    def _picks(self, chunks: Iterator[Chunk]) -> Iterator[tuple[int, float, list[Pick]]]:
        """The server's tokens if it names them all, or else each step's text encoded again.

        Each comes with its log-probability, and with the likeliest tokens if those are known.
        """
        codec, text, logprob = self.codec, "", 0.0
        for chunk in self._whole_characters(chunks):
            named = chunk.tokens and chunk.logprobs and not text
            if named and chunk.text.strip() in codec.text((*(chunk.tokens or ()),)):
                tops = itertools.chain([chunk.top], itertools.repeat([]))
                yield from zip(chunk.tokens or (), chunk.logprobs or (), tops, strict=False)
                continue
            text, logprob = text + chunk.text, logprob + sum(chunk.logprobs or ())
            if text and (chunk.tokens or chunk.finish or codec.format.separator in text.lstrip()):
                (tokens,) = codec.steps([text], finished=False)
                yield from ((token, logprob / len(tokens), []) for token in tokens)
                text, logprob = "", 0.0
        if chunk.finish in NATURAL_ENDS:
            yield codec.end, 0.0, []
