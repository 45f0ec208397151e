"""Budget forcing (Muennighoff et al. 2025): closing a model's thinking, or making it go on.

It stands between a search and the engine, and so works for every method and back end. The tokens
that it writes, and those that it takes back, count as sampled.
"""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from branchwise.search import keys
from branchwise.search.node import Step
from branchwise.search.requests import Draw, Request, Sample, Search
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Tree
from branchwise.tasks.format import Codec, Ending
from branchwise.tasks.thinking import CLOSE, OPEN

USUAL_THINKING = 8192  # tokens
REPLY_TOKENS = STEP_TOKENS = 512
LEAST_REPLY = 64  # tokens that have to be left for the reply, if thinking is to be extended
THINKING_SHARE = 0.75  # of a solution's tokens, where the budget would leave none for a reply


def thinking_defaults(settings: SearchSettings, of_task: Mapping[str, Any]) -> dict[str, Any]:
    """A task's own limits are made for replies, and would leave most thinking unfinished."""
    thinking = settings.thinking_budget or max(USUAL_THINKING, 2 * (settings.least_thinking or 0))
    most = thinking + max(of_task.get("max_tokens", 0), REPLY_TOKENS)
    return {"depth": None, "step_tokens": STEP_TOKENS, "max_tokens": most}


@dataclass
class _Writing:
    """One draw, which may take several requests."""

    draw: Draw
    whole: bool  # whether it goes on to the solution's end, in steps
    path: list[int]  # the solution so far
    left: int  # of the draw's tokens
    steps: list[Step] = field(default_factory=list)
    done: bool = False

    def add(self, step: Step) -> None:
        self.path += step.tokens
        self.left -= len(step.tokens)
        if self.steps and not (self.whole and self.steps[-1].closed):
            last = self.steps.pop()
            tokens, text = last.tokens + step.tokens, last.text + step.text
            step = step._replace(tokens=tokens, text=text, logprob=last.logprob + step.logprob)
        self.steps.append(step)

    def rest(self, most: int) -> Draw:
        """The draw that goes on from here."""
        parent, key = self.draw.parent, self.draw.key
        for step in self.steps:
            open_tokens = 0 if step.closed else parent.open_tokens + len(step.tokens)
            length = parent.length + len(step.tokens)
            parent = replace(parent, step=step, parent=parent, length=length)
            parent.open_tokens = open_tokens
        key = keys.branch(key, self.left) if self.steps else key
        return Draw(parent, key, most, self.draw.sampling)


class ThinkingLimits:
    def __init__(self, tree: Tree, codec: Codec) -> None:
        self._tree, self._codec, settings = tree, codec, tree.settings
        self._closing, self._wait = codec.steps([f"\n{CLOSE}\n\n", "Wait,"], finished=False)
        self._least, self._most = settings.least_thinking or 0, settings.thinking_budget or 0
        room = min(tree.max_tokens, settings.budget or tree.max_tokens)
        if self._most + len(self._closing) >= room:
            self._most = int(THINKING_SHARE * room)

    def relay(self, request: Request) -> Search[Any]:
        if not isinstance(request, Sample):
            return (yield request)
        writings = []
        for draw in request.draws:
            tokens = draw.parent.tokens()
            path = tokens[len(tokens) - draw.parent.length :]
            writings.append(_Writing(draw, request.until == "solution", path, draw.max_tokens))
        while going := [one for one in writings if self._goes_on(one)]:
            # Thinking that may be taken back is drawn step by step, so that no reply is wasted.
            early = [one for one in going if one.whole and len(one.path) < self._least]
            draws = [one.rest(self._allowance(one)) for one in early or going]
            asked = Sample(draws, "step" if early else request.until)
            for one, draw, steps in zip(early or going, draws, (yield asked), strict=True):
                start, is_capped = len(one.path), draw.max_tokens < one.left
                for step in steps:
                    one.add(step)
                step_ended = asked.until == "step" and steps[-1].closed
                one.done = steps[-1].finished or (not one.whole if step_ended else not is_capped)
                self._extend(one, start)
        return [one.steps for one in writings]

    def _allowance(self, one: _Writing) -> int:
        return min(one.left, self._most - len(one.path)) if len(one.path) < self._most else one.left

    def _goes_on(self, one: _Writing) -> bool:
        """First it writes whatever is due of the closing tag."""
        past = len(one.path) - self._most
        is_due = self._most and 0 <= past < len(self._closing) and one.left and not one.done
        if is_due and self._codec.is_thinking(one.path[: self._most]):
            self._write(one, self._closing[past : past + one.left])
            one.done = not one.whole
        return not one.done and one.left > 0

    def _write(self, one: _Writing, tokens: tuple[int, ...]) -> None:
        closed = self._codec.ending(tokens, 0) is not Ending.OPEN
        one.add(Step(tokens, self._codec.text(tokens), closed=closed))

    def _extend(self, one: _Writing, start: int) -> None:
        """Take back a closing tag that has come too early since `start`, with all after it."""
        if start >= self._least or one.left < len(self._wait):
            return
        text = self._codec.whole_text(one.path)
        if not (text.lstrip().startswith(OPEN) and CLOSE in text):
            return
        lengths, tag = range(len(one.path) + 1), text.index(CLOSE)
        cut = bisect.bisect_left(
            lengths, tag, key=lambda n: len(self._codec.whole_text(one.path[:n]))
        )
        cut -= len(self._codec.whole_text(one.path[:cut])) > tag
        if not start <= cut < self._least or 0 < self._most < cut + len(self._wait):
            return
        still_due = max(self._most - cut, len(self._wait)) + len(self._closing) + LEAST_REPLY
        if one.whole and one.left < still_due:
            return
        self._tree.sampled += (taken := len(one.path) - cut)
        del one.path[cut:]
        while taken:
            last = one.steps.pop()
            if kept := last.tokens[:-taken]:
                share = len(kept) / len(last.tokens)
                one.steps.append(Step(kept, self._codec.text(kept), share * last.logprob, False))
            taken = max(0, taken - len(last.tokens))
        self._write(one, self._wait)
        one.done = False
