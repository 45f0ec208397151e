"""A policy that takes and gives only text: a chat endpoint, or a back end of the user's own."""

import itertools
from collections.abc import Iterator, Sequence

from branchwise.engine.backend import Backend, Reply, Request
from branchwise.engine.model_settings import ModelSettings, Needs
from branchwise.engine.policies.pieces import USUAL_PIECE, PieceTokenizer
from branchwise.engine.policies.threaded import ThreadedPolicy
from branchwise.engine.policy import Draft, Pick
from branchwise.engine.tops import Tops, marks_of
from branchwise.engine.trie import Cursor
from branchwise.errors import InputError
from branchwise.tasks.format import Codec, Turn, messages_of
from branchwise.verifiers.features import TOP_TOKENS

CONTINUING = "the continuing of a begun turn"
PROBE, PROBE_TOKENS = "Say yes.", 16


class TextPolicy(ThreadedPolicy):
    reads_any_tops = False

    def __init__(
        self, writer: Backend, codec: Codec, context: int, settings: ModelSettings
    ) -> None:
        super().__init__(codec, context, settings)
        self._writer, self.is_paid = writer, writer.is_paid

    def lacks(self, needs: Needs) -> str | None:
        if needs.logprobs or needs.top_tokens:
            return "log-probabilities"
        lacks = needs.continuing and not self._writer.continues
        return f"{CONTINUING} (as backend=remote has it)" if lacks else None

    def keep_tops(self) -> bool:
        reply = self._writer.reply(Request.of(PROBE, PROBE_TOKENS)._replace(top_tokens=TOP_TOKENS))
        if isinstance(reply, Reply) and any(len(top) >= TOP_TOKENS for _, top in reply.tops):
            self.tops = Tops(len(self.codec.tokenizer))
        return self.tops is not None

    def likeliest(self, cursors: Sequence[Cursor], count: int) -> list[list[Pick]]:
        raise InputError(
            f"backend={self.backend} cannot give the likeliest tokens of a text that it is given; "
            "name a local copy of the model as the policy, and set served_as"
        )

    def draw(self, blank: Draft) -> Draft:
        draft, codec, request = blank, self.codec, blank.order.request
        root = request.draws[draft.draws[0]].parent.path()[0].step
        path = draft.cursor.tokens[draft.start :]
        if path and not self._writer.continues:
            raise InputError(f"this search needs {CONTINUING}, which this back end does not give")
        open_step = codec.text((*draft.cursor.tokens[draft.step_start :],))

        def is_enough(text: str) -> bool:
            ended = request.until == "step" and codec.format.step_end(open_step + text)
            return draft.order.cancelled or bool(ended)

        messages = messages_of([Turn(*turn) for turn in root.turns])
        begun = codec.whole_text(path) if path else ""
        how, most = draft.sampling.of_any_back_end, draft.max_tokens
        asked = Request(messages, begun, most, **how, seed=draft.seed, is_enough=is_enough)
        reply = self._writer.reply(asked._replace(top_tokens=TOP_TOKENS if self.tops else 0))
        reply = Reply(reply) if isinstance(reply, str) else reply
        if not (isinstance(reply, Reply) and isinstance(reply.text, str)):
            raise InputError(f"backend={self.backend} gave {reply!r:.60}, and not a text or Reply")
        if not any(draft.append(codec, token, 0.0) for token in self._tokens(reply, open_step)):
            draft.cut(codec)
        if self.tops:
            _keep_tops(self.tops, draft, reply)
        return draft

    def _tokens(self, reply: Reply, open_step: str) -> Iterator[int]:
        """No token spans the end of a step."""
        codec, text = self.codec, open_step + reply.text
        bounds = codec.format.step_bounds(text)
        bounds[0] = len(open_step)
        steps = [text[start:end] for start, end in itertools.pairwise(bounds)]
        if isinstance(codec.tokenizer, PieceTokenizer):
            # The end is a token too. Each step gets one, and the rest by its length.
            count = (reply.tokens or len(reply.text) // USUAL_PIECE) - reply.finished
            spare = max(count - len(steps), 0)
            ends = [spare * (end - bounds[0]) // max(len(reply.text), 1) for end in bounds[:-1]]
            for step, (first, last) in zip(steps, itertools.pairwise([*ends, spare]), strict=True):
                yield from codec.tokenizer.encode(step, 1 + last - first)
        else:
            yield from itertools.chain(*codec.steps(steps, finished=False, foreign=True))
        if reply.finished:
            yield codec.end
        elif not reply.text and not isinstance(codec.tokenizer, PieceTokenizer):
            # No step may be empty.
            yield from codec.steps(["\N{REPLACEMENT CHARACTER}"], finished=False)[0]


def _keep_tops(tops: Tops, draft: Draft, reply: Reply) -> None:
    """Each step gets those of the server's tokens that begin in its text."""
    marks, begins = marks_of(draft.cursor.tokens), 0
    end = len(draft.cursor.tokens) - sum(len(step.tokens) for step in draft.steps)
    for step in draft.steps:
        end, ends = end + len(step.tokens), begins + len(step.text) + step.finished
        own = [top for place, top in reply.tops if begins <= place < ends]
        tops.keep(marks[end], len(step.tokens), own)
        begins = ends
