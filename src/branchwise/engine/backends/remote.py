"""The remote back end. Each draw is a streamed request of its own, so no server needs `n`.

Stop strings are not used, as servers disagree on whether the tokens of one are returned.
"""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from branchwise.engine.backends.servers import Chunk, Servers
from branchwise.engine.policy import Completed, Draft, Order, Pick, Policy
from branchwise.engine.settings import EngineSettings
from branchwise.engine.trie import Cursor, Meter
from branchwise.errors import InputError, ServerError
from branchwise.tasks.format import Codec

WAIT_SECONDS = 0.05  # a step's longest, so that the engine can admit and drop problems
PROBE = "One, two, three,"


class RemotePolicy(Policy):
    def __init__(self, name: str, codec: Codec, context: int, settings: EngineSettings) -> None:
        super().__init__(codec, context)
        self._servers = Servers(name, settings)
        self._threads = ThreadPoolExecutor(settings.concurrency)
        self._running: dict[Future[Draft], Order] = {}
        self._probe = list(codec.steps([PROBE], finished=False)[0])
        sample = self._first_chunk(self._probe, 1) or self._servers.stream(
            next, self._probe, max_tokens=1
        )
        self._logprobs = sample.logprobs is not None
        self._top_tokens = 0  # the most that the server has been seen to give
        if sample.tokens and sample.text.strip() not in codec.text((*sample.tokens,)):
            raise InputError(f"the server's model has another tokenizer than {name}")

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def lacks(self, logprobs: bool, top_tokens: int) -> str | None:
        if logprobs and not self._logprobs:
            return "log-probabilities"
        if top_tokens > self._top_tokens:
            sample = self._first_chunk(self._probe, top_tokens)
            if sample is None or len(sample.top) < top_tokens:
                return f"the ids of the {top_tokens} likeliest tokens"
            self._top_tokens = top_tokens
        return None

    def submit(self, order: Order) -> None:
        for number in range(len(order.request.draws)):
            self._running[self._threads.submit(self._draw, Draft.of(order, [number]))] = order

    def step(self) -> Completed:
        completed: Completed = []
        for future in wait(self._running, WAIT_SECONDS, FIRST_COMPLETED).done:
            if completed and future.exception():
                continue  # raised at the next step, so that these answers are not lost
            order = self._running.pop(future)
            try:
                draft = future.result()
            except ServerError as error:
                error.owner = order.owner if error.status else None
                raise
            order.meter.tokens += draft.drawn  # how much of the prefix was cached is not known
            completed += draft.deliver()
        return completed

    def cancel(self, owners: Collection[Any]) -> None:
        for future in [f for f, order in self._running.items() if order.owner in owners]:
            future.cancel()
            self._running.pop(future).cancelled = True

    def likeliest(self, cursors: Sequence[Cursor], count: int) -> list[list[Pick]]:
        def top(cursor: Cursor) -> list[Pick]:
            options = {"max_tokens": 1, "temperature": 0, "logprobs": count}
            picks = self._servers.stream(next, cursor.tokens, **options).top
            # Where the likeliest token ends the text, a server may say nothing of the others.
            return sorted(picks, key=lambda pick: -pick[1])[:count] or [(self.codec.end, 0.0)]

        for cursor in cursors:
            cursor.meter.tokens += 1
        return list(self._threads.map(top, cursors))

    def likelihoods(
        self, wanted: Sequence[tuple[Sequence[int], Sequence[int], Meter]]
    ) -> list[list[float]]:
        raise InputError("backend=remote cannot give the likelihood of a given text")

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

    def _draw(self, blank: Draft) -> Draft:
        def read(chunks: Iterator[Chunk]) -> Draft:
            draft = replace(blank, cursor=blank.cursor.fork())  # an attempt starts afresh
            for pick in self._picks(chunks):
                if draft.order.cancelled or draft.append(self.codec, *pick):
                    return draft
            if not draft.drawn:
                raise ServerError(
                    "the server has no room for another token: raise its context", 400
                )
            draft.cut(self.codec)  # at a limit of the server's own
            return draft

        options = blank.sampling._asdict() | ({"logprobs": 1} if self._logprobs else {})
        # A spare token or two: a character in several tokens is sent only when it is whole.
        most = min(blank.max_tokens + 4, self.context - len(blank.cursor.tokens))
        return self._servers.stream(
            read, blank.cursor.tokens, seed=blank.seed, max_tokens=most, **options
        )

    def _picks(self, chunks: Iterator[Chunk]) -> Iterator[Pick]:
        """The server's tokens if it names them all, or else each step's text encoded again."""
        codec, text, logprob = self.codec, "", 0.0
        for chunk in chunks:
            named = chunk.tokens and chunk.logprobs and not text
            if named and chunk.text.strip() in codec.text((*(chunk.tokens or ()),)):
                yield from zip(chunk.tokens or (), chunk.logprobs or (), strict=False)
                continue
            text, logprob = text + chunk.text, logprob + sum(chunk.logprobs or ())
            if text and (chunk.tokens or chunk.finish or codec.format.separator in text.lstrip()):
                (tokens,) = codec.steps([text], finished=False)
                yield from ((token, logprob / len(tokens)) for token in tokens)
                text, logprob = "", 0.0
        if chunk.finish != "length":
            yield codec.end, 0.0
