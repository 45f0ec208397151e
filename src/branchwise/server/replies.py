"""An answer in the shapes of OpenAI's completions, whole or streamed."""

import time
import uuid
from collections.abc import Iterator

from branchwise.files import Row
from branchwise.server.schemas import Chat, Completion
from branchwise.server.service import Answer


class Reply:
    def __init__(self, request: Chat | Completion) -> None:
        self._request, self._chat = request, isinstance(request, Chat)
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, answer: Answer) -> Row:
        text, reason = self._text(answer)
        content = (
            {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        )
        kind = "chat.completion" if self._chat else "text_completion"
        return self._body(kind, content, reason) | _found(answer) | _usage(answer)

    def opening(self) -> Row:
        return self._chunk("", None, role="assistant")

    def chunks(self, answer: Answer) -> Iterator[Row]:
        text, reason = self._text(answer)
        yield from (self._chunk(line, None) for line in text.splitlines(keepends=True))
        yield self._chunk("", reason) | _found(answer)
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield self._chunk("", None) | {"choices": []} | _usage(answer)

    def _text(self, answer: Answer) -> tuple[str, str]:
        result, stop = answer.result, self._request.stop
        # A solution that states no answer is still the model's reply.
        text = result.solution or next((one.solution for one in result.candidates), "")
        for mark in [stop] if isinstance(stop, str) else stop or ():
            text = text.partition(mark)[0]
        return text, "stop" if result.status in ("ok", "no_answer") else "length"

    def _chunk(self, text: str, reason: str | None, **delta: str) -> Row:
        if self._chat:
            return self._body("chat.completion.chunk", {"delta": delta | {"content": text}}, reason)
        return self._body("text_completion", {"text": text}, reason)

    def _body(self, kind: str, content: Row, reason: str | None) -> Row:
        choice = {"index": 0, "logprobs": None, "finish_reason": reason} | content
        return self._head | {"object": kind, "choices": [choice]}


def _found(answer: Answer) -> Row:
    row = answer.result.row()
    return {"search": {key: row[key] for key in ("answer", "score", "status", "tokens")}}


def _usage(answer: Answer) -> Row:
    """Every sampled token counts, and not only those of the path returned."""
    prompt, sampled = answer.prompt_tokens, answer.result.tokens.sampled
    counts = {"prompt_tokens": prompt, "completion_tokens": sampled}
    return {"usage": counts | {"total_tokens": prompt + sampled}}
