"""One draw that is written in several requests, so that its thinking can be steered."""

from dataclasses import dataclass, field, replace
from typing import Self

from branchwise.search import keys
from branchwise.search.node import Node, Step
from branchwise.search.requests import Draw


@dataclass(eq=False)
class Writing:
    draw: Draw
    whole: bool  # whether it goes on to the solution's end, in steps
    path: list[int]  # the solution so far
    left: int  # of the draw's tokens
    steps: list[Step] = field(default_factory=list)
    done: bool = False
    is_steered: bool = False  # whether it differs from the draw as that would be in one request

    @classmethod
    def of(cls, draw: Draw, whole: bool) -> Self:
        tokens = draw.parent.tokens()
        return cls(draw, whole, tokens[len(tokens) - draw.parent.length :], draw.max_tokens)

    def add(self, step: Step) -> None:
        self.path += step.tokens
        self.left -= len(step.tokens)
        if self.steps and not (self.whole and self.steps[-1].closed):
            last = self.steps.pop()
            tokens, text = last.tokens + step.tokens, last.text + step.text
            step = step._replace(tokens=tokens, text=text, logprob=last.logprob + step.logprob)
        self.steps.append(step)

    def write(self, step: Step) -> None:
        """Add a step that the model has not drawn."""
        self.add(step)
        self.is_steered = True

    def end(self) -> Node:
        """A node for the path so far, which is in no tree."""
        node = self.draw.parent
        for step in self.steps:
            node = below(node, step)
        return node

    def rest(self, most: int) -> Draw:
        """The draw that goes on from here, as one draw would have."""
        key = keys.advanced(self.draw.key, self.draw.max_tokens - self.left)
        return Draw(self.end(), key, most, self.draw.sampling)


def below(parent: Node, step: Step) -> Node:
    size = len(step.tokens)
    open_tokens = 0 if step.closed else parent.open_tokens + size
    return replace(
        parent, step=step, parent=parent, length=parent.length + size, open_tokens=open_tokens
    )
