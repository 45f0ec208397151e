"""How well a model does with each of several prompts, and which of them is best."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from branchwise.progress import notice
from branchwise.solver.choosing import Showing, cheapest_first, choose
from branchwise.solver.results import Result
from branchwise.solver.resuming import solve_showing_progress
from branchwise.solver.solver import Solver
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.problem import Problem


class Tried(NamedTuple):
    format: StepFormat
    results: list[Result]
    seconds: float

    @property
    def pass_rate(self) -> float:
        graded = [[c.correct for c in r.candidates if not c.ungraded] for r in self.results]
        shares = zip(graded, self.results, strict=True)
        return fmean(
            [fmean(map(bool, own or [False])) for own, r in shares if own or not r.candidates]
            or [0]
        )

    @property
    def showing(self) -> Showing:
        each = {
            result.question: fmean([bool(one.correct) for one in result.candidates] or [0])
            for result in self.results
        }
        return Showing.of(each, self.tokens)

    @property
    def samples(self) -> int:
        return sum(len(result.candidates) for result in self.results)

    @property
    def tokens(self) -> float:
        """Of one sample."""
        return sum(result.tokens.sampled for result in self.results) / max(self.samples, 1)

    def joined(self, later: "Tried") -> "Tried":
        return Tried(self.format, self.results + later.results, self.seconds + later.seconds)


def try_prompt(solver: Solver, name: str, format: StepFormat, problems: Sequence[Problem]) -> Tried:
    policy = solver.engine.policy
    policy.codec = Codec(format, policy.codec.tokenizer, policy.codec.stops)
    start = time.perf_counter()
    results = solve_showing_progress(solver, problems, f"trial of `{name}`")
    seconds = time.perf_counter() - start + sum(one.replayed_seconds for one in results)
    tried = Tried(format, results, seconds)
    ungraded = solver.task.count_ungraded(tried.samples)
    for candidate in (one for result in tried.results for one in result.candidates):
        ungraded.add(candidate.ungraded)
    ungraded.settle()
    notice(f"trial: `{name}`: {tried.pass_rate:.0%} right, in {tried.tokens:.0f} tokens a sample")
    return tried


def run_off(
    solver: Solver, tried: Mapping[str, Tried], spare: Sequence[Problem]
) -> dict[str, Tried]:
    """The prompts that stay close to the best as they are tried on more and more problems.

    It takes at most as many samples again as `tried` has.
    """
    close, turns = _close_to_best(tried), len(tried)
    size = len(close[best_prompt(close)].results)
    for start in range(0, len(spare), size):
        turns -= len(close)
        if len(close) == 1 or turns < 0:
            break
        notice(f"trial: {len(close)} prompts are close, so they get more problems")
        more = spare[start : start + size]
        close = _close_to_best(
            {n: one.joined(try_prompt(solver, n, one.format, more)) for n, one in close.items()}
        )
    return close


def best_prompt(tried: Mapping[str, Tried]) -> str:
    """Of prompts that do equally well, the one that gets shorter solutions is cheaper."""
    fitting = {name: one for name, one in tried.items() if one.samples} or tried
    return choose(
        cheapest_first({name: Showing(one.pass_rate, one.tokens) for name, one in fitting.items()})
    )


def _close_to_best(tried: Mapping[str, Tried]) -> dict[str, Tried]:
    """One that did just the same on every problem, such as solving none, is no rival."""
    best = tried[best_prompt(tried)]

    def is_close(rival: Showing) -> bool:
        return rival.each != best.showing.each and not best.showing.clearly_beats(rival)

    return {
        n: one for n, one in tried.items() if one is best or (one.samples and is_close(one.showing))
    }
