"""Fields of OpenAI's API that clients send unasked, and the values at which they change nothing."""

from collections.abc import Mapping
from typing import Any

from pydantic import model_validator

from branchwise.server.guard import Refusal
from branchwise.settings import Settings, unknown

# Labels, hints for billing and caching, and options of features that are not in use. `store` is
# true unless it is given, and whatever would read a stored response is refused.
IGNORED = {
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control", "include_obfuscation"),
    *("name", "id", "status", "phase", "annotations", "summary", "max_tool_calls"),
    *("reasoning_content", "prompt_cache_options", "store"),
}
NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("presence_penalty", "frequency_penalty", "min_p", "min_tokens")},
    **{name: [1] for name in ("best_of", "repetition_penalty")},
    **{name: [False] for name in ("echo", "background", "ignore_eos", "top_logprobs")},
    **{name: [[]] for name in ("tools", "functions", "tool_calls", "stop_token_ids")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    **{name: [""] for name in ("suffix", "refusal", "previous_response_id")},
    "logprobs": [False, []],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "truncation": ["disabled"],
    "include": [[], ["reasoning.encrypted_content"]],  # there is none to include
}


class Fields(Settings):
    """An object in a request. A null is as good as no field."""

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_fields(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        given = {key: value for key, value in values.items() if value is not None}
        for key in sorted(given.keys() - cls.model_fields.keys() - IGNORED):
            if key not in NEUTRAL:
                raise Refusal(400, unknown("setting", key, cls.model_fields), param=key[:80])
            if given[key] not in NEUTRAL[key]:
                message = f"{key}: this server cannot do that; leave it out"
                raise Refusal(400, message, "unsupported_value", key)
        return {key: value for key, value in given.items() if key in cls.model_fields}
