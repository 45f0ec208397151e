"""A workspace's report: what its stages stored, as sections with a table and charts each."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row, atomic, fingerprint, read_versioned, write_json, write_text
from branchwise.pipeline import layout
from branchwise.pipeline.evaluations import evaluations
from branchwise.pipeline.params import Params
from branchwise.reports import tables
from branchwise.reports.charts import Point, against_cost, chart
from branchwise.reports.pages import write_page
from branchwise.reports.results import collect_metrics, load_rows, score

CROSSED = ("/old-policy", "/old-verifiers", "/start-greedy")  # too many for the charts of cost


class Section(NamedTuple):
    name: str
    title: str
    note: str
    table: tables.Table
    charts: Sequence[Row] = ()


class Report:
    """Of whatever has run so far."""

    def __init__(self, params: Params, root: Path = Path()) -> None:
        self.params, self.root = params, root
        plan = {n: one for n, one in evaluations(params).items() if (root / one.folder).is_dir()}
        if not plan:
            raise InputError("there are no results yet: run `dvc repro`")
        self.folders = {name: root / one.folder for name, one in plan.items()}
        self.metrics = collect_metrics(self.folders, {n: one.versus for n, one in plan.items()})
        self.verifiers = self._diagnostics("verifier", [*params.verifiers, *params.heads])
        self.measure = "mean reward" if params.reward.model else "accuracy %"

    def write_page(self, path: Path) -> None:
        title = f"Results on {self.params.task.name}"
        write_page(path, "report.html", title=title, sections=self.sections())

    def write_tables(self, folder: Path) -> None:
        with atomic(folder) as draft:
            for section in self.sections():
                write_text(draft / f"{section.name}.csv", tables.as_csv(section.table))
                write_text(draft / f"{section.name}.md", tables.markdown(section.table))

    def write_plots(self, folder: Path) -> None:
        """Points for the plots that dvc.yaml declares. DVC cannot plot an empty file."""
        measures = ("accuracy", "coverage", "tokens", "seconds")
        plots = {
            "runs": [{"run": n} | {k: run[k] for k in measures} for n, run in self.metrics.items()],
            "rounds": self._by_round() or [dict.fromkeys(["round", "greedy", "search"])],
            "calibration": [
                point | {"verifier": name}
                for name, found in self.verifiers.items()
                for point in found["calibration"]
            ]
            or [dict.fromkeys(["score", "correct"])],
        }
        with atomic(folder) as draft:
            for name, points in plots.items():
                write_json(draft / f"{name}.json", points)

    def markdown(self) -> str:
        return "\n".join(f"# {s.title}\n\n{tables.markdown(s.table)}" for s in self.sections())

    def sections(self) -> list[Section]:
        metrics, params = self.metrics, self.params
        recommended = self.folders.get(params.recommended)
        records = self._lineage()
        sections = [
            Section(
                "results",
                "Results",
                "Intervals are over problems. Coverage counts problems with any right candidate, "
                "and precision those whose majority is right. Tokens are sampled, a problem.",
                tables.results(metrics),
                self._cost_charts(),
            ),
            Section("seeds", "Seeds", "Results are means over these.", tables.seeds(metrics)),
            Section(
                "failures",
                "Failures",
                "Shares of all problems. For the first kind, sample more or improve the policy; "
                "for the second, widen the search; for the third, improve the verifier.",
                tables.failures(metrics),
            ),
            Section(
                "difficulty",
                "By difficulty",
                "Quarters of the problems, by the share of right candidates over all runs.",
                tables.difficulty(metrics),
            ),
            Section(
                "rounds",
                "Rounds and baselines",
                f"In {self.measure}. Costs follow the first models, and add up over rounds.",
                tables.improvement(metrics, self._work()),
                self._round_charts(),
            ),
            Section(
                "verifiers",
                "Verifiers",
                "On validation rollouts. A calibrated verifier follows the diagonal.",
                tables.verifiers(self.verifiers),
                [_calibration(name, found) for name, found in self.verifiers.items()],
            ),
            Section(
                "uncertainty",
                "Uncertainty",
                "It should be higher on shifted validation rollouts than on familiar ones.",
                tables.uncertainty(self.verifiers),
            ),
            Section(
                "embedders",
                "Embedders",
                "On held-out pairs.",
                tables.embedders(self._diagnostics("embedder", [*params.embedders])),
            ),
            Section(
                "reward-models",
                "Reward models",
                "On held-out pairs.",
                tables.reward_models(self._diagnostics("reward", [*params.reward_models])),
            ),
            Section(
                "redundancy",
                "Redundancy",
                "Sibling steps sampled for each state kept.",
                tables.redundancy(metrics),
            ),
            Section(
                "wrong",
                "Wrong answers",
                f"The first {tables.WRONG_SHOWN} of the run {params.recommended}.",
                tables.wrong_answers(load_rows(recommended) if recommended else []),
            ),
            Section(
                "lineage",
                "Lineage",
                f"Inputs by content hash. Each folder's {layout.LINEAGE} adds the settings.",
                tables.lineage(records, {n: fingerprint(r["code"]) for n, r in records.items()}),
            ),
        ]
        return [section for section in sections if len(section.table) > 1]

    def _cost_charts(self) -> list[Row]:
        first = next(iter(self.metrics.values()))
        runs = {
            name: run
            for name, run in self.metrics.items()
            if all(run[key] == first[key] for key in ("split", "problems"))
            and not name.endswith(CROSSED)
        }
        costs = {"tokens": "sampled tokens a problem", "seconds": "seconds for all problems"}
        return [against_cost(runs, cost, title, self.measure) for cost, title in costs.items()]

    def _start(self) -> dict[str, str]:
        """The runs that stand for round 0."""
        first = next(iter(self.params.rounds), None)
        runs = {run: f"{first}/start-{run}" for run in ("greedy", "validation")}
        if not first:
            runs["greedy"] = next(
                (n for n, r in self.metrics.items() if r["method"] == "greedy"), ""
            )
        return runs | {"search": self.params.recommended}

    def _by_round(self) -> list[Row]:
        """Along the chain that ends in the last round."""
        chain = self.params.last_chain
        names = [self._start(), *({r: f"{n}/{r}" for r in ("greedy", "search")} for n in chain)]
        return [
            {"round": number} | {run: score(self.metrics[own[run]]) for run in ("greedy", "search")}
            for number, own in enumerate(names)
            if own["greedy"] in self.metrics and own["search"] in self.metrics
        ]

    def _round_charts(self) -> list[Row]:
        rows = self._by_round()
        lines = {run: [Point(r["round"], r[run]) for r in rows] for run in ("greedy", "search")}
        return [chart("round", self.measure, lines)] if rows else []

    def _work(self) -> dict[str, Row]:
        def total(folders: list[Path]) -> Row:
            files = [file for folder in folders for file in (self.root / folder).glob("*.json")]
            done = [read_versioned(file, 1) for file in sorted(files)]
            return {key: sum(one.get(key, 0) for one in done) for key in ("sampled", "seconds")}

        params = self.params
        work = {
            n: total([layout.ROUND_REPORTS / r for r in params.lineage(n)]) for n in params.rounds
        }
        work |= {name: total([layout.BASELINE_REPORTS / name]) for name in params.baselines}
        return {"start": total([]) | self._start()} | work if work else {}

    def _diagnostics(self, kind: str, names: Sequence[str]) -> dict[str, Row]:
        files = {name: self.root / layout.DIAGNOSTICS / f"{kind}-{name}.json" for name in names}
        return {name: read_versioned(file, 1) for name, file in files.items() if file.is_file()}

    def _lineage(self) -> dict[str, Row]:
        homes = [self.root / self.params.home(n).policy.parent for n in [None, *self.params.rounds]]
        files = [file for home in homes for file in sorted(home.rglob(layout.LINEAGE))]
        files += [
            self.folders[n] / layout.LINEAGE for n in self.params.searches if n in self.folders
        ]
        return {
            file.parent.relative_to(self.root).as_posix(): read_versioned(file, 1)
            for file in files
            if file.is_file()
        }


def _calibration(name: str, diagnostics: Row) -> Row:
    lines: dict[str, list[Point]] = {}
    for point in diagnostics["calibration"]:
        if point["step"] <= 5:
            lines.setdefault(f"step {point['step']}", []).append(
                Point(point["score"], point["correct"])
            )
    return chart(
        f"score of {name}", "mean outcome", lines | {"ideal": [Point(0.0, 0), Point(1.0, 1)]}
    )
