"""An OpenAI-compatible chat route as a back end."""

from collections.abc import Iterable
from typing import Any

from branchwise.engine.backend import Backend, Reply, Request
from branchwise.engine.policies.openai_client import NATURAL_ENDS, Servers, check_finish, events_of
from branchwise.engine.policies.options import ServerOptions
from branchwise.progress import notice_once
from branchwise.tasks.thinking import CLOSE, OPEN, split_thinking

# A server is known by whom it names as its models' owner. Any other gets only standard fields.
LLAMA_CPP, OLLAMA, VLLM_LIKE, OPENAI = (
    "llamacpp",
    "library",
    ("vllm", "sglang"),
    ("openai", "system"),
)


class ChatEndpoint(Backend):
    def __init__(self, policy: str, options: ServerOptions, thinking: bool) -> None:
        super().__init__(policy)
        self._servers, self._thinking = Servers(policy, options), thinking
        owners = {one.get("owned_by") for one in self._servers.listed}
        self._kind = next(
            (one for one in (LLAMA_CPP, OLLAMA, *VLLM_LIKE, *OPENAI) if one in owners), None
        )
        self._parts_thinking = False  # whether it has been seen to send thinking apart
        self.continues = self._kind in (LLAMA_CPP, OLLAMA, *VLLM_LIKE)

    def reply(self, request: Request) -> Reply:
        begun = [{"role": "assistant", "content": request.begun}] * bool(request.begun)
        body = {"model": self._servers.model, "messages": [*request.messages, *begun]}
        body |= self._fields(request) | {"stream": True, "stream_options": {"include_usage": True}}

        def attempt(client: Any) -> Reply:
            with events_of(client, "/chat/completions", body) as events:
                return self._read(events, request)

        return self._servers.call(attempt, lambda: request.is_enough(""))

    def _fields(self, request: Request) -> dict[str, Any]:
        limit = "max_completion_tokens" if self._kind in OPENAI else "max_tokens"
        fields: dict[str, Any] = {limit: request.max_tokens, "seed": request.seed}
        fields |= {"temperature": request.temperature, "top_p": request.top_p}
        # Unless they are told, these servers apply a penalty and cut-offs of their own.
        own = {"min_p": 0, "chat_template_kwargs": {"enable_thinking": self._thinking}}
        if self._kind == LLAMA_CPP:
            return fields | own | {"top_k": request.top_k or 0, "repeat_penalty": 1}
        if self._kind in VLLM_LIKE:
            fields |= own | {"top_k": request.top_k or -1, "repetition_penalty": 1}
            going_on = {"continue_final_message": True, "add_generation_prompt": False}
            return fields | (going_on if request.begun else {})
        if request.top_k:
            notice_once("warning: this server is not known to take top_k, so it is not sent")
        unthinking = self._kind == OLLAMA and not self._thinking
        return fields | ({"reasoning_effort": "none"} if unthinking else {})

    def _read(self, events: Iterable[dict[str, Any]], request: Request) -> Reply:
        text, finish, chunks, tokens = "", None, 0, None
        is_thinking = self._parts_thinking and split_thinking(request.begun).is_open
        for event in events:
            tokens = (event.get("usage") or {}).get("completion_tokens") or tokens
            for choice in event.get("choices") or ():
                delta, finish = choice.get("delta") or {}, choice.get("finish_reason") or finish
                if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                    is_first = not (is_thinking or request.begun)
                    text, is_thinking = text + f"{OPEN}\n" * is_first + thought, True
                    self._parts_thinking = True
                if content := delta.get("content"):
                    text, is_thinking = text + f"\n{CLOSE}\n\n" * is_thinking + content, False
                chunks += bool(thought or content)
            if not finish and request.is_enough(self._new(text, request)):
                return Reply(self._new(text, request), False, chunks)
        if not finish:
            raise EOFError
        check_finish(finish)
        finished = finish in NATURAL_ENDS
        return Reply(self._new(text, request), finished, tokens or chunks + finished)

    def _new(self, text: str, request: Request) -> str:
        """llama.cpp sends the begun turn back before the rest."""
        if self._kind != LLAMA_CPP:
            return text
        begun = request.begun if text.startswith(OPEN) else request.begun.removeprefix(f"{OPEN}\n")
        return "" if begun.startswith(text) else text.removeprefix(begun)
