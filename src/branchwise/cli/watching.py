"""The output of `dvc repro`, told as a line for each stage. A terminal also gets a live line."""

import re
import time
from collections import deque
from collections.abc import Sequence
from typing import Self, TextIO

from rich.status import Status
from rich.text import Text

from branchwise.progress import NOTICE_MARK, PROGRESS_MARK, console, duration, notice

STAGE = re.compile(r"(Running stage|Stage) '(.+?)'(:| didn't change| is cached)")
DVC_ERROR = "ERROR: failed to reproduce"
TOLD_APART = ("rung", "collect", "distil")  # the entries of any other stage share a line
UNTIMED = ("pool", "search", "evaluate", "report")  # which measure on the test set, beyond `hours`
LAST_WORDS = 40  # lines


class Watcher:
    def __init__(self, stages: Sequence[str], seconds: float | None, log: TextIO) -> None:
        """`seconds` are those that the run may still take, if it has a limit."""
        self._stages, self._log, self._passed = stages, log, 0
        self._end = None if seconds is None else time.monotonic() + seconds
        self._live = Status("", console=console)
        self._name, self._began, self._result = "", 0.0, ""
        self._recent: deque[str] = deque(maxlen=LAST_WORDS)
        self._warned: set[str] = set()
        self.verdict = ""  # of DVC, on a stage that has failed

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def read(self, line: str) -> None:
        if line.startswith(PROGRESS_MARK):
            self._show(line.removeprefix(PROGRESS_MARK))
            return
        print(text := line.removeprefix(NOTICE_MARK), file=self._log)
        if found := STAGE.match(line):
            self._begin(found[2], runs=found[1] == "Running stage")
        elif line.startswith(DVC_ERROR):
            self.verdict = line
        elif text.startswith("warning: ") and text not in self._warned:
            self._warned.add(text)
            notice(text)
        elif text.strip() and not text.startswith(("> ", "warning: ")) and "━" not in text:
            self._recent.append(text)
            self._result = text if text != line else self._result

    def finish(self) -> None:
        """Tell of the stage that has just ended."""
        if self._name:
            seconds = time.monotonic() - self._began
            if self._end and self._name.startswith(UNTIMED):
                self._end += seconds
            line = f"{self._name:<17} {duration(seconds):>6}  {self._place():<26}  {self._result}"
            notice(line.rstrip())
        self._name = self._result = ""

    def last_words(self) -> list[str]:
        """Those of a stage that has failed, or else those of DVC."""
        said = next((n for n, line in enumerate(self._recent) if line.startswith("error: ")), None)
        lines = [*self._recent][said:]
        return lines if said is not None else [*lines, *filter(None, [self.verdict])]

    def _begin(self, stage: str, runs: bool) -> None:
        kind = stage.partition("@")[0]
        name = stage.replace("@", " ") if kind in TOLD_APART else kind
        if runs and kind != "inputs" and name != self._name:
            self.finish()
            self._name, self._began = name, time.monotonic()
        self._passed += stage in self._stages
        self._recent.clear()
        self._show(stage if "@" in stage else "")

    def _place(self) -> str:
        place = f"{self._passed}/{len(self._stages)}"
        left = self._end and not self._name.startswith(UNTIMED) and self._end - time.monotonic()
        return f"{place}, up to {left / 60:.0f} min left" if left and left > 30 else place

    def _show(self, doing: str) -> None:
        self._live.update(Text(f"{self._name} ({self._place()})  {doing}", no_wrap=True))
