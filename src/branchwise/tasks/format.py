"""How a question and its steps are written, and the one way in which they become tokens."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Self

from pydantic import Field, model_validator

from branchwise.errors import InputError
from branchwise.settings import Pattern, Settings


class Example(Settings):
    question: str
    solution: str


class StepFormat(Settings):
    """Stored with every trained model, so that training and search cannot drift apart."""

    prompt: str = "Question: {question}\nAnswer:\n"
    separator: str = Field("\n", min_length=1)
    # A step that matches this ends the solution, as the end-of-text token does.
    final: Pattern = (
        r"(?im)^ ?(?:#### *(?:-?\$?\d[\d,./]*|none)\s*$"
        r"|\W{0,3}(?:so,? |therefore,? )?the (?:final )?answer is:? +[^\s:].*\w)"
    )
    chat: bool | None = None  # None: use the tokenizer's chat template if it has one
    system: str | None = None
    examples: tuple[Example, ...] = ()
    shots: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "{question}" not in self.prompt:
            raise ValueError("prompt must contain {question}")
        if self.shots > len(self.examples):
            raise ValueError(f"shots is {self.shots}, but there are {len(self.examples)} examples")
        return self

    @classmethod
    def of(cls, task: Mapping[str, Any]) -> Self:
        """The format in a task's description, as `describe` gives it and cards store it."""
        return cls.parse({key: task[key] for key in cls.model_fields})

    def pose(self, question: str) -> str:
        # Not str.format: prompts are full of LaTeX braces.
        return self.prompt.replace("{question}", question)

    def split(self, solution: str) -> list[str]:
        """Steps with their separators. Blank lines open the next step, as they do in search."""
        steps = [""]
        for piece in re.split(f"(?<={re.escape(self.separator)})", solution.strip()):
            if self.separator in steps[-1].lstrip():
                steps.append("")
            steps[-1] += piece
        return steps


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
        self._final = re.compile(format.final)
        # Search meets the same steps again and again, and so does training.
        self._ids = functools.lru_cache(maxsize=1 << 16)(self._tokenize)
        self.text = functools.lru_cache(maxsize=1 << 16)(self._decode)
        self._may_separate = functools.cache(
            lambda token: format.separator[-1] in self._decode((token, token))
        )

    def prompt(self, question: str) -> list[int]:
        form = self.format
        shots = [(form.pose(shot.question), shot.solution) for shot in form.examples[: form.shots]]
        if not self.chat:
            opening = [form.system] if form.system else []
            text = "\n\n".join([*opening, *map("".join, shots), form.pose(question)])
            return list(self.tokenizer.encode(text, verbose=False))
        turns = [{"role": "system", "content": form.system}] if form.system else []
        for posed, solution in shots:
            turns.append({"role": "user", "content": posed.strip()})
            turns.append({"role": "assistant", "content": solution})
        turns.append({"role": "user", "content": form.pose(question).strip()})
        text = self.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return list(self._tokenize(text))

    def steps(self, steps: Sequence[str], finished: bool = True) -> list[tuple[int, ...]]:
        """The tokens of each step. Each is encoded alone, as search produces it."""
        encoded = [self._ids(step) for step in steps]
        if finished:
            encoded[-1] += (self.end,)
        return encoded

    def solution(self, solution: str) -> list[int]:
        return [token for step in self.steps(self.format.split(solution)) for token in step]

    def ending(self, tokens: Sequence[int], step_start: int) -> Ending:
        """Whether the last of `tokens` ends the step that began at `step_start`.

        Judged on text, as tokenizers fuse a separator with its neighbours or cut it in two.
        """
        if tokens[-1] in self.stops:
            return Ending.SOLUTION
        if not self._may_separate(tokens[-1]):
            return Ending.OPEN
        step = self.text(tuple(tokens[step_start:]))
        if self.format.separator not in step.lstrip():
            return Ending.OPEN
        return Ending.SOLUTION if self._final.search(step) else Ending.STEP

    def _tokenize(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _decode(self, tokens: tuple[int, ...]) -> str:
        text = self.tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return str(text)
