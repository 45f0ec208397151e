"""An answer in the shapes of OpenAI's completions, whole or streamed."""

import json
import time
import uuid
from collections import defaultdict
from typing import Protocol

from branchwise.files import Row
from branchwise.server.guard import Refusal
from branchwise.server.log import new_id
from branchwise.server.schemas import Chat, Completion
from branchwise.server.service import Answer, Choice, Piece
from branchwise.server.texts import Parted
from branchwise.tasks.thinking import split_thinking


class Reply(Protocol):
    """All but `whole` give server-sent events."""

    id: str

    def whole(self, answer: Answer) -> Row: ...

    def opening(self) -> str: ...

    def piece(self, piece: Piece) -> str: ...

    def closing(self, answer: Answer) -> str: ...

    def failure(self, refusal: Refusal) -> str: ...


class CompletionReply:
    def __init__(self, request: Chat | Completion) -> None:
        self._request, self._chat = request, isinstance(request, Chat)
        self._parted: dict[int, Parted] = defaultdict(Parted)
        self.id = new_id("chatcmpl-" if self._chat else "cmpl-")
        self._head = {
            "id": self.id,
            "object": "chat.completion" if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, answer: Answer) -> Row:
        choices = []
        for index, choice in enumerate(answer.choices):
            thinking, reply, _ = split_thinking(choice.text)
            message: Row = {"role": "assistant", "content": reply} | _reasoning(thinking)
            message |= {"content": None, "tool_calls": _calls(choice)} if choice.calls else {}
            content = {"message": message} if self._chat else {"text": choice.text}
            choices.append({"index": index, "logprobs": None} | content | _ending(choice))
        return self._head | {"choices": choices, "search": choices[0]["search"]} | _usage(answer)

    def opening(self) -> str:
        count = self._request.n * len(self._request.prompts())
        return "".join(self._chunk([self._delta(n, "", role="assistant")]) for n in range(count))

    def piece(self, piece: Piece) -> str:
        return self._chunk([self._news(*piece)])

    def closing(self, answer: Answer) -> str:
        chunks = [
            self._chunk([self._delta(index, "", tool_calls=_calls(choice, numbered=True))])
            for index, choice in enumerate(answer.choices)
            if choice.calls
        ]
        chunks += [
            self._chunk([self._news(index, "", True) | _ending(choice)], search=choice.search)
            for index, choice in enumerate(answer.choices)
        ]
        if self._request.stream_options.include_usage:
            chunks.append(self._chunk([], **_usage(answer)))
        return "".join(chunks) + "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> str:
        return f"data: {refusal.body()}\n\n"

    def _news(self, index: int, text: str, is_last: bool = False) -> Row:
        thinking, reply = self._parted[index].more(text, is_last) if self._chat else ("", text)
        return self._delta(index, reply, **_reasoning(thinking))

    def _delta(self, index: int, text: str, **more: object) -> Row:
        content = {"delta": more | {"content": text}} if self._chat else {"text": text}
        return {"index": index, "logprobs": None, "finish_reason": None} | content

    def _chunk(self, choices: list[Row], **more: Row) -> str:
        kind = {"object": "chat.completion.chunk"} if self._chat else {}
        return f"data: {json.dumps(self._head | kind | {'choices': choices} | more)}\n\n"


def _reasoning(thinking: str) -> dict[str, str]:
    return {"reasoning_content": thinking} if thinking else {}


def _calls(choice: Choice, numbered: bool = False) -> list[Row]:
    return [
        {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        | {"function": call | {"arguments": json.dumps(call["arguments"])}}
        | ({"index": number} if numbered else {})
        for number, call in enumerate(choice.calls)
    ]


def _ending(choice: Choice) -> Row:
    reason = "tool_calls" if choice.calls else "stop" if choice.whole else "length"
    return {"finish_reason": reason, "search": choice.search}


def _usage(answer: Answer) -> Row:
    """Every sampled token counts, and not only those of the path returned."""
    prompt, sampled = answer.prompt_tokens, answer.sampled_tokens
    counts = {"prompt_tokens": prompt, "completion_tokens": sampled}
    return {"usage": counts | {"total_tokens": prompt + sampled}}
