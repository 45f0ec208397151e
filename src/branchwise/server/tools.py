"""Tool calls: asking for them in the model's own template, reading them, and voting on them."""

import json
from collections.abc import Sequence
from typing import Any

from branchwise.files import Row
from branchwise.json_schemas import fits, grammar_of
from branchwise.search.node import Step
from branchwise.server.guard import Refusal
from branchwise.server.posing import check_fit
from branchwise.server.schemas import Chat, ChatMessage
from branchwise.solver.solver import Solver
from branchwise.tasks.grading.extraction import without_thinking
from branchwise.tasks.grading.structures import JsonGrader, spelled, values_in
from branchwise.tasks.problem import Problem


class CallGrader(JsonGrader):
    """A reply's answer is its list of calls, so all that call nothing vote together."""

    def __init__(self, request: Chat) -> None:
        self._required = request.tool_choice not in ("auto", "none")
        self._several = request.parallel_tool_calls
        named = getattr(request.tool_choice, "function", None)
        self._schemas = {  # of the tools that may be called; None where any arguments will do
            function.name: json.dumps(function.parameters) if function.strict else None
            for function in (tool.function for tool in request.tools)
            if request.tool_choice != "none" and (not named or function.name == named.name)
        }
        if self._required and not self._schemas:
            raise Refusal(400, "tool_choice names none of the tools", param="tool_choice")
        for schema in filter(None, self._schemas.values()):
            grammar_of(schema)

    def extract(self, solution: str) -> str | None:
        values = values_in(without_thinking(solution))
        objects = (one for value in values for one in (value if type(value) is list else [value]))
        calls = [*filter(None, map(_call, objects))]
        is_counted = (self._several or len(calls) < 2) and (calls or not self._required)
        return spelled(calls) if is_counted and all(map(self._is_allowed, calls)) else None

    def _is_allowed(self, call: Row) -> bool:
        if call["name"] not in self._schemas:
            return False
        schema = self._schemas[call["name"]]
        return not schema or fits(schema, spelled(call["arguments"]))


def _call(value: Any) -> Row | None:
    """Llama says `parameters` where the others say `arguments`."""
    match value:
        case {"name": str(name), "arguments": dict(given)} | {
            "name": str(name),
            "parameters": dict(given),
        }:
            return {"name": name, "arguments": given}
    return None


def pose_with_tools(solver: Solver, request: Chat) -> tuple[Problem, Step]:
    """The conversation is posed as it is, without the task's prompt."""
    tools = [
        tool.model_dump(exclude_none=True, exclude={"function": {"strict"}})
        for tool in request.tools
    ]
    if not solver.settings.host.takes_tokens:
        raise Refusal(400, "tools: this back end cannot do that", "unsupported_value", "tools")
    tokens = solver.engine.policy.codec.conversation(messages_in(request.messages), tools)
    check_fit(solver, tokens)
    asked = [one.turn().content for one in request.messages if one.role == "user"]
    question = next(reversed(asked), "")
    return Problem(question), Step(tuple(tokens), question)


def messages_in(messages: Sequence[ChatMessage]) -> list[Row]:
    """As chat templates take them, which is with the arguments parsed."""
    rows = []
    for message in messages:
        row = message.model_dump(include={"tool_calls", "tool_call_id"}, exclude_none=True)
        for function in (call["function"] for call in row.get("tool_calls", ())):
            function["arguments"] = next(values_in(function["arguments"]), {})
        rows.append(message.turn()._asdict() | {key: one for key, one in row.items() if one})
    return rows
