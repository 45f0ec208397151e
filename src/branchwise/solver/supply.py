"""Where one search's draws come from: the store if it has them, and else the engine.

Stopping early draws a few solutions at a time, which leaves the batch of a few questions nearly
empty. So a vote's next draws are made ahead, in the spare rows. That changes no result, as a draw
is decided by its key. One that the vote never asks for counts as forwarded, and not as sampled.
"""

from typing import TYPE_CHECKING, Any

from branchwise.runtime.shards import processes_on_this_clock
from branchwise.search import keys
from branchwise.search.declaration import declared
from branchwise.search.methods.sample import SAMPLES
from branchwise.search.node import Step
from branchwise.search.requests import Draw, Request, Sample, Search, T, relayed
from branchwise.search.tree import Tree
from branchwise.solver.thinking import ThinkingLimits

if TYPE_CHECKING:
    from branchwise.engine.draw_store import DrawStore
    from branchwise.engine.scheduler import Engine

MOST_AHEAD = 4  # draws at once; an easy question needs two or three
# A draw made ahead is usually used and a guessed token is not, so it may take so many spare rows.
ROWS_WORTH = 4

Handed = dict[tuple[Any, ...], list[Step]]  # one problem's draws, from a tier to the next


class Supply:
    def __init__(
        self,
        tree: Tree,
        engine: "Engine",
        store: "DrawStore | None",
        looks_ahead: bool = True,
        handed: Handed | None = None,
    ) -> None:
        """Without `looks_ahead`, the draws are not those of the tree's own method."""
        self._tree, self._engine = tree, engine
        self._handed, self._earlier = handed, dict(handed or {})
        # A replayed draw could not be scored, where the scores come only with the draws.
        self._store = None if engine.policy.tops and not engine.policy.reads_any_tops else store
        settings = tree.settings
        self._thinking = (
            ThinkingLimits(tree, engine.policy.codec) if settings.limits_thinking else None
        )
        in_waves = declared(settings.method).independent and settings.early_stop != "none"
        # A greedy draw is unlike those after it.
        in_waves = in_waves and not getattr(settings, "with_greedy", False)
        self._looks_ahead = looks_ahead and in_waves and not (settings.budget or self._thinking)
        self._ahead: dict[int, list[Step]] = {}  # by key
        self._seconds, self._tokens = 0.0, 0  # of the draws that it has kept

    def to(self, search: Search[T]) -> Search[T]:
        is_needed = self._store or self._thinking or self._looks_ahead or self._handed is not None
        return relayed(search, self._relay) if is_needed else search

    def _relay(self, request: Request) -> Search[Any]:
        if not (self._thinking and isinstance(request, Sample)):
            return (yield from self._unpaid(request))
        writings = yield from relayed(self._thinking.written(request), self._unpaid)
        # On torch, one that was left alone is the whole draw too, which other searches can replay.
        if self._store and self._engine.policy.runners and self._tree.settings.exits_thinking:
            plain = [one for one in writings if one.whole and not one.is_steered]
            seconds = (self._seconds + self._tree.replayed_seconds) / max(
                self._tokens + self._tree.replayed, 1
            )
            drawn = (
                (one.steps, seconds * (len(one.path) - one.draw.parent.length)) for one in plain
            )
            self._store.keep([one.draw for one in plain], "solution", drawn)
        return [one.steps for one in writings]

    def _unpaid(self, request: Request) -> Search[Any]:
        """What an earlier tier has drawn is taken from it, and is not counted again."""
        if self._handed is None or not isinstance(request, Sample):
            return (yield from self._draws(request))
        draws, until = request
        names = [(hash((*draw.parent.tokens(),)), *draw[1:], until) for draw in draws]
        known = [self._earlier.pop(name, None) for name in names]
        self._tree.reused += sum(len(step.tokens) for steps in known for step in steps or ())
        missing = [draw for draw, steps in zip(draws, known, strict=True) if not steps]
        new = iter((yield from self._draws(Sample(missing, until))))
        found = [steps or next(new) for steps in known]
        self._handed.update(zip(names, found, strict=True))
        return found

    def _draws(self, request: Request) -> Search[Any]:
        if not isinstance(request, Sample):
            return (yield request)
        draws, until = request
        found = [self._ahead.pop(draw.key, None) for draw in draws]
        for at, stored in enumerate(self._store.find(draws, until) if self._store else ()):
            if stored and not found[at]:
                found[at] = stored.steps
                self._tree.replayed += sum(len(step.tokens) for step in stored.steps)
                self._tree.replayed_seconds += stored.seconds
        if not (missing := [draw for draw, steps in zip(draws, found, strict=True) if not steps]):
            return found
        later = self._later(missing) if self._looks_ahead else []
        drawn = yield Sample(missing + later, until)
        self._keep(missing + later, until, drawn)
        self._ahead.update(zip((draw.key for draw in later), drawn[len(missing) :], strict=True))
        new = iter(drawn)
        return [steps or next(new) for steps in found]

    def _later(self, missing: list[Draw]) -> list[Draw]:
        root = missing[0].parent
        at_once = min(MOST_AHEAD, int(ROWS_WORTH * self._engine.free_rows_a_job()))
        end = min(self._tree.settings.n or SAMPLES, root.draws + at_once - len(missing))
        return [missing[0]._replace(key=keys.branch(root.key, n)) for n in range(root.draws, end)]

    def _keep(self, draws: list[Draw], until: str, drawn: list[list[Step]]) -> None:
        if self._store:
            sizes = [sum(len(step.tokens) for step in steps) for steps in drawn]
            rate = self._engine.take_sampling_seconds() / processes_on_this_clock() / sum(sizes)
            self._seconds, self._tokens = (
                self._seconds + rate * sum(sizes),
                self._tokens + sum(sizes),
            )
            self._store.keep(draws, until, zip(drawn, (rate * size for size in sizes), strict=True))
