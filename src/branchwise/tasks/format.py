"""How a question and its steps are written, and the one way in which they become tokens."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from jinja2 import TemplateError
from pydantic import Field, model_validator

from branchwise.errors import InputError
from branchwise.settings import Pattern, Settings
from branchwise.tasks import literal
from branchwise.tasks.thinking import CLOSE, OPEN, Marks, split_thinking

DATE = datetime.datetime(2025, 7, 1)  # that a chat template is told
LONGEST_CACHED = 64  # tokens; steps recur, and whole solutions would only fill memory
# A model that only continues text would go on to make up further problems.
STATED_ANSWER = (
    r"(?im)^ ?(?:#### *(?:-?\$?\d[\d,./]*|none)\s*$"
    r"|\W{0,3}(?:so,? |therefore,? )?the (?:final )?answer is:? +(?=[^\s:]).*\w)"
)
LATER_KEYS = ("least_step", "thinking", "template")  # are stored only where they are set
THINKING_SWITCHES = ("enable_thinking", "thinking")  # as chat templates call it
# What `apply_chat_template` takes for itself, some of which would run a template of a stranger's.
_NO_ARGUMENTS = r"(?i).*(template|token|prompt|message|conversation|tools|documents|return|self).*"
_NO_ARGUMENTS += "|padding|truncation|max_length"
# Code and display formulas, up to their end or else the text's. No step ends inside one.
BLOCK = (
    r"^[ \t]*(?P<fence>`{3,})[^`\n]*\n(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)"
    r"|^[ \t]*\\\[(?s:.*?)(?:\\\]|\Z)|\$\$.*?\$\$"
    r"|(?:^[ \t]*\$\$|\$\$[ \t]*$)(?s:.*?)(?:\$\$|\Z)"
    r"|^[ \t]*\\begin\{(?P<name>[a-z]+\*?)\}(?s:.*?)(?:\\end\{(?P=name)\}|\Z)"
)


class Turn(NamedTuple):
    role: str  # system, user or assistant
    content: str


class Example(Settings):
    question: str
    """The example's question."""
    solution: str
    """Its worked solution."""


class StepFormat(Settings):
    """Stored with every trained model, so that training and search cannot drift apart."""

    prompt: str = "Question: {question}\nAnswer:\n"
    separator: str = Field("\n", min_length=1)
    least_step: int = Field(0, ge=0)  # characters
    # A step that matches this ends the solution. None: STATED_ANSWER, unless it is a chat.
    final: Pattern | None = None
    thinking: bool = False
    template: dict[str, bool | int | str] = {}
    chat: bool | None = None  # None: use the tokenizer's chat template if it has one
    system: str | None = None
    examples: tuple[Example, ...] = ()
    shots: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "{question}" not in self.prompt:
            raise ValueError("prompt must contain {question}")
        if taken := [key for key in self.template if re.fullmatch(_NO_ARGUMENTS, key)]:
            raise ValueError(f"template: {taken[0]!r:.60} is not an argument of a chat template")
        if self.shots > len(self.examples):
            raise ValueError(f"shots is {self.shots}, but there are {len(self.examples)} examples")
        return self

    @classmethod
    def of(cls, task: Mapping[str, Any]) -> Self:
        """The format in a task's description, as `describe` gives it and cards store it."""
        return cls.parse({key: task[key] for key in cls.model_fields if key in task})

    def stored(self) -> dict[str, Any]:
        unset = {key for key in LATER_KEYS if not getattr(self, key)}
        return self.model_dump(mode="json", exclude=unset)

    def pose(self, question: str) -> str:
        # Not str.format: prompts are full of LaTeX braces.
        return self.prompt.replace("{question}", question)

    def turns(
        self, question: str, before: Sequence[Turn] = (), after: Sequence[Turn] = ()
    ) -> list[Turn]:
        turns = [Turn("system", self.system)] if self.system else []
        for shot in self.examples[: self.shots]:
            turns += [
                Turn("user", self.pose(shot.question).strip()),
                Turn("assistant", shot.solution),
            ]
        turns += [*before, Turn("user", self.pose(question).strip()), *after]
        return sorted(turns, key=lambda turn: turn.role != "system")  # most take it only first

    def split(self, solution: str) -> list[str]:
        """Steps with their separators. Blank lines open the next step, as they do in search."""
        text = solution.strip()
        return [text[start:end] for start, end in itertools.pairwise(self.step_bounds(text))]

    def step_bounds(self, text: str) -> list[int]:
        """Where each step begins, and then the text's end."""
        bounds = [0]
        while (end := self.step_end(text, bounds[-1])) and end < len(text):
            bounds.append(end)
        return [*bounds, len(text)]

    def step_end(self, text: str, start: int = 0) -> int | None:
        """Where the step that begins at `start` ends, if it does."""
        if not (first := re.compile(r"\S").search(text, start)):
            return None
        breaks = re.compile(f"{BLOCK}|(?P<separator>{re.escape(self.separator)})", re.MULTILINE)
        line = max(start, text.rfind("\n", start, first.start()) + 1)
        for found in breaks.finditer(text, line):
            is_break = found["separator"] and found.start() >= first.start()
            if is_break and found.start() - first.start() >= self.least_step:
                return found.end()
        return None


class Ending(Enum):
    """What a run of sampled tokens ended on."""

    OPEN = auto()  # the middle of a step
    STEP = auto()
    SOLUTION = auto()


class Codec:
    """A step format bound to a tokenizer."""

    def __init__(self, format: StepFormat, tokenizer: Any, stops: Collection[int] = ()) -> None:
        if format.chat and not tokenizer.chat_template:
            raise InputError(f"chat is true, but {tokenizer.name_or_path} has no chat template")
        self.format = format
        self.tokenizer = tokenizer
        self.chat = bool(tokenizer.chat_template) if format.chat is None else format.chat
        self.end: int = tokenizer.eos_token_id
        self.stops = {self.end, *stops}
        # Byte-level tokenizers know every text, and name a control token as their "unknown".
        self.unknown = tokenizer.unk_token_id if tokenizer.unk_token == "<unk>" else None
        self._final = re.compile(format.final or ("(?!)" if self.chat else STATED_ANSWER))
        self._marks = Marks(tokenizer)
        # Search meets the same steps again and again, and so does training.
        self._ids = functools.lru_cache(maxsize=1 << 16)(self._tokenize)
        self._text = functools.lru_cache(maxsize=1 << 14)(self._decode)
        self._quoted = literal.quoter(tokenizer)
        self._may_separate = functools.cache(
            lambda token: format.separator[-1] in self._decode((token, token))
        )

    @functools.cached_property
    def opens_thinking(self) -> bool:
        """Whether the prompt has begun the thinking, so that the model only closes it."""
        return self.chat and self._marks.ours(self.prompt_text("?")).rstrip().endswith(OPEN)

    @functools.cached_property
    def always_thinks(self) -> bool:
        """As R1's distils and gpt-oss do, whatever `thinking` says."""
        return self.opens_thinking or (self.chat and self._marks.has_channels)

    @functools.cached_property
    def is_told_not_to_think(self) -> bool:
        if self.format.thinking or not self.chat:
            return False
        willing = Codec(self.format.model_copy(update={"thinking": True}), self.tokenizer)
        return willing.prompt_text("?") != self.prompt_text("?")

    def prompt(
        self, question: str, before: Sequence[Turn] = (), after: Sequence[Turn] = ()
    ) -> list[int]:
        """The question as the model is asked it. Only a chat model takes the turns around it."""
        text = self.prompt_text(question, before, after)
        return literal.encode(self.tokenizer, text, add_special_tokens=not self.chat)

    def prompt_text(
        self, question: str, before: Sequence[Turn] = (), after: Sequence[Turn] = ()
    ) -> str:
        form, quoted = self.format, self._quoted
        if not self.chat:
            shots = [form.pose(one.question) + one.solution for one in form.examples[: form.shots]]
            opening = [form.system] if form.system else []
            return "\n\n".join([*opening, *shots, form.pose(quoted(question))])
        before, after = ([Turn(role, quoted(c)) for role, c in part] for part in (before, after))
        turns = form.turns(quoted(question), before, after)
        # A template may refuse a system turn, or an assistant who speaks first.
        for as_user in ((), ("system",), ("system", "assistant")):
            try:
                recast = [Turn("user" if role in as_user else role, c) for role, c in turns]
                return self._templated(messages_of(recast))
            except TemplateError as error:
                refusal = str(error)
        raise InputError(f"the model's chat template refuses these turns: {refusal}")

    @functools.cached_property
    def _fixed_date(self) -> dict[str, str]:
        """For a template that tells today's date, which would change every prompt overnight."""
        if "strftime_now" not in str(self.tokenizer.chat_template):
            return {}
        fields = " ".join(
            f"|replace('%{code}', '{DATE:%{code}}')" for code in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"
        )
        fields += "".join(f"|replace('%-{code}', '{int(f'{DATE:%{code}}')}')" for code in "dmHIMS")
        clock = "{%- macro strftime_now(format) -%}{{ format" + fields + " }}{%- endmacro -%}"
        return {"chat_template": clock + self.tokenizer.get_chat_template()}

    def conversation(self, messages: list[Any], tools: list[Any]) -> list[int]:
        """The prompt of a chat in which the model may call tools."""
        messages, tools = json.loads(
            self._quoted(json.dumps([messages, tools], ensure_ascii=False))
        )
        try:
            text = self._templated(messages, tools) if self.chat else ""
            is_ignored = not text or (tools and text == self._templated(messages))
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses these turns: {error}") from None
        if is_ignored:
            raise InputError("tools: this server cannot do that, as its model's template has none")
        return literal.encode(self.tokenizer, text)

    def _templated(self, messages: list[Any], tools: list[Any] | None = None) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            tokenize=False,
            add_generation_prompt=True,
            **dict.fromkeys(THINKING_SWITCHES, self.format.thinking) | self.format.template,
            **self._fixed_date,
        )
        return text

    def split(self, solution: str) -> list[str]:
        """A solution's steps, as the model would have written them after its prompt."""
        thinking, reply, _ = split_thinking(solution)
        if self.opens_thinking:
            is_opened = solution.lstrip().startswith(OPEN)
            solution = solution.lstrip().removeprefix(OPEN)
            solution = solution if is_opened or CLOSE in solution else f"{CLOSE}\n\n{solution}"
        elif thinking and reply and self.is_told_not_to_think:
            solution = reply
        return self.format.split(solution)

    def steps(
        self, steps: Sequence[str], finished: bool = True, foreign: bool = False
    ) -> list[tuple[int, ...]]:
        """The tokens of each step. Each is encoded alone, as search produces it.

        `foreign` steps are not the user's own training data: they are all text, and are not kept.
        """
        encoded = [self._tokenize(s, foreign) if foreign else self._ids(s) for s in steps]
        if finished:
            encoded[-1] += (self.end,)
        return encoded

    def text(self, tokens: tuple[int, ...]) -> str:
        return self._text(tokens) if len(tokens) <= LONGEST_CACHED else self._decode(tokens)

    def whole_text(self, solution: Sequence[int]) -> str:
        """Of a solution from its start. Any thinking has its opening tag."""
        text = self.text(tuple(solution))
        return (
            f"{OPEN}\n{text.lstrip().removeprefix(OPEN).lstrip()}" if self.opens_thinking else text
        )

    def is_thinking(self, solution: Sequence[int]) -> bool:
        return split_thinking(self.whole_text(solution)).is_open

    def solution(self, solution: str) -> list[int]:
        return [token for step in self.steps(self.split(solution)) for token in step]

    def ending(self, tokens: Sequence[int], step_start: int, start: int = 0) -> Ending:
        """Whether the last of `tokens` ends the step that began at `step_start`.

        The solution began at `start`. Judged on text, as tokenizers fuse a separator with its
        neighbours or cut it in two.
        """
        if tokens[-1] in self.stops:
            return Ending.SOLUTION
        if not self._may_separate(tokens[-1]):
            return Ending.OPEN
        step = self.text(tuple(tokens[step_start:]))
        ending = Ending.OPEN if self.format.step_end(step) is None else Ending.STEP
        may_be_short = self.format.least_step and self.format.separator in step.lstrip()
        if not ((ending is Ending.STEP or may_be_short) and self._final.search(step)):
            return ending
        reply = split_thinking(self.whole_text(tokens[start:])).reply
        return Ending.SOLUTION if self._final.search(reply[-len(step) :]) else ending

    def is_finished(self, solution: Sequence[int]) -> bool:
        """Whether search would have come to the end of a solution within these tokens."""
        start, tokens = 0, []
        for token in solution:
            tokens.append(token)
            if (ending := self.ending(tokens, start)) is Ending.SOLUTION:
                return True
            start = len(tokens) if ending is Ending.STEP else start
        return False

    def _tokenize(self, text: str, foreign: bool = False) -> tuple[int, ...]:
        text = self._quoted(text) if foreign else text
        text = self._marks.theirs(literal.unquoted(text, OPEN, CLOSE))
        tokens = literal.encode(self.tokenizer, "\n" * bool(self._line_start) + text)
        if tokens[: len(self._line_start)] != self._line_start:  # the newline fused with the text
            return tuple(literal.encode(self.tokenizer, text))
        return tuple(tokens[len(self._line_start) :])

    @functools.cached_property
    def _line_start(self) -> list[int]:
        """SentencePiece puts a space before a text, which a step after a newline does not have."""
        adds_space = "".join(self.tokenizer.tokenize("a")).startswith("\N{LOWER ONE EIGHTH BLOCK}")
        return literal.encode(self.tokenizer, "\n") if adds_space else []

    def _decode(self, tokens: tuple[int, ...]) -> str:
        return self._marks.decode([*tokens])


def messages_of(turns: Sequence[Turn]) -> list[dict[str, str]]:
    """Neighbouring turns of one role become one, as many templates insist."""
    return [
        {"role": role, "content": "\n\n".join(turn.content for turn in own)}
        for role, own in itertools.groupby(turns, lambda turn: turn.role)
    ]
