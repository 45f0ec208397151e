"""A workspace's stored results, and the conclusions that follow from them."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

from branchwise.errors import InputError
from branchwise.files import Row, fingerprint, read_versioned
from branchwise.reports import adapting, conclusions, escalation
from branchwise.reports.conclusions import Conclusion, Scale
from branchwise.reports.metrics import MEASURES, collect_metrics, difference, load_rows
from branchwise.reports.options import Option, options_of
from branchwise.reports.runs import load_curves, load_solved
from branchwise.reports.statistics import with_interval
from branchwise.reports.versions import Versions, since_last
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.dvc_internals import outdated_outputs
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import best_round, evaluations
from branchwise.workspace.rungs import RECORD
from branchwise.workspace.template import why_outdated

TWINS = {"search": "validation", "greedy": "greedy-validation"}  # of a round, on validation


class Findings:
    """Of whatever has run so far."""

    def __init__(self, params: Params, root: Path = Path()) -> None:
        self.params, self.root = params, root
        plan = {n: one for n, one in evaluations(params).items() if (root / one.folder).is_dir()}
        if not plan:
            raise InputError("there are no results yet: run `dvc repro`")
        # To DVC, all of a workspace that awaits its upgrade looks changed.
        outdated = set() if why_outdated(root) else outdated_outputs(root, layout.RUNS.parent)
        self._outdated = {*map(Path, outdated)}
        self.stale = [
            n for n, one in plan.items() if self._outdated & {one.folder, *one.folder.parents}
        ]
        if not (plan := {name: one for name, one in plan.items() if name not in self.stale}):
            raise InputError(
                "the data, models or settings have changed since every run: run `dvc repro`"
            )
        self.folders = {name: root / one.folder for name, one in plan.items()}
        self.rungs = self._rungs()
        kept = [f"{name}/greedy" for name, rung in self.rungs.items() if rung["kept"]]
        versus = {name: one.versus for name, one in plan.items()}
        versus |= {later: earlier for earlier, later in itertools.pairwise(kept)}
        self.metrics = collect_metrics(self.folders, versus)
        self.verifiers = self.diagnostics("verifier", [*params.verifiers, *params.heads])
        # The run that the conclusions are about.
        self.main = params.recommended if params.recommended in plan else next(iter(plan))
        self.rows = functools.cache(lambda name: load_rows(self.folders[name]))
        self._questions = functools.cache(lambda name: {row["question"] for row in self.rows(name)})
        self._compare_with_baselines()
        self._compare_with_chance()
        self._best_round = round = best_round(params, root)
        self.used = f"{round}/search" if round else params.recommended  # by `solve` and `serve`
        for name, run in self.metrics.items():
            run.setdefault("operations", None)
            run["recommended"] = name == self.used
        if self.rungs and self.used in self.metrics:
            self._account_for_gain([adapting.UNTOUCHED, *kept][-1])
        self.versions = None
        if self.used in self.metrics and (problems := root / layout.PROBLEMS).is_dir():
            data = fingerprint(problems, *filter(Path.exists, [root / layout.VERDICTS]))
            self.versions = Versions(root / layout.VERSIONS, data, self.rows(self.used))
            if versus_last := self.versions.versus_last():
                self.metrics[self.used]["versus_last"] = versus_last

    def _rungs(self) -> dict[str, Row]:
        folders = {name: layout.RUNG_REPORTS / name for name in self.params.rungs}
        files = {n: self.root / f / RECORD for n, f in folders.items() if f not in self._outdated}
        return {name: read_versioned(file, 1) for name, file in files.items() if file.is_file()}

    def _account_for_gain(self, trained: str) -> None:
        """`trained` is greedy decoding of the policy that the search runs on."""
        run, rows = self.metrics[self.used], self.rows(self.used)
        for key, other in (("versus_untouched", adapting.UNTOUCHED), ("versus_greedy", trained)):
            if other in self.metrics and self._alike(other, self.used):
                gain = difference(rows, self.rows(other), MEASURES["accuracy"])
                run[key] = with_interval("accuracy", gain)
                run[key]["unread"] = adapting.gain_from_format(rows, self.rows(other))
        files = [self.root / layout.PROBLEMS / f"{one}.jsonl" for one in ("train", run["split"])]
        if all(file.is_file() for file in files):
            run["commonest_answer"] = adapting.commonest_answer(*map(load_problems, files))
        for name, rung in self.rungs.items():
            if own := self.metrics.get(f"{name}/greedy"):
                own["rung"] = {key: rung[key] for key in ("learned", "examples", "steps", "took")}

    def _compare_with_baselines(self) -> None:
        """Only this tells what a round owes to search, and what to any training at all."""
        for round, baseline in itertools.product(self.params.rounds, self.params.baselines):
            ours, theirs = f"{round}/greedy", f"{baseline}/greedy"
            if ours in self.metrics and theirs in self.metrics and self._alike(ours, theirs):
                measure = "reward" if "reward" in self.metrics[ours] else "accuracy"
                gain = difference(self.rows(ours), self.rows(theirs), MEASURES[measure])
                gains = self.metrics[ours].setdefault("versus_baselines", {})
                gains[baseline] = with_interval(measure, gain)

    def _compare_with_chance(self) -> None:
        """Of each escalation whose first and last tier are runs of their own."""
        for name, run in self.metrics.items():
            ends = [*run.get("tiers", ())][:: max(len(run.get("tiers", ())) - 1, 1)]
            if run.get("withheld"):  # which chance would not
                continue
            is_candidate = {*ends} & {*run.get("choices", ())}
            if (
                ends
                and not is_candidate
                and all(e in self.metrics and self._alike(e, name) for e in ends)
            ):
                own = [(self.metrics[end], self.rows(end)) for end in ends]
                run["versus_random"] = escalation.versus_random(run, self.rows(name), own)

    def _alike(self, name: str, other: str) -> bool:
        """Whether two runs are on the same problems."""
        return self._questions(name) == self._questions(other)

    def diagnostics(self, kind: str, names: Sequence[str]) -> dict[str, Row]:
        files = {name: layout.DIAGNOSTICS / f"{kind}-{name}.json" for name in names}
        files = {
            name: self.root / file for name, file in files.items() if file not in self._outdated
        }
        return {name: read_versioned(file, 1) for name, file in files.items() if file.is_file()}

    @functools.cached_property
    def comparable(self) -> list[str]:
        """The runs on the same problems as the main one, which comes first."""
        names = [name for name in self.folders if self._alike(name, self.main)]
        return sorted(names, key=lambda name: name != self.main)

    @functools.cached_property
    def conclusions(self) -> list[Conclusion]:
        main, params = self.metrics[self.main], self.params
        scale = Scale(rewarded="reward" in main)
        problems = layout.PROBLEMS / f"{main['split']}.jsonl"
        if self.rungs and (used := self.metrics.get(self.used)):
            found = [adapting.recommendation(self.used, used, self.rungs, problems)]
            found += [adapting.training(self.rungs), *adapting.without_skill(used)]
        else:
            found = conclusions.what_to_use(self._options(), self.used, problems, scale)
        found += escalation.conclusions(self.metrics)
        if versus_last := self.metrics.get(self.used, {}).get("versus_last"):
            found.append(since_last(versus_last, scale))
        for round in reversed(params.last_chain):
            runs = (self.metrics.get(f"{round}/{run}", {}) for run in ("greedy", "search"))
            greedy, search = (run.get("versus") for run in runs)
            if greedy and search:
                best = self._best_round
                rivals = self.metrics[f"{round}/greedy"].get("versus_baselines", {})
                found.append(conclusions.training(round, greedy, search, rivals, best, scale))
                break
        settings = main["settings"]
        used_verifiers = [*main.get("verifiers", ()), settings.get("outcome_verifier") or ""]
        names = [Path(one).name for one in used_verifiers if Path(one).name in self.verifiers]
        if main["method"] == "greedy" and self.rungs:  # which no verifier has a say in
            names = []
        elif not names:
            names = [*self.verifiers][:1]
        found += [
            conclusions.trust(name, self.verifiers[name], self.params.learns_forced(name))
            for name in names
        ]
        found += conclusions.untried(main.get("untried", {}))
        if not scale.rewarded:
            found.append(conclusions.limit(self.main, main, self.rows(self.main), self._passes()))
        return conclusions.left_out(self.stale) + conclusions.too_few(main["problems"]) + found

    def _options(self) -> list[Option]:
        """The searches of the first models, and the two of each round."""
        scores = {
            name: self.metrics[name].get("validation", {}).get("score")
            for name in self.comparable
            if name in self.params.searches or name == self.main
        }
        for round, (run, twin) in itertools.product(self.params.rounds, TWINS.items()):
            name, tried = f"{round}/{run}", self.metrics.get(f"{round}/{twin}")
            if name in self.comparable and tried:
                scores[name] = tried.get("reward", tried["accuracy"])
        return [
            option
            for name, score in scores.items()
            for option in options_of(
                name, self.metrics[name], self.rows(name), load_solved(self.folders[name]), score
            )
        ]

    def _passes(self) -> list[float]:
        """From a pool that cost about as much as the main run, or none."""
        for name in self.comparable if "tiers" not in self.metrics[self.main] else ():
            if self.metrics[name]["tokens"] >= self.metrics[self.main]["tokens"] / 2:
                points = load_curves(self.folders[name])
                if passes := [point["accuracy"] for point in points if point["rule"] == "pass"]:
                    return passes
        return []
