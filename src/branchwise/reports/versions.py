"""The results on the last version of the data, and what has changed since."""

from collections.abc import Sequence
from pathlib import Path

from branchwise.files import Row, fingerprint, read_versioned, write_json
from branchwise.reports.conclusions import Conclusion, Scale, interval_of, verdict
from branchwise.reports.metrics import MEASURES, by_question, measure_of
from branchwise.reports.runs import groups_in
from branchwise.reports.statistics import paired_interval, with_interval

FORMAT_VERSION = 1


class Versions:
    def __init__(self, path: Path, data: str, rows: Sequence[Row]) -> None:
        """`rows` are of the recommended search, on the version of the problems named `data`."""
        stored = read_versioned(path, FORMAT_VERSION)["versions"] if path.is_file() else []
        self._earlier = [one for one in stored if one["data"] != data][-1:]
        self._path, self._data, self._rows = path, data, rows
        self._measure = measure_of(rows)
        scores = by_question(rows, MEASURES[self._measure])
        self._scores = {fingerprint(question): float(one) for question, one in scores.items()}

    def save(self) -> None:
        versions = [*self._earlier, {"data": self._data, "scores": self._scores}]
        write_json(self._path, {"format_version": FORMAT_VERSION, "versions": versions})

    def versus_last(self) -> Row | None:
        """The paired difference, on the problems that both versions have."""
        old = self._earlier[0]["scores"] if self._earlier else {}
        rows = {fingerprint(row["question"]): row for row in self._rows}
        if not (shared := [key for key in self._scores if key in old]):
            return None
        pairs = ([scores[key] for key in shared] for scores in (self._scores, old))
        gain = paired_interval(next(pairs), next(pairs), groups_in([rows[key] for key in shared]))
        return {"problems": len(shared)} | with_interval(self._measure, gain)


def since_last(versus: Row, scale: Scale) -> Conclusion:
    gain = interval_of(versus)
    return Conclusion(
        "Since the data last changed",
        f"On the {versus['problems']} problems that both versions have, this one is "
        f"{verdict(gain)}: {scale.change(gain)}.",
    )
