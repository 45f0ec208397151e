"""Tasks and graders by name, with the user's settings applied."""

import inspect
from typing import Any

from branchwise.errors import InputError
from branchwise.settings import Settings, resolve
from branchwise.tasks.format import Example, StepFormat
from branchwise.tasks.grader import Grader
from branchwise.tasks.task import Task

TASKS = {
    "game24": "branchwise.tasks.game24:Game24",
    "gsm8k": "branchwise.tasks.benchmarks:GSM8K",
    "gsm-plus": "branchwise.tasks.benchmarks:GSM8K",
    "math": "branchwise.tasks.benchmarks:Math",
    "math500": "branchwise.tasks.benchmarks:Math",
    "aime25": "branchwise.tasks.benchmarks:Math",
    "minerva-math": "branchwise.tasks.benchmarks:Math",
    "prontoqa": "branchwise.tasks.benchmarks:PrOntoQA",
    "alignment": "branchwise.tasks.alignment:Alignment",
    "custom": "branchwise.tasks.task:Task",
}
GRADERS = {
    "number": "branchwise.tasks.numbers:NumberGrader",
    "math": "branchwise.tasks.latex:LatexGrader",
    "text": "branchwise.tasks.grader:Grader",
    "choice": "branchwise.tasks.choices:ChoiceGrader",
    "truth": "branchwise.tasks.choices:TruthGrader",
}


class TaskSettings(Settings):
    """What is left unset is the task's own."""

    name: str = "custom"
    options: dict[str, Any] = {}  # arguments of the task's class
    grader: str | None = None
    prompt: str | None = None
    separator: str | None = None
    final: str | None = None
    chat: bool | None = None
    system: str | None = None
    examples: tuple[Example, ...] | None = None
    shots: int | None = None

    def format(self, base: StepFormat) -> StepFormat:
        changes = self.model_dump(include=set(StepFormat.model_fields), exclude_none=True)
        if self.examples is not None:
            changes.setdefault("shots", len(self.examples))
        return StepFormat.parse(base.model_dump() | changes, where="task")


def load_task(settings: TaskSettings | str) -> Task:
    if isinstance(settings, str):
        settings = TaskSettings(name=settings)
    task_class = _subclass(Task, "task", settings.name, TASKS)
    try:
        inspect.signature(task_class).bind(**settings.options)
    except TypeError as error:
        raise InputError(f"task.options: {settings.name} {error}") from None
    task: Task = task_class(**settings.options)
    task.format = settings.format(task.format)
    if settings.grader:
        task.grader = _subclass(Grader, "grader", settings.grader, GRADERS)()
    return task


def describe(settings: TaskSettings) -> dict[str, Any]:
    """The settings with the whole step format spelled out, to be stored with a model."""
    return settings.model_dump(mode="json") | load_task(settings).format.model_dump(mode="json")


def _subclass(base: type, kind: str, name: str, built_in: dict[str, str]) -> Any:
    found = resolve(kind, name, built_in)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{kind} '{name}' is not a subclass of branchwise.{base.__name__}")
    return found
