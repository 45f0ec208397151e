"""Early stopping, replayed on stored samples in the order of their drawing."""

from collections.abc import Sequence
from statistics import fmean

from branchwise.files import Row
from branchwise.reports.curves import Weigh
from branchwise.reports.statistics import Groups, accuracy_interval
from branchwise.search.settings import SearchSettings
from branchwise.search.stopping import is_settled, wave_size
from branchwise.search.voting import Equivalent, vote
from branchwise.tasks.samples import Sample

RULES = [("majority", "beta"), ("majority", "window"), ("weighted", "beta")]


def adaptive_points(
    problems: Sequence[Sequence[Sample]],
    equivalent: Equivalent,
    settings: SearchSettings,
    weigh: Weigh,
    groups: Groups = None,
) -> list[Row]:
    """A row for each rule and largest number of samples n: the powers of two, and all."""
    most = min(filter(None, map(len, problems)), default=0)
    scored = any(sample.score is not None for own in problems for sample in own)
    rows = []
    for kind, rule in (one for one in RULES if scored or one[0] == "majority"):
        own = settings.model_copy(update={"early_stop": rule})
        stops = [_drawn(samples[:most], kind, equivalent, own) for samples in problems]
        for n in (n for n in range(4, most + 1) if n == most or n.bit_count() == 1):
            drawn = [samples[: min(n, stop)] for samples, stop in zip(problems, stops, strict=True)]
            weights = weigh if kind == "weighted" else None
            solved = [_is_right(samples, weights, equivalent) for samples in drawn]
            accuracy, (low, high) = fmean(solved), accuracy_interval(solved, groups)
            row = {"rule": f"{kind}-{rule}", "n": n, "accuracy": accuracy}
            row |= {"accuracy_low": low, "accuracy_high": high}
            costs = [sample.tokens for samples in drawn for sample in samples]
            if None not in costs:
                row["tokens"] = sum(filter(None, costs)) / len(problems)
            rows.append(row)
    return rows


def _drawn(
    samples: Sequence[Sample], kind: str, equivalent: Equivalent, settings: SearchSettings
) -> int:
    answers = [sample.answer for sample in samples]
    weights = [1.0 if kind == "majority" else min(max(s.score or 0, 0), 1) for s in samples]
    looks = range(wave_size(settings), len(samples), wave_size(settings))
    settled = (n for n in looks if is_settled(answers[:n], weights[:n], equivalent, settings))
    return next(settled, len(samples))


def _is_right(samples: Sequence[Sample], weigh: Weigh | None, equivalent: Equivalent) -> bool:
    scores = [sample.score or 0.0 for sample in samples] if weigh else None
    won = vote([sample.answer for sample in samples], equivalent, scores, weigh)
    return won is not None and bool(samples[won].correct)
