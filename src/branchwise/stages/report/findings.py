"""A workspace's stored results, and the conclusions that follow from them."""

import functools
from collections.abc import Sequence
from pathlib import Path

from branchwise.errors import InputError
from branchwise.files import Row, read_versioned
from branchwise.reports import conclusions
from branchwise.reports.conclusions import Conclusion, Scale
from branchwise.reports.metrics import collect_metrics, load_rows
from branchwise.reports.options import Option, options_of
from branchwise.reports.runs import load_curves, load_solved
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import best_round, evaluations


class Findings:
    """Of whatever has run so far."""

    def __init__(self, params: Params, root: Path = Path()) -> None:
        self.params, self.root = params, root
        plan = {n: one for n, one in evaluations(params).items() if (root / one.folder).is_dir()}
        if not plan:
            raise InputError("there are no results yet: run `dvc repro`")
        self.folders = {name: root / one.folder for name, one in plan.items()}
        self.metrics = collect_metrics(self.folders, {n: one.versus for n, one in plan.items()})
        self.verifiers = self.diagnostics("verifier", [*params.verifiers, *params.heads])
        # The run that the conclusions are about.
        self.main = params.recommended if params.recommended in plan else next(iter(plan))
        self.rows = functools.cache(lambda name: load_rows(self.folders[name]))

    def diagnostics(self, kind: str, names: Sequence[str]) -> dict[str, Row]:
        files = {name: self.root / layout.DIAGNOSTICS / f"{kind}-{name}.json" for name in names}
        return {name: read_versioned(file, 1) for name, file in files.items() if file.is_file()}

    @functools.cached_property
    def comparable(self) -> list[str]:
        """The runs on the same problems as the main one, which comes first."""

        def questions(name: str) -> set[str]:
            return {row["question"] for row in self.rows(name)}

        wanted = questions(self.main)
        names = [name for name in self.folders if questions(name) == wanted]
        return sorted(names, key=lambda name: name != self.main)

    @functools.cached_property
    def conclusions(self) -> list[Conclusion]:
        main, params = self.metrics[self.main], self.params
        scale = Scale(rewarded="reward" in main)
        found = conclusions.what_to_use(self._options(), scale)
        for round in reversed(params.last_chain):
            runs = (self.metrics.get(f"{round}/{run}", {}) for run in ("greedy", "search"))
            greedy, search = (run.get("versus") for run in runs)
            if greedy and search:
                used = best_round(params, self.root)
                found.append(conclusions.training(round, greedy, search, used, scale))
                break
        settings = main["settings"]
        used_verifiers = [*settings.get("verifier", ()), settings.get("outcome_verifier") or ""]
        names = [Path(one).name for one in used_verifiers if Path(one).name in self.verifiers]
        found += [conclusions.trust(n, self.verifiers[n]) for n in names or [*self.verifiers][:1]]
        if not scale.rewarded:
            found.append(conclusions.limit(self.main, main, self.rows(self.main), self._passes()))
        return conclusions.too_few(main["problems"]) + found

    def _options(self) -> list[Option]:
        """Of the first models. What later ones add is a conclusion of its own."""
        names = [
            name for name in self.comparable if name in self.params.searches or name == self.main
        ]
        runs = ((n, self.metrics[n], self.rows(n), load_solved(self.folders[n])) for n in names)
        return [option for run in runs for option in options_of(*run)]

    def _passes(self) -> list[float]:
        """From a pool that cost about as much as the main run, or none."""
        for name in self.comparable:
            if self.metrics[name]["tokens"] >= self.metrics[self.main]["tokens"] / 2:
                points = load_curves(self.folders[name])
                if passes := [point["accuracy"] for point in points if point["rule"] == "pass"]:
                    return passes
        return []
