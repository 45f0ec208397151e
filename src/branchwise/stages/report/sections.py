"""A workspace's report: its conclusions, and then sections with a table and charts each."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode

from branchwise.files import Row, atomic, fingerprint, read_versioned, write_json, write_text
from branchwise.reports import adapting, escalation, tables
from branchwise.reports.charts import Chart, Point
from branchwise.reports.metrics import score
from branchwise.reports.options import RULES
from branchwise.reports.pages import write_page
from branchwise.reports.runs import TREES, WRONG_SHOWN, load_curves
from branchwise.reports.terms import TERMS
from branchwise.reports.viewer import write_trees_of
from branchwise.stages.report.findings import Findings
from branchwise.workspace import layout

CROSSED = ("/old-policy", "/old-verifiers", "/start-greedy")  # too many for the charts of cost
STEPS_CALIBRATED = 5
LINES = RULES | {"pass": "any sample is right"}
CAVEAT = (
    "Brackets hold 95% intervals. What to use is chosen on validation problems, and never on those "
    "that the figures come from. Each command repeats its figure, and `serve` takes --search too."
)


class Section(NamedTuple):
    name: str
    title: str
    note: str
    table: tables.Table
    charts: Sequence[Chart] = ()
    links: Sequence[str] = ()  # for each row, its place in the page of trees

    @property
    def terms(self) -> dict[str, str]:
        return {column: TERMS[column] for column in self.table[0] if column in TERMS}


class Report(Findings):
    @property
    def measure(self) -> str:
        return "mean reward" if self.params.reward.model else "accuracy %"

    @property
    def _subject(self) -> str:
        task, file = self.params.task.name, self.params.data.files.get("train")
        return Path(file).name if task == "custom" and file else task

    def summary(self) -> str:
        """The conclusions, for a terminal."""
        return "\n".join(f"- {conclusion}" for conclusion in self.conclusions)

    def write_page(self, path: Path) -> None:
        """The trees that it links to go into a second page beside it."""
        trees = path.with_stem(f"{path.stem}-trees")
        write_trees_of(self.folders[self.main], self._wrong()[:WRONG_SHOWN], trees, path.name)
        write_page(
            path,
            "report.html",
            title=f"Results on {self._subject}",
            introduction=self._introduction(),
            conclusions=self.conclusions,
            caveat=CAVEAT,
            sections=self.sections(),
            trees=quote(trees.name),
        )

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
        parts = [f"# Conclusions\n\n{self._introduction()}\n\n{self.summary()}\n\n{CAVEAT}\n"]
        for one in self.sections():
            terms = "".join(f"\n- **{term}:** {meaning}" for term, meaning in one.terms.items())
            parts.append(f"# {one.title}\n\n{one.note}\n\n{tables.markdown(one.table)}{terms}\n")
        return "\n".join(parts)

    def sections(self) -> list[Section]:
        metrics, params, records = self.metrics, self.params, self._lineage()
        sections = [
            Section(
                "results",
                "Accuracy against cost",
                "Each dot is a run, with its 95% interval. Higher and further left is better.",
                tables.results(metrics),
                self.cost_charts(),
            ),
            Section(
                "rungs",
                "What each rung added",
                "A rung trains the model a little further. Its accuracy is that of greedy "
                "decoding, and is measured on the test problems only if it was kept.",
                adapting.rung_table(self.rungs, metrics, self.main),
            ),
            *self._curves(),
            Section(
                "rounds",
                "Rounds and baselines",
                "A round trains the models on what search found. A baseline trains the policy "
                f"without search. Results are in {self.measure}.",
                tables.improvement(metrics, self._work()),
                self._round_charts(),
            ),
            Section(
                "choices",
                "Chosen on validation",
                "These candidates were tried on validation problems. The cheapest wins, unless "
                "another is clearly better.",
                tables.choices(metrics),
            ),
            Section(
                "tiers",
                "Escalation",
                "A problem moves on to the next tier only while its answer is unsure.",
                escalation.tier_table(metrics),
            ),
            Section(
                "efforts",
                "Accuracy against cost, by threshold",
                "Each line shows every threshold of a run on the validation problems. `medium` is "
                "the one that was picked, and a request's reasoning_effort asks for another.",
                escalation.effort_table(metrics),
                escalation.goal_charts(metrics),
            ),
            Section(
                "abstaining",
                "Answering only when sure",
                "Each answer's confidence was fitted on validation problems. Withhold the unsure "
                "answers, or pass those problems to a larger model.",
                tables.abstaining(metrics),
            ),
            Section(
                "seeds",
                "Seeds",
                "These runs were repeated with several random seeds, and their results are means.",
                tables.seeds(metrics),
            ),
            Section(
                "failures",
                "Failures",
                "Why answers were wrong, as shares of all the problems.",
                tables.failures(metrics),
            ),
            Section(
                "difficulty",
                "By difficulty",
                "Accuracy on each quarter of the problems, ranked by how many independent "
                "samples are right. Without a run of such samples, all candidates count.",
                tables.difficulty(metrics),
            ),
            Section(
                "tokens-by-difficulty",
                "Tokens by difficulty",
                "The tokens sampled for a problem in each of those quarters.",
                tables.tokens_by_difficulty(metrics),
            ),
            Section(
                "candidate-rewards",
                "Rewards of all candidates",
                "The reward model has scored every candidate of these runs.",
                tables.candidate_rewards(metrics),
            ),
            Section(
                "verifiers",
                "Verifiers",
                "A verifier scores solutions. These figures are from solutions of validation "
                "problems. On the diagonal, a score of 0.7 is right 70% of the time.",
                tables.verifiers(self.verifiers),
                [_calibration(name, found) for name, found in self.verifiers.items()],
            ),
            Section(
                "uncertainty",
                "Uncertainty",
                "A verifier should be less sure of inputs that are unlike its training data: "
                "scrambled steps, or problems of a kind that was excluded.",
                tables.uncertainty(self.verifiers),
            ),
            Section(
                "embedders",
                "Embedders",
                "An embedder finds steps that mean the same. It is measured on held-out pairs.",
                tables.embedders(self.diagnostics("embedder", [*params.embedders])),
            ),
            Section(
                "reward-models",
                "Reward models",
                "A reward model judges answers that cannot be checked. It is measured on held-out "
                "pairs of a preferred and a rejected answer.",
                tables.reward_models(self.diagnostics("reward", [*params.reward_models])),
            ),
            Section(
                "redundancy",
                "Redundancy",
                "Tree searches merge sibling steps that mean the same.",
                tables.redundancy(metrics),
            ),
            self._wrong_answers(),
            Section(
                "lineage",
                "Lineage",
                "What each artifact was made from, with the start of each input's hash. "
                f"The files in {layout.LINEAGE} add the settings.",
                tables.lineage(records, {n: fingerprint(r["code"]) for n, r in records.items()}),
            ),
        ]
        return [section for section in sections if len(section.table) > 1]

    def _introduction(self) -> str:
        main, model = self.metrics[self.main], self.params.base.model
        return (
            f"{model or 'A model trained from scratch'} was run on "
            f"{main['problems']} {main['split']} problems of {self._subject}."
        )

    def _wrong(self) -> list[Row]:
        """One row for each problem that the main run got wrong with any seed."""
        rows = self.rows(self.main)
        return [*{row["question"]: row for row in rows if row["correct"] is False}.values()]

    def _wrong_answers(self) -> Section:
        wrong = self._wrong()
        shown, saved = wrong[:WRONG_SHOWN], (self.folders[self.main] / TREES).is_file()
        note = f"The run '{self.main}' got {len(wrong)} wrong."
        note += f" These are the first {len(shown)}." * (len(shown) < len(wrong))
        note += " Its trees show only the candidates; with save_trees they show every step." * (
            not saved
        )
        links = [urlencode({"problem": row["id"]}) for row in shown]
        return Section("wrong", "Wrong answers", note, tables.wrong_answers(shown), links=links)

    @functools.cached_property
    def _pools(self) -> dict[str, tuple[str, list[Row]]]:
        """For each split, the run whose curves have most to show; of equals, the main one."""
        pools: dict[str, tuple[str, list[Row]]] = {}
        for name in sorted(self.folders, key=lambda name: name != self.main):
            split, points = self.metrics[name]["split"], load_curves(self.folders[name])
            if len(points) > len(pools.get(split, ("", []))[1]):
                pools[split] = name, points
        return pools

    def _curves(self) -> list[Section]:
        return [
            Section(
                f"curves-{split}",
                f"Accuracy by number of samples, on {split}",
                f"Each figure is a mean over ways to pick n of the samples of the run '{name}'.",
                tables.curves(points),
            )
            for split, (name, points) in self._pools.items()
        ]

    def cost_charts(self) -> list[Chart]:
        """Against tokens, against seconds, and against operations if several models ran."""
        runs = {n: self.metrics[n] for n in self.comparable if not n.endswith(CROSSED)}

        def dots(costs: dict[str, float]) -> list[Point]:
            return [
                Point(max(costs[n], 1e-4), score(run), n, score(run, "_low"), score(run, "_high"))
                for n, run in runs.items()
                if n in costs
            ]

        lines: dict[str, list[Point]] = {}
        name, points = self._pools.get(self.metrics[self.main]["split"], ("", []))
        for one in points if name in runs else ():
            point = Point(one["tokens"], 100 * one["accuracy"])
            lines.setdefault(LINES[one["rule"]], []).append(point)
        tokens = dots({name: run["tokens"] for name, run in runs.items()})
        seconds = dots({name: run["seconds"] / run["problems"] for name, run in runs.items()})
        charts = [
            Chart("sampled tokens per problem", self.measure, lines, tokens, logarithmic=True),
            Chart("seconds per problem", self.measure, {}, seconds, logarithmic=True),
        ]
        is_counted = all(run["operations"] for run in runs.values())
        parts = [one for run in runs.values() for one in run.get("tiers", {"": run}).values()]
        if is_counted and not all(layout.is_output(one["policy"]) for one in parts):
            costs = dots({name: run["operations"] / 1e9 for name, run in runs.items()})
            charts.append(Chart("GFLOP per problem", self.measure, {}, costs, logarithmic=True))
        if prices := {name: 1000 * run["cost"] for name, run in runs.items() if "cost" in run}:
            title = "price of a thousand problems"
            charts.append(Chart(title, self.measure, {}, dots(prices), logarithmic=True))
        return charts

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

    def _round_charts(self) -> list[Chart]:
        rows = self._by_round()
        lines = {run: [Point(r["round"], r[run]) for r in rows] for run in ("greedy", "search")}
        return [Chart("round", self.measure, lines)] if len(rows) > 1 else []

    def _work(self) -> dict[str, Row]:
        def total(folders: list[Path]) -> Row:
            files = [file for folder in folders for file in (self.root / folder).glob("*.json")]
            done = [read_versioned(file, 1) for file in sorted(files)]
            return {key: sum(one.get(key, 0) for one in done) for key in ("sampled", "seconds")}

        params = self.params
        work = {
            n: total([layout.ROUND_REPORTS / r for r in params.chain(n)]) for n in params.rounds
        }
        work |= {name: total([layout.BASELINE_REPORTS / name]) for name in params.baselines}
        return {"start": total([]) | self._start()} | work if work else {}

    def _lineage(self) -> dict[str, Row]:
        """By artifact."""
        files = sorted((self.root / layout.LINEAGE).glob("*.json"))
        records = {one: r for r in (read_versioned(f, 1) for f in files) for one in r["artifacts"]}
        return {name: records[name] for name in sorted(records) if (self.root / name).is_dir()}


def _calibration(name: str, diagnostics: Row) -> Chart:
    lines: dict[str, list[Point]] = {}
    for point in diagnostics["calibration"]:
        if point["step"] <= STEPS_CALIBRATED:
            lines.setdefault(f"step {point['step']}", []).append(
                Point(point["score"], point["correct"])
            )
    ideal = {"ideal": [Point(0.0, 0), Point(1.0, 1)]}
    return Chart(f"score of {name}", "share that turned out right", lines | ideal)
