"""The settings of adapting a model to a task, and the records that its rungs leave."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from branchwise.files import Row, read_versioned
from branchwise.settings import Settings
from branchwise.training.settings import Lora, SftSettings
from branchwise.workspace import layout

FORMAT_VERSION = 1
RECORD, FOUND, ADAPTER = "rung.json", "found.jsonl", "adapter"


class Rung(Settings):
    after: str
    """`models/base` for the first rung, and else the folder of the one before, such as
    `rungs/imitate`."""
    learn: Literal["file", "answers", "more"]
    """`file` learns the worked solutions, or golds that are whole replies. `answers` learns bare
    answers, starting again from the base model. `more` goes on as the best model so far has
    learned, which for one that reasons is from what search finds. Once that fails to help, it
    goes on with bare answers if those were cut short."""
    share: float = Field(1, gt=0)
    """Its weight when the time that is left is divided among the rungs."""
    problems: NonNegativeInt | None = None
    """The number of training problems searched, where one that is searched again counts again.
    Unset, the time decides, and it is written here."""
    taught: NonNegativeInt | None = None
    """The same, for the unsolved problems that go to the teacher."""
    steps: NonNegativeInt | None = None
    """The same, for the most updates. With 0, nothing is trained."""


class RungTraining(SftSettings):
    lora: Lora = Lora()
    """The adapter, which later rungs go on training."""
    batch_size: PositiveInt = 4
    """The number of examples per update. Unset, it rises from 4 to 16 as examples get shorter."""
    epochs: float = Field(3, gt=0)
    """The most passes over the file's solutions or answers. What search finds gets one."""


class AdaptingSettings(Settings):
    training: RungTraining = RungTraining()
    """How a rung trains."""
    search: dict[str, Any] = {"method": "sample", "n": 8}
    """Search settings for the training problems, on top of `rollouts.sampling`. A problem's search
    ends once it is solved."""
    keep: PositiveInt = 2
    """The most found solutions that a rung learns of one problem."""
    teacher: dict[str, Any] = {}
    """A `policy` that solves what the model cannot, with any search settings of its own."""
    prompt: str | None = None
    """The prompt of the trained models. Unset, it is the task's."""
    shots: NonNegativeInt = 0
    """How many of the task's examples their prompt still shows."""


def records(rungs: Mapping[str, Rung], root: Path = Path()) -> dict[str, Row]:
    """Of those that have run, in order."""
    files = {name: root / layout.RUNGS / name / RECORD for name in rungs}
    return {n: read_versioned(file, FORMAT_VERSION) for n, file in files.items() if file.is_file()}


def last_kept(climbed: Mapping[str, Row]) -> str | None:
    return next((name for name in reversed([*climbed]) if climbed[name]["kept"]), None)


def policy_of(rung: str | None) -> Path:
    """None stands for the model as it came."""
    return layout.RUNGS / rung / ADAPTER if rung else layout.BASE
