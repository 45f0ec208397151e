"""JSON Schemas as grammars. llguidance fetches no reference, and bounds its own work."""

import functools
import json

from llguidance import LLMatcher, LLTokenizer

from branchwise.errors import InputError

_EXACT = {"lenient": False, "coerce_one_of": False}  # whatever the schema itself asks for


@functools.lru_cache(maxsize=32)
def grammar_of(schema: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.loads(schema), overrides=_EXACT)  # type: ignore[arg-type]
        fault = LLMatcher.validate_grammar(grammar)
    except (ValueError, TypeError, RecursionError) as error:
        fault = str(error)
    if fault:
        raise InputError(f"this JSON Schema cannot be used: {fault.splitlines()[0]:.200}")
    return grammar


def fits(schema: str, text: str) -> bool:
    """Whether the text is JSON that fits, with its properties in the schema's order."""
    matcher = _matcher(schema).deep_copy()
    return matcher.consume_tokens([*text.strip().encode()]) and matcher.is_accepting()


@functools.lru_cache(maxsize=32)
def _matcher(schema: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), grammar_of(schema), log_level=0)
