"""The fields of a chat request that one server takes.

Hosts differ by model and from month to month, so they are not listed here. A host that refuses a
field names it, and from then on the field is left out or replaced.
"""

import re
from collections.abc import Collection
from typing import Any

from branchwise.engine.backend import Request
from branchwise.progress import notice_once

# A server is known by whom it names as its models' owner. Any other gets only standard fields.
LLAMA_CPP, OLLAMA, GOOGLE = "llamacpp", "library", "google"
VLLM_LIKE, OPENAI = ("vllm", "sglang"), ("openai", "system")
EFFORTS = ("none", "minimal", "low")  # a model that is not to think gets the first that it takes

NOT_TAKEN = re.compile(
    "unsupported|not support|unknown|unrecognized|deprecated|not permitted|not allowed|"
    "not enabled|extra_forbidden|only works in",
    re.IGNORECASE,
)
# What a refusal calls each field that a request can do without.
OPTIONAL = {
    "max_tokens": "max_completion_tokens",
    "reasoning_effort": "reasoning.effort|thinking",
    "logprobs": "logprobs",
    **{name: name for name in ("seed", "stream_options", "temperature", "top_p")},
}


class Dialect:
    def __init__(self, owners: Collection[Any], thinking: bool, fixed: Collection[str]) -> None:
        """The fields in `fixed` are the user's own."""
        known = LLAMA_CPP, OLLAMA, GOOGLE, *VLLM_LIKE, *OPENAI
        self.kind = next((one for one in known if one in owners), None)
        self.shows_all = self.kind in (LLAMA_CPP, OLLAMA, *VLLM_LIKE)  # of its reasoning
        # vLLM hands a begun turn to the chat template, which closes or drops its thinking.
        self.continues = self.shows_all and not (thinking and self.kind in VLLM_LIKE)
        self._thinking, self._fixed = thinking, fixed
        self._refused = {"max_tokens"} if self.kind in OPENAI else set()
        self._refused_efforts: set[str] = set()

    def fields(self, request: Request) -> dict[str, Any]:
        """Those that are None are not to be sent."""
        begun = [{"role": "assistant", "content": request.begun}] * bool(request.begun)
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        fields = {
            "messages": [*request.messages, *begun],
            "stream_options": {"include_usage": True},
            limit: request.max_tokens,
            "seed": request.seed,
            "temperature": request.temperature,
            # Claude refuses it beside a temperature, and the others would use one of their own.
            "top_p": request.top_p if request.top_p < 1 or self.shows_all else None,
        }
        if request.top_tokens and "logprobs" not in self._refused:
            fields |= {"logprobs": True, "top_logprobs": request.top_tokens}
        return fields | self._particular(request) | dict.fromkeys(self._refused)

    def _particular(self, request: Request) -> dict[str, Any]:
        # Unless they are told, these servers apply a penalty and cut-offs of their own.
        own = {"min_p": 0, "chat_template_kwargs": {"enable_thinking": self._thinking}}
        if self.kind == LLAMA_CPP:
            return own | {"top_k": request.top_k or 0, "repeat_penalty": 1}
        if self.kind in VLLM_LIKE:
            own |= {"top_k": request.top_k or -1, "repetition_penalty": 1}
            going_on = {"continue_final_message": True, "add_generation_prompt": False}
            return own | (going_on if request.begun else {})
        if request.top_k:
            notice_once("warning: this server is not known to take top_k, so it is not sent")
        efforts = (effort for effort in EFFORTS if effort not in self._refused_efforts)
        return {"reasoning_effort": next(efforts, None)} if self.kind and not self._thinking else {}

    def learn(self, refusal: str, sent: dict[str, Any]) -> None:
        named = (name for name, words in OPTIONAL.items() if re.search(words, refusal, re.I))
        name = next((name for name in named if name in sent and name not in self._fixed), None)
        if name is None or not NOT_TAKEN.search(refusal):
            return
        if name == "reasoning_effort":
            self._refused_efforts.add(sent[name])
            return
        self._refused.add(name)
        if name in ("temperature", "top_p"):
            notice_once(f"warning: this model takes no {name}, and samples with its own")
