"""What a request may say. None of it can name a file, a model or a class to load."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, field_validator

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

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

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
        own |= self.search.model_dump() | {"max_tokens": self.length}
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


class Chat(Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Length | None = None

    def prompts(self) -> list[Prompt]:
        return [tuple(message.turn() for message in self.messages)]

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class Reasoning(Fields):
    effort: Effort | None = None


class ResponseRequest(Generation):
    input: Annotated[list[Message], Field(min_length=1)] | Text
    instructions: MaybeText = ""
    max_output_tokens: Length | None = None
    reasoning: Reasoning = Reasoning()
    text: Fields = Fields()  # it can only ask for plain text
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
    def effort(self) -> Effort | None:
        return self.reasoning.effort or self.reasoning_effort

    @property
    def length(self) -> int | None:
        return self.max_output_tokens or self.max_tokens


class Scoring(Fields):
    question: Text
    steps: list[Text] = Field(min_length=1, max_length=256)
    finished: bool = False  # whether the last step ends the solution
