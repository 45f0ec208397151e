"""What a request may say. None of it can name a file, a model or a class to load."""

from typing import Annotated, Any, Literal

from pydantic import Field

from branchwise.settings import Settings

Text = Annotated[str, Field(min_length=1)]
Few = Annotated[int, Field(ge=1, le=256)]


class SearchOptions(Settings):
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


class StreamOptions(Settings):
    include_usage: bool = False


class Generation(Settings):
    model: str
    method: str | None = None
    budget: Annotated[int, Field(ge=1)] | None = None
    search: SearchOptions = SearchOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    stop: Text | Annotated[list[Text], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Clients send these unasked. They are taken only at the value that changes nothing.
    n: Literal[1] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logprobs: Literal[False] | None = None
    user: str | None = None

    def settings(self) -> dict[str, Any]:
        own = self.model_dump(include={"budget", "temperature", "top_p", "max_tokens"})
        return {k: v for k, v in (own | self.search.model_dump()).items() if v is not None}


class Completion(Generation):
    prompt: Text

    def question(self) -> str:
        return self.prompt


class TextPart(Settings):
    type: Literal["text"]
    text: Text


class Message(Settings):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | list[TextPart]
    name: str | None = None


class Chat(Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Annotated[int, Field(ge=1, le=1 << 20)] | None = None

    def question(self) -> str:
        """The models were trained on single questions, so a conversation becomes one."""
        contents = (message.content for message in self.messages)
        return "\n\n".join(
            c if isinstance(c, str) else "".join(p.text for p in c) for c in contents
        )

    def settings(self) -> dict[str, Any]:
        most = self.max_completion_tokens
        return super().settings() | ({"max_tokens": most} if most else {})


class Scoring(Settings):
    question: Text
    steps: list[Text] = Field(min_length=1, max_length=256)
    finished: bool = False  # whether the last step ends the solution
