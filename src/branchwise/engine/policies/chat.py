"""An OpenAI-compatible chat route as a back end."""

import json
from collections.abc import Iterable
from typing import Any

from branchwise.engine.backend import Backend, Reply, Request
from branchwise.engine.policies.allowance import Bill
from branchwise.engine.policies.dialect import LLAMA_CPP, Dialect
from branchwise.engine.policies.openai_client import NATURAL_ENDS, Servers, check_finish, events_of
from branchwise.engine.policies.options import ServerOptions
from branchwise.errors import ServerError
from branchwise.progress import notice_once
from branchwise.tasks.thinking import CLOSE, OPEN, split_thinking

HIDDEN_TOKENS = 8192  # for a model that reasons out of sight, even when it is told not to
AT_THE_LIMIT = ("length", "max_tokens")
BYTES_A_TOKEN = 3  # of a prompt, until the server has counted it


class ChatEndpoint(Backend):
    def __init__(self, policy: str, options: ServerOptions, thinking: bool) -> None:
        super().__init__(policy)
        self._servers = Servers(policy, options)
        owners = {one.get("owned_by") for one in self._servers.listed}
        self._dialect = Dialect(owners, thinking, options.request_fields)
        self._parts_thinking = False  # whether it has been seen to send thinking apart
        self._thinking, self._room = thinking, 0  # beyond a request's own limit
        self.continues, self.is_paid = self._dialect.continues, self._servers.is_paid

    def reply(self, request: Request) -> Reply:
        while True:
            widened = request._replace(max_tokens=request.max_tokens + self._room)
            try:
                reply, hidden = self._ask(body := self._body(widened), widened)
            except ServerError as error:
                if error.status in (400, 422):
                    self._dialect.learn(str(error), body)
                if self._body(widened) == body:
                    raise
                continue
            if not hidden or self._thinking or widened != request:
                # What was hidden may be far more than a solution can hold.
                return reply._replace(tokens=min(reply.tokens or 0, request.max_tokens))
            self._room = HIDDEN_TOKENS
            notice_once(
                f"{self._servers.model} reasons out of sight, so each request gets "
                f"{HIDDEN_TOKENS:,} more tokens, which only token_cap counts in full"
            )

    def _body(self, request: Request) -> dict[str, Any]:
        return self._servers.body(self._dialect.fields(request))

    def _ask(self, body: dict[str, Any], request: Request) -> tuple[Reply, bool]:
        prompt = len(json.dumps(body["messages"], ensure_ascii=False).encode()) // BYTES_A_TOKEN

        def attempt(client: Any) -> tuple[Reply, bool]:
            with (
                self._servers.allowance.spending(prompt + request.max_tokens) as bill,
                events_of(client, "/chat/completions", body) as events,
            ):
                bill.tokens = prompt
                return self._read(events, request, bill)

        return self._servers.call(attempt, lambda: request.is_enough(""))

    def _read(
        self, events: Iterable[dict[str, Any]], request: Request, bill: Bill
    ) -> tuple[Reply, bool]:
        """The reply, and whether it was cut short by reasoning that it does not show."""
        text, finish, chunks, tops = "", None, 0, []
        usage: dict[str, Any] = {}
        is_thinking = self._parts_thinking and split_thinking(request.begun).is_open
        for event in events:
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                delta, finish = choice.get("delta") or {}, choice.get("finish_reason") or finish
                if request.top_tokens:
                    tops += [(len(self._new(text, request)), top) for top in _tops(choice)]
                if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                    is_first = not (is_thinking or request.begun)
                    text, is_thinking = text + f"{OPEN}\n" * is_first + thought, True
                    self._parts_thinking = True
                if content := delta.get("content"):
                    text, is_thinking = text + f"\n{CLOSE}\n\n" * is_thinking + content, False
                chunks += bool(thought or content)
                bill.tokens += bool(thought or content)
            if not finish and request.is_enough(self._new(text, request)):
                return Reply(self._new(text, request), False, chunks, tops), False
        if not finish:
            raise EOFError
        bill.tokens = usage.get("total_tokens") or bill.tokens
        check_finish(finish)
        finished = finish in NATURAL_ENDS
        tokens = usage.get("completion_tokens") or chunks + finished
        may_hide = finish in AT_THE_LIMIT and not (self._parts_thinking or self._dialect.shows_all)
        hidden = may_hide and _has_hidden(usage, text)
        return Reply(self._new(text, request), finished, tokens, tops), hidden

    def _new(self, text: str, request: Request) -> str:
        """llama.cpp sends the begun turn back before the rest."""
        if self._dialect.kind != LLAMA_CPP:
            return text
        begun = request.begun if text.startswith(OPEN) else request.begun.removeprefix(f"{OPEN}\n")
        return "" if begun.startswith(text) else text.removeprefix(begun)


def _tops(choice: dict[str, Any]) -> list[list[float]]:
    given = choice.get("logprobs")
    entries = given.get("content") or () if isinstance(given, dict) else ()
    return [[one["logprob"] for one in entry.get("top_logprobs") or ()] for entry in entries]


def _has_hidden(usage: dict[str, Any], text: str) -> bool:
    """OpenAI counts such tokens apart, Gemini only in the total, and others not at all."""
    counted = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    total, *parts = (usage.get(f"{part}_tokens") or 0 for part in ("total", "prompt", "completion"))
    return bool(counted or total > sum(parts) or not text)
