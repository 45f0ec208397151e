"""Tasks and graders by name, with the user's settings applied."""

import copy
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import Field

from branchwise.errors import InputError
from branchwise.plugins import resolve
from branchwise.settings import Settings
from branchwise.tasks.format import LATER_KEYS, Example, StepFormat
from branchwise.tasks.grading.functions import FunctionGrader
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.grading.programs import CodeGrader
from branchwise.tasks.grading.structures import fields_of
from branchwise.tasks.sandbox.running import ProgramLimits
from branchwise.tasks.task import Task
from branchwise.tasks.thinking import OPEN
from branchwise.tasks.ungraded import RARE

GYM_PREFIX, GYM = "reasoning-gym/", "branchwise.tasks.gym:ReasoningGym"
TASKS = {
    "game24": "branchwise.tasks.game24:Game24",
    "countdown": "branchwise.tasks.countdown:Countdown",
    "gsm8k": "branchwise.tasks.benchmarks:GSM8K",
    "gsm-plus": "branchwise.tasks.benchmarks:GSM8K",
    "mawps": "branchwise.tasks.benchmarks:Mawps",
    "svamp": "branchwise.tasks.benchmarks:Mawps",
    "math": "branchwise.tasks.benchmarks:Math",
    "math500": "branchwise.tasks.benchmarks:Math",
    "aime25": "branchwise.tasks.benchmarks:Math",
    "minerva-math": "branchwise.tasks.benchmarks:Math",
    "prontoqa": "branchwise.tasks.benchmarks:PrOntoQA",
    "alignment": "branchwise.tasks.alignment:Alignment",
    "custom": "branchwise.tasks.task:Task",
}
GRADERS = {
    "number": "branchwise.tasks.grading.numbers:NumberGrader",
    "math": "branchwise.tasks.grading.latex:LatexGrader",
    "text": "branchwise.tasks.grading.grader:Grader",
    "choice": "branchwise.tasks.grading.choices:ChoiceGrader",
    "truth": "branchwise.tasks.grading.truth:TruthGrader",
    "json": "branchwise.tasks.grading.structures:JsonGrader",
    "countdown": "branchwise.tasks.countdown:CountdownGrader",
    "code": "branchwise.tasks.grading.programs:CodeGrader",
}
NO_GRADER = "branchwise.tasks.grading.grader:NoGrader"
NEARLY_ALL = 0.95
_LETTERS = r"\(?[A-Ja-j][).]?|\([A-Z]\)|[A-J](?:,? [A-J])+|A?B?C?D?E?"
PARAGRAPHS = {"separator": "\n\n", "least_step": 200}
# What reads the user's files and judges answers, and so plays no part in sampling or training.
GRADING_CODE = tuple(
    f"branchwise.tasks.{module}"
    for module in (
        "grading",
        "sandbox",
        "reading",
        "records",
        "cells",
        "samples",
        "options",
        "nesting",
        "ungraded",
    )
)


class TaskSettings(Settings):
    """What is left unset is the task's own."""

    name: str = "custom"
    """A built-in task, `reasoning-gym/NAME`, `custom` for your own file, or your own class as
    `module:Class`."""
    options: dict[str, Any] = {}
    """Arguments of the task's class."""
    grader: str | None = None
    """A built-in grader, `module:Class` or `module:function`."""
    limits: ProgramLimits | None = None
    """What the grader `code` allows a program."""
    most_ungraded: float = Field(RARE, ge=0, le=1)
    """The largest share of a run that the grader may fail on. Beyond it, the run stops."""
    prompt: str | None = None
    """The text that poses a question, with `{question}` in it."""
    separator: str | None = None
    """What ends a step, outside code blocks and display formulas. Most tasks use a newline."""
    least_step: int | None = None
    """The fewest characters in a step. A shorter one goes on past the separator."""
    final: str | None = None
    """A regular expression. A step that matches it ends the solution. Unset, a chat model ends at
    its own end, and any other also at a line that states the answer."""
    thinking: bool | None = None
    """Whether the chat template lets the model think. Steps then default to paragraphs of at least
    200 characters, and examples that show no thinking are left out unless you set `shots`."""
    template: dict[str, bool | int | str] | None = None
    """Further arguments of the chat template, such as `reasoning_effort`."""
    chat: bool | None = None
    """Whether to use the chat template. Unset, it is used if the tokenizer has one."""
    system: str | None = None
    """A system prompt."""
    examples: tuple[Example, ...] | None = None
    """Worked examples for the prompt."""
    shots: int | None = None
    """How many of the examples the prompt shows."""

    def format(self, base: StepFormat) -> StepFormat:
        changes = self.model_dump(include=set(StepFormat.model_fields), exclude_none=True)
        examples = base.examples if self.examples is None else self.examples
        # A model follows examples that answer at once, and then does not think at all.
        if self.thinking and not all(OPEN in one.solution for one in examples):
            changes.setdefault("shots", 0)
        if self.examples is not None:
            changes.setdefault("shots", len(self.examples))
        if self.thinking and self.separator is None:
            changes = PARAGRAPHS | changes
        return StepFormat.parse(base.model_dump() | changes, where="task")


def load_task(settings: TaskSettings | str) -> Task:
    if isinstance(settings, str):
        settings = TaskSettings(name=settings)
    name, options = settings.name, settings.options
    if name.startswith(GYM_PREFIX):
        name, options = GYM, options | {"dataset": name.removeprefix(GYM_PREFIX)}
    task = _new_task(name, options)
    task.format = settings.format(task.format)
    task.most_ungraded = settings.most_ungraded
    if settings.grader:
        task.grader = _grader(settings.grader)
    if settings.limits and isinstance(task.grader, CodeGrader):
        task.grader = CodeGrader(settings.limits)
    return task


def likeliest_grader(golds: Sequence[str]) -> str:
    """The name of the most particular grader that suits nearly all of these answers."""

    def nearly_all(verdicts: Sequence[object]) -> bool:
        return sum(map(bool, verdicts)) >= NEARLY_ALL * len(golds)

    if nearly_all([re.fullmatch(r"(?i)(true|false|yes|no)\.?", gold) for gold in golds]):
        return "truth"
    if nearly_all([re.fullmatch(_LETTERS, gold) for gold in golds]):
        return "choice"
    # A list of numbers alone may be an interval.
    is_json = [gold.startswith(("{", "[")) and fields_of(gold) for gold in golds]
    if nearly_all(is_json) and any('"' in gold for gold in golds):
        return "json"
    number = resolve("grader", "number", GRADERS)()
    formulas = [re.search(r"\\[a-zA-Z]|[\^=]|\d[a-z]\b|^[(\[].*,", gold) for gold in golds]
    numbers = [number.understands(gold) for gold in golds]
    if nearly_all([is_number and not f for is_number, f in zip(numbers, formulas, strict=True)]):
        return "number"
    return "math" if 2 * sum(map(any, zip(numbers, formulas, strict=True))) > len(golds) else "text"


def describe(settings: TaskSettings) -> dict[str, Any]:
    """The settings with the whole step format spelled out, to be stored with a model."""
    unset = [] if settings.limits else ["limits"]
    stored = settings.model_dump(mode="json", exclude={*LATER_KEYS, *unset, "most_ungraded"})
    return stored | load_task(settings).format.stored()


def _new_task(name: str, options: dict[str, Any]) -> Task:
    if isinstance(given := resolve("task", name, TASKS), Task):
        return copy.copy(given)
    task_class = _subclass(Task, "task", name, TASKS)
    try:
        inspect.signature(task_class).bind(**options)
    except TypeError as error:
        raise InputError(f"task.options: {name} {error}") from None
    task: Task = task_class(**options)
    task.made_with = options
    return task


def _grader(name: str) -> Grader:
    found = resolve("grader", name, GRADERS)
    if callable(found) and not isinstance(found, type):
        return FunctionGrader(found, name)
    grader: Grader = _subclass(Grader, "grader", name, GRADERS)()
    return grader


def _subclass(base: type, kind: str, name: str, built_in: dict[str, str]) -> Any:
    found = resolve(kind, name, built_in)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{kind} '{name}' is not a subclass of branchwise.{base.__name__}")
    return found


def code_of_task(settings: TaskSettings, splits: Iterable[str], with_grader: bool) -> list[str]:
    """The `module:name` of each class or function that is found by name for this task."""
    task = GYM if settings.name.startswith(GYM_PREFIX) else TASKS.get(settings.name, settings.name)
    if not with_grader:
        return [task]
    grader = [GRADERS.get(settings.grader, settings.grader)] if settings.grader else []
    return [task, *grader, *(TASKS[split] for split in splits if split in TASKS)]
