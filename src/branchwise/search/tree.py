"""One problem's search tree, and the three things that an algorithm does to it.

`expand`, `roll_out` and `score` are generators: call them with `yield from`. They keep the
budget, so an algorithm does not have to.
"""

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from branchwise.search import keys
from branchwise.search.declaration import declared
from branchwise.search.merging import merge
from branchwise.search.node import Look, Node, Step
from branchwise.search.requests import (
    Draw,
    Pause,
    Sample,
    Sampling,
    Score,
    Search,
    TopTokens,
)
from branchwise.search.selection import SELECTIONS
from branchwise.search.stopping import is_settled
from branchwise.search.tree_settings import TreeSettings

NODES_BETWEEN_PAUSES = 256
# A search ends after so many steps down the tree that lead to no new node.
IDLE_STEPS, IDLE_STEPS_IF_COMPLETE = 100_000, 20_000


class OutOfBudget(Exception):
    """Ends an algorithm that asks for tokens when none are left, or none are needed."""


class Retracing(OutOfBudget):
    """Ends an algorithm that has long gone over the same nodes."""


class Answers(NamedTuple):
    """How finished paths vote. It has no access to the gold answer."""

    of: Callable[[Node], str | None]
    equivalent: Callable[[str, str], bool]


class Tree:
    def __init__(
        self,
        prompt: Step,
        key: int,
        settings: TreeSettings,
        score_range: tuple[float, float] | None = None,
        room: int | None = None,
        answers: Answers | None = None,
    ) -> None:
        """`score_range` is None without a verifier; `room` is the context left after the prompt."""
        self.settings = settings
        self.has_verifier = score_range is not None
        self.worst, self.best = score_range or (0.0, 1.0)
        self.rng = np.random.default_rng(key)
        self.select = SELECTIONS[settings.select](settings, self.rng)
        self.nodes: list[Node] = []
        self.expansions: list[Node] = []
        self.open: dict[Node, None] = {}  # an ordered set: those that have yet to be expanded
        self.redundancy: list[float] = []  # an expansion: steps sampled a state kept
        self.sampled = 0  # every token drawn, as Fetch counts
        self.unique = 0  # without repeats of the same step in one tree, as TS-LLM counts
        self.replayed = 0  # of the sampled ones, those that were replayed
        self.replayed_seconds = 0.0  # that it took to sample those
        self.reused = 0  # of the sampled ones, those that an earlier tier has paid for
        self.looks: dict[bytes, Look] = {}  # at the thinking, by the tokens that lead there
        self.writing: list[list[int]] = []  # solutions that are drawn in parts, and in no node yet
        self.is_enough: Callable[[], bool] | None = None  # an owner's own reason to end the search
        self._prompt, self._key = prompt, key
        self.max_tokens = min(settings.max_tokens, room or settings.max_tokens)
        self.sampling = Sampling(*(getattr(settings, key) for key in Sampling._fields))
        self._states: dict[tuple[int, tuple[int, ...]], int] = {}
        self._counted: set[tuple[int, int]] = set()  # each tree pays for its own states
        self._roots = 0
        self.answers = answers
        self._stated: dict[Node, str | None] = {}  # of the finished nodes, in order
        self._looked_at = 0  # nodes that `settled` has been through
        self._settled = False
        self._idle_steps = 0
        self._handled = 0  # nodes, since the last pause
        self.root = self.new_root()

    @functools.cached_property
    def options(self) -> Any:
        """Of the method, as an instance of the class that it declares."""
        kind = declared(self.settings.method).options
        if kind is None:
            return None
        built_in = self.settings.model_dump(include={*kind.model_fields})
        return kind.model_validate(built_in | self.settings.options)

    def new_root(self) -> Node:
        """The root of a further tree, with draws of its own and the same budget."""
        self.nodes.append(
            Node(
                self._prompt,
                keys.branch(self._key, self._roots),
                index=len(self.nodes),
                tree=self._roots,
            )
        )
        self._roots += 1
        self.open[self.nodes[-1]] = None
        return self.nodes[-1]

    def expand(
        self,
        nodes: Sequence[Node],
        widths: Sequence[int] | None = None,
        greedy_first: bool = False,
        score: bool = True,
    ) -> Search[list[Node]]:
        """Sample, score and merge children for each node. Returns those that are no dead ends."""
        if not nodes:
            return []
        if widths is None:
            widths = [self.width(node) for node in nodes]
        if self.settings.node == "token":
            broods = yield from self._top_tokens(nodes, widths)
        else:
            broods = yield from self._sample_steps(nodes, widths, greedy_first)
        self.expansions += nodes
        if score:
            yield from self.score([child for brood in broods for child in brood])

        viable: list[Node] = []
        for node, children in zip(nodes, (yield from merge(broods, self.settings)), strict=True):
            if children:
                distinct = {child.step.tokens for child in children}  # also without merging
                self.redundancy.append(sum(1 + len(c.merged) for c in children) / len(distinct))
            total = sum(child.prior for child in children)
            for child in children:
                child.prior = child.prior / total if total else 1 / len(children)
            self.prune(child for child in children if not child.viable)
            children = [child for child in children if child.viable]
            node.children += children
            node.expandable = bool(node.children)
            self.open.pop(node, None)
            self.open |= {child: None for child in children if child.expandable}
            viable += children
            yield from self.give_way(len(children))
        return viable

    def roll_out(self, nodes: Sequence[Node], greedy: bool = False) -> Search[list[Node]]:
        """Continue each node to the end, and score it. Returns the last node of each rollout."""
        sampling = self.sampling.greedy if greedy else self.sampling
        draws = [self._draw(node, self.max_tokens, sampling) for node in nodes]
        leaves = []
        for draw, steps in zip(draws, (yield from self._sample(draws, "solution")), strict=False):
            leaf = draw.parent
            for number, step in enumerate(steps):
                leaf = self._add(leaf, step, keys.branch(draw.key, -1 - number))
                leaf.rollout = True
            leaves.append(leaf)
            yield from self.give_way(len(steps))
        yield from self.score([leaf for leaf in leaves if leaf.finished])
        return leaves

    def score(self, nodes: Sequence[Node]) -> Search[None]:
        """Give each node its value, if there is a verifier."""
        rule = self.settings.path_score
        nodes = [node for node in nodes if node.score is None]
        if not (self.has_verifier and nodes):
            return
        if rule != "last":
            steps = (step for node in nodes for step in node.path()[1:] or [node])
            nodes = [step for step in steps if step.score is None]
        nodes = [*dict.fromkeys(nodes)]
        distinct = {node.state: node for node in nodes}
        values = dict(zip(distinct, (yield Score([*distinct.values()])), strict=True))
        for node in nodes:
            node.score, node.value = values[node.state], values[node.state].mean
        if rule != "last":
            for node in nodes:
                scores = [step.score.mean for step in node.path()[1:] or [node] if step.score]
                node.value = self._over_path(rule)(scores)

    def give_way(self, nodes: int) -> Search[None]:
        """Say that so many nodes were handled. Now and then, other searches get a turn."""
        self._handled += nodes
        if self._handled >= NODES_BETWEEN_PAUSES:
            self._handled = 0
            yield Pause()

    def walked(self, path: Sequence[Node]) -> Search[None]:
        """Say that a descent took this path. It ends a search that only retraces its steps."""
        self._idle_steps += len(path)
        if self._idle_steps > (IDLE_STEPS if self.open else IDLE_STEPS_IF_COMPLETE):
            raise Retracing
        yield from self.give_way(sum(1 + len(node.children) for node in path))

    def affordable(self, draws: float) -> int:
        """So many draws, or fewer if the budget is sure to end among them."""
        return int(min(draws, max(self.tokens_left, 1)))

    def graft(self, steps: Sequence[Step]) -> list[Node]:
        """Nodes for a path from the root that was sampled elsewhere."""
        path = [self.root]
        for step in steps:
            path.append(self._add(path[-1], step, keys.branch(self._key, -len(self.nodes))))
        return path[1:]

    def width(self, node: Node) -> int:
        return (node.parent is None and self.settings.root_width) or self.settings.width

    def prune(self, nodes: Iterable[Node]) -> None:
        """Mark nodes that the search will not return to, so the engine can free their cache."""
        stack = list(nodes)
        while stack:
            node = stack.pop()
            if not node.pruned:
                node.pruned = True
                self.open.pop(node, None)
                stack += node.children + node.merged

    def probability(self, value: float) -> float:
        return min(max((value - self.worst) / (self.best - self.worst), 0.0), 1.0)

    @property
    def aggregation(self) -> str:
        return self.settings.aggregate or ("weighted" if self.has_verifier else "majority")

    def settled(self) -> bool:
        """Whether the finished solutions meet the rule of `early_stop`, or `is_enough`."""
        if self.is_enough and self.is_enough():
            return True
        if self.settings.early_stop == "none" or not self.answers or self._settled:
            return self._settled
        if self._count_new_votes():
            is_vote = declared(self.settings.method).independent
            weighted_of = self.settings.n if is_vote and not self._counts_votes else None
            self._settled = is_settled(*self.votes(), self.settings, weighted_of)
        return self._settled

    def votes(self) -> tuple[list[str | None], list[float], Callable[[str, str], bool]]:
        """The answers of the ended paths, their weights, and what counts as one answer."""
        assert self.answers
        self._count_new_votes()
        by_count = self._counts_votes
        weights = [1.0 if by_count else self.probability(node.value) for node in self._stated]
        return [*self._stated.values()], weights, self.answers.equivalent

    @property
    def _counts_votes(self) -> bool:
        return self.aggregation == "majority" or not self.has_verifier

    def _count_new_votes(self) -> int:
        assert self.answers
        new, self._looked_at = self.nodes[self._looked_at :], len(self.nodes)
        continued = {node.parent for node in new}
        ended = [
            n for n in new if n.finished or (n.rollout and not n.viable and n not in continued)
        ]
        self._stated |= {node: self.answers.of(node) if node.finished else None for node in ended}
        return len(ended)

    @property
    def tokens_left(self) -> float:
        return (self.settings.budget or math.inf) - self.sampled

    def live_paths(self) -> Iterator[list[int]]:
        """The token sequences that the search may still continue, newest first."""
        yield from ([*self.root.step.tokens, *path] for path in self.writing)
        covered = set()
        for node in reversed(self.nodes):
            if not node.pruned:
                if node.state not in covered:
                    yield node.tokens()
                covered.update([node.state, node.parent.state if node.parent else 0])

    def _over_path(self, rule: str) -> Callable[[list[float]], float]:
        if rule == "product":
            span = self.best - self.worst
            return lambda scores: self.worst + span * math.prod(map(self.probability, scores))
        return min if rule == "min" else statistics.fmean

    def _sample_steps(
        self, nodes: Sequence[Node], widths: Sequence[int], greedy_first: bool
    ) -> Search[list[list[Node]]]:
        size = self.settings.node
        max_tokens = size if isinstance(size, int) else self.settings.step_tokens
        broods: list[list[Node]] = [[] for _ in nodes]
        draws: list[Draw] = []
        homes = []
        for node, width, brood in zip(nodes, widths, broods, strict=True):
            members = node.members()  # they take turns, best first
            for number in range(self.affordable(len(draws) + width) - len(draws)):
                is_greedy = greedy_first and number == 0
                sampling = self.sampling.greedy if is_greedy else self.sampling
                draws.append(self._draw(members[number % len(members)], max_tokens, sampling))
                homes.append(brood)
                yield from self.give_way(1)
        sampled = yield from self._sample(draws, "step" if size == "step" else "length")
        for draw, brood, (step,) in zip(draws, homes, sampled, strict=False):
            brood.append(self._add(draw.parent, step, draw.key))
            yield from self.give_way(1)
        return broods

    def _top_tokens(self, nodes: Sequence[Node], widths: Sequence[int]) -> Search[list[list[Node]]]:
        if self.tokens_left <= 0 or self.settled():
            raise OutOfBudget
        counts, left = [], self.tokens_left
        for width in widths:
            counts.append(int(min(width, left)))
            left -= counts[-1]
        broods = []
        for node, steps in zip(nodes, (yield TopTokens(nodes, counts)), strict=True):
            self.sampled += len(steps)
            broods.append([self._add(node, s, keys.branch(node.key, s.tokens[0])) for s in steps])
            yield from self.give_way(len(steps))
        return broods

    def _draw(self, parent: Node, max_tokens: int, sampling: Sampling) -> Draw:
        parent.draws += 1
        key = keys.branch(parent.key, parent.draws - 1)
        return Draw(parent, key, min(max_tokens, self.max_tokens - parent.length), sampling)

    def _sample(
        self, draws: list[Draw], until: Literal["step", "solution", "length"]
    ) -> Search[list[list[Step]]]:
        """As many of the draws as the budget pays for, in order.

        Draws go out in waves that fit the budget even at full length. So the budget is never
        passed, and the result is that of drawing one after another.
        """
        if draws and (self.tokens_left <= 0 or self.settled()):
            raise OutOfBudget
        results: list[list[Step]] = []
        while len(results) < len(draws) and (left := self.tokens_left) > 0:
            end = len(results)
            while end < len(draws) and draws[end].max_tokens <= left:
                left -= draws[end].max_tokens
                end += 1
            wave = draws[len(results) : end] or [draws[end]._replace(max_tokens=int(left))]
            sampled = yield Sample(wave, until)
            self.sampled += sum(len(step.tokens) for steps in sampled for step in steps)
            results += sampled
        return results

    def _add(self, parent: Node, step: Step, key: int) -> Node:
        size, self._idle_steps = len(step.tokens), 0
        state = self._states.setdefault((parent.state, step.tokens), len(self._states) + 1)
        if (parent.tree, state) not in self._counted:
            self._counted.add((parent.tree, state))
            self.unique += size
        length = parent.length + size
        if length == self.max_tokens and self.settings.finish_at_limit:
            step = step._replace(closed=True, finished=True)
        steps = parent.steps + step.closed
        within_limits = steps < (self.settings.depth or math.inf) and length < self.max_tokens
        node = Node(
            step,
            key,
            parent,
            index=len(self.nodes),
            state=state,
            tree=parent.tree,
            depth=parent.depth + 1,
            steps=steps,
            length=length,
            open_tokens=0 if step.closed else parent.open_tokens + size,
            expandable=within_limits and not step.finished,
            prior=math.exp(step.logprob / size),
        )
        self.nodes.append(node)
        return node
