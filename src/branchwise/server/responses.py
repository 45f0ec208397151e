"""An answer in the shapes of OpenAI's Responses API, whole or streamed."""

import itertools
import json
import time
import uuid
from typing import Any

from branchwise.files import Row
from branchwise.server.guard import Refusal
from branchwise.server.log import new_id
from branchwise.server.schemas import ResponseRequest
from branchwise.server.service import Answer, Piece
from branchwise.server.texts import Parted
from branchwise.tasks.thinking import split_thinking


class ResponseReply:
    def __init__(self, request: ResponseRequest) -> None:
        self.id, self._item = new_id("resp_"), f"msg_{uuid.uuid4().hex}"
        self._place = {"item_id": self._item, "output_index": 0, "content_index": 0}
        self._numbers, self._parted = itertools.count(), Parted()
        self._begun: Row = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "tools": [],
            "tool_choice": "none",
            "parallel_tool_calls": False,
        }

    def whole(self, answer: Answer) -> Row:
        (choice,), prompt, sampled = answer
        thinking, reply, _ = split_thinking(choice.text)
        reasoning = {"id": self._item.replace("msg", "rs"), "type": "reasoning", "summary": []}
        thought = [reasoning | {"content": [{"type": "reasoning_text", "text": thinking}]}]
        status = "completed" if choice.whole else "incomplete"
        return self._begun | {
            "status": status,
            "incomplete_details": None if choice.whole else {"reason": "max_output_tokens"},
            "output": [self._message(status, [_part(reply)]), *thought * bool(thinking)],
            "search": choice.search,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": sampled,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + sampled,
            },
        }

    def opening(self) -> str:
        item = self._message("in_progress", [])
        return (
            self._event("response.created", response=self._begun)
            + self._event("response.output_item.added", output_index=0, item=item)
            + self._event("response.content_part.added", part=_part(""), **self._place)
        )

    def piece(self, piece: Piece) -> str:
        return self._delta(self._parted.more(piece.text)[1])

    def _delta(self, text: str) -> str:
        kind = "response.output_text.delta"
        return self._event(kind, delta=text, logprobs=[], **self._place) if text else ""

    def closing(self, answer: Answer) -> str:
        response, text = self.whole(answer), split_thinking(answer.choices[0].text).reply
        return (
            self._delta(self._parted.more("", is_last=True)[1])
            + self._event("response.output_text.done", text=text, logprobs=[], **self._place)
            + self._event("response.content_part.done", part=_part(text), **self._place)
            + self._event("response.output_item.done", output_index=0, item=response["output"][0])
            + self._event(f"response.{response['status']}", response=response)
        )

    def failure(self, refusal: Refusal) -> str:
        return self._event("error", code=refusal.code, message=str(refusal), param=refusal.param)

    def _message(self, status: str, parts: list[Row]) -> Row:
        message = {"id": self._item, "type": "message", "role": "assistant", "status": status}
        return message | {"content": parts}

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": kind, "sequence_number": next(self._numbers)} | fields
        return f"event: {kind}\ndata: {json.dumps(data)}\n\n"


def _part(text: str) -> Row:
    return {"type": "output_text", "text": text, "annotations": []}
