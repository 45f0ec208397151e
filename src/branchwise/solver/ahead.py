"""Making a vote's next draws early, in rows that a small batch has to spare.

Stopping early draws a few solutions at a time, which leaves the batch of a few questions nearly
empty. A draw is decided by its key, so making it early changes no result. One that the vote never
asks for counts as forwarded, like a wrong guess, and not as sampled.
"""

from collections.abc import Callable
from typing import Any

from branchwise.search import keys
from branchwise.search.methods.sample import SAMPLES
from branchwise.search.node import Step
from branchwise.search.requests import Request, Sample, Search, T, relayed
from branchwise.search.settings import SearchSettings

MOST_AT_ONCE = 4  # an easy question needs two or three
WORTH_IN_GUESSES = 4  # of a row, as most early draws are used and most guesses are not


def draws_in_waves(settings: SearchSettings) -> bool:
    """Whether the search is a vote whose next draws are known beforehand."""
    is_limited = settings.budget or settings.limits_thinking
    return settings.method == "sample" and settings.early_stop != "none" and not is_limited


def drawing_ahead(
    vote: Search[T], settings: SearchSettings, rows: Callable[[], float]
) -> Search[T]:
    """`rows` says how many of the engine's free rows are this vote's now."""
    made: dict[int, list[Step]] = {}  # by key

    def early(request: Request) -> Search[Any]:
        if not isinstance(request, Sample):
            return (yield request)
        if draws := [draw for draw in request.draws if draw.key not in made]:
            root = draws[0].parent
            at_once = min(MOST_AT_ONCE, int(WORTH_IN_GUESSES * rows()))
            end = min(settings.n or SAMPLES, root.draws + at_once - len(draws))
            later = (keys.branch(root.key, number) for number in range(root.draws, end))
            draws += [draws[0]._replace(key=key) for key in later]
            drawn = yield Sample(draws, request.until)
            made.update(zip((draw.key for draw in draws), drawn, strict=True))
        return [made.pop(draw.key) for draw in request.draws]

    return relayed(vote, early)
