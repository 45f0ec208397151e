"""What a request may say. None of it can name a file, a model or a class to load."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictInt, field_validator, model_validator

from branchwise.server.neutral import Fields
from branchwise.tasks.format import Turn

Text = Annotated[str, Field(min_length=1)]
MaybeText = Annotated[str, Field(min_length=0)]  # a constraint makes pydantic check the encoding
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(min_length=1)]
Few = Annotated[int, Field(ge=1, le=256)]
Length = Annotated[int, Field(ge=1, le=1 << 20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# A question by itself, in the model's tokens, or as the last of a conversation.
Prompt = str | list[int] | tuple[Turn, ...]

MOST_SEARCHES = 128  # of one request: its prompts, times n


class SearchOptions(Fields):
    """The search settings whose cost is bounded by the budget, or by the limits here."""

    n: Annotated[int, Field(ge=1, le=64)] | None = None
    beam: Few | None = None
    width: Few | None = None
    root_width: Few | None = None
    depth: Few | None = None
    step_tokens: Annotated[int, Field(ge=1, le=4096)] | None = None
    simulations: Annotated[int, Field(ge=1, le=64)] | None = None
    merge: Literal["none", "exact", "edit", "embedding", "kmeans"] | None = None
    select: Literal["value", "thompson", "ucb", "top1"] | None = None
    aggregate: Literal["majority", "best", "weighted", "lcb", "top1"] | None = None
    early_stop: Literal["none", "beta", "window"] | None = None


class StreamOptions(Fields):
    include_usage: bool = False


class Shape(Fields):
    """What a reply has to be. The Responses API has beside `type` what the others nest."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, values: Any) -> Any:
        if isinstance(values, dict) and "schema" in values:
            return {"type": values.get("type"), "json_schema": values}
        return values

    @property
    def schema_text(self) -> str | None:
        schema = self.json_schema.get("schema") if self.type == "json_schema" else None
        return None if self.type == "text" else json.dumps(schema or {"type": "object"})


class Generation(Fields):
    model: Text
    method: str | None = None
    budget: Annotated[int, Field(ge=1)] | None = None
    reasoning_effort: Effort | None = None
    search: SearchOptions = SearchOptions()
    candidates: bool = False  # whether the reply lists them
    n: Annotated[int, Field(ge=1, le=MOST_SEARCHES)] = 1  # searches a prompt
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=1 << 30)] | None = None  # 0 and -1 are no limit
    max_tokens: Length | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    stop: MaybeText | Annotated[list[MaybeText], Field(max_length=64)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Shape = Shape()

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    @property
    def json_schema(self) -> str | None:
        return self.response_format.schema_text

    @property
    def uses_tools(self) -> bool:
        return False

    @property
    def is_structured(self) -> bool:
        return bool(self.json_schema or self.uses_tools)

    @property
    def effort(self) -> Effort | None:
        return self.reasoning_effort

    @property
    def length(self) -> int | None:
        return self.max_tokens

    @property
    def stops(self) -> list[str]:
        return [*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)]

    def settings(self) -> dict[str, Any]:
        own = self.model_dump(include={"budget", "temperature", "top_p"})
        own |= self.search.model_dump() | {
            "max_tokens": self.length,
            "json_schema": self.json_schema,
        }
        given = {key: value for key, value in own.items() if value is not None}
        if self.top_k is not None:
            given["top_k"] = max(self.top_k, 0) or None
        return given


class Completion(Generation):
    prompt: Text | TokenIds | Annotated[list[Text] | list[TokenIds], Field(min_length=1)]

    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given


class TextPart(Fields):
    type: Literal["text", "input_text", "output_text"]
    text: MaybeText


class Message(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: MaybeText | list[TextPart] = ""

    def turn(self) -> Turn:
        content = self.content
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return Turn("system" if self.role == "developer" else self.role, text)


class Function(Fields):
    name: Text
    description: MaybeText | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class Called(Fields):
    name: Text
    arguments: MaybeText


class Call(Fields):
    id: MaybeText = ""
    type: Literal["function"] = "function"
    function: Called


class ChatMessage(Message):
    role: Literal["system", "developer", "user", "assistant", "tool"]  # type: ignore[assignment]
    tool_calls: list[Call] = []
    tool_call_id: MaybeText | None = None


class Chat(Generation):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Length | None = None
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.uses_tools and self.json_schema:
            raise ValueError("tools and response_format do not go together")
        return self

    @property
    def uses_tools(self) -> bool:
        has_called = any(one.tool_calls or one.role == "tool" for one in self.messages)
        may_call = self.tool_choice != "none" and (self.tools or self.tool_choice != "auto")
        return bool(has_called or may_call)

    def prompts(self) -> list[Prompt]:
        return [tuple(message.turn() for message in self.messages)]

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class Reasoning(Fields):
    effort: Effort | None = None


class TextOptions(Fields):
    format: Shape = Shape()


class ResponseRequest(Generation):
    input: Annotated[list[Message], Field(min_length=1)] | Text
    instructions: MaybeText = ""
    max_output_tokens: Length | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    n: Literal[1] = 1

    @field_validator("input", mode="before")
    @classmethod
    def _without_earlier_thinking(cls, items: Any) -> Any:
        if not isinstance(items, list):
            return items
        return [
            one for one in items if not (isinstance(one, dict) and one.get("type") == "reasoning")
        ]

    def prompts(self) -> list[Prompt]:
        given = self.input
        turns = [Turn("user", given)] if isinstance(given, str) else [m.turn() for m in given]
        return [(Turn("system", self.instructions), *turns)]

    @property
    def json_schema(self) -> str | None:
        return self.text.format.schema_text or super().json_schema

    @property
    def effort(self) -> Effort | None:
        return self.reasoning.effort or self.reasoning_effort

    @property
    def length(self) -> int | None:
        return self.max_output_tokens or self.max_tokens


class Scoring(Fields):
    question: Text
    steps: list[Text] = Field(min_length=1, max_length=256)
    finished: bool = False  # whether the last step ends the solution


class Judgement(Fields):
    id: Text  # of a reply
    choice: Annotated[int, Field(ge=0, lt=MOST_SEARCHES)] = 0
    correct: StrictBool | None = None
    answer: MaybeText | StrictBool | StrictInt | float | dict[str, Any] | list[Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.correct is None and self.answer in (None, ""):
            raise ValueError("give `correct`, or the right `answer`")
        return self
