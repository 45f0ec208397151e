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

PARTS = {"reasoning": "reasoning_text", "message": "output_text"}  # by the kind of their item


class ResponseReply:
    def __init__(self, request: ResponseRequest) -> None:
        self.id, self._suffix = new_id("resp_"), uuid.uuid4().hex
        self._opened: list[str] = []  # the kinds of the items that the stream has begun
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
        status = "completed" if choice.whole else "incomplete"
        return self._begun | {
            "status": status,
            "incomplete_details": None if choice.whole else {"reason": "max_output_tokens"},
            "output": [
                *([self._item("reasoning", status, thinking)] if thinking else []),
                self._item("message", status, reply),
            ],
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
        return self._event("response.created", response=self._begun)

    def piece(self, piece: Piece) -> str:
        return self._deltas(piece.text)

    def closing(self, answer: Answer) -> str:
        response = self.whole(answer)
        events = self._deltas("", is_last=True) + self._open("message")
        for item in response["output"]:
            (part,), place = item["content"], self._place(item["type"])
            done: Row = {"text": part["text"]} | ({"logprobs": []} if "annotations" in part else {})
            events += self._event(f"response.{part['type']}.done", **done, **place)
            events += self._event("response.content_part.done", part=part, **place)
            index = place["output_index"]
            events += self._event("response.output_item.done", output_index=index, item=item)
        return events + self._event(f"response.{response['status']}", response=response)

    def _deltas(self, text: str, is_last: bool = False) -> str:
        thought, reply = self._parted.more(text, is_last=is_last)
        return self._delta("reasoning", thought) + self._delta("message", reply)

    def _delta(self, kind: str, text: str) -> str:
        if not text:
            return ""
        opening = self._open(kind)
        more: Row = {"logprobs": []} if kind == "message" else {}
        name = f"response.{PARTS[kind]}.delta"
        return opening + self._event(name, delta=text, **more, **self._place(kind))

    def _open(self, kind: str) -> str:
        if kind in self._opened:
            return ""
        self._opened.append(kind)
        item, place = self._item(kind, "in_progress", ""), self._place(kind)
        begun = {"output_index": place["output_index"], "item": item | {"content": []}}
        added = self._event("response.output_item.added", **begun)
        return added + self._event("response.content_part.added", part=item["content"][0], **place)

    def _place(self, kind: str) -> Row:
        return {
            "item_id": self._id(kind),
            "output_index": self._opened.index(kind),
            "content_index": 0,
        }

    def _id(self, kind: str) -> str:
        return f"{'msg' if kind == 'message' else 'rs'}_{self._suffix}"

    def failure(self, refusal: Refusal) -> str:
        return self._event("error", code=refusal.code, message=str(refusal), param=refusal.param)

    def _item(self, kind: str, status: str, text: str) -> Row:
        item, part = {"id": self._id(kind), "type": kind}, {"type": PARTS[kind], "text": text}
        if kind == "reasoning":
            return item | {"summary": [], "content": [part]}
        content: list[Row] = [part | {"annotations": []}]
        return item | {"role": "assistant", "status": status, "content": content}

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": kind, "sequence_number": next(self._numbers)} | fields
        return f"event: {kind}\ndata: {json.dumps(data)}\n\n"
