from dataclasses import asdict

import pytest
from scipy.stats import binomtest

from branchwise.journal import Journal
from branchwise.reports import tables
from branchwise.reports.diagnostics import diagnose, step_marks
from branchwise.reports.metrics import collect_metrics
from branchwise.reports.runs import save_run
from branchwise.reports.statistics import auroc, paired_interval, wilson_interval
from branchwise.reports.uncertainty import uncertainty_figures
from branchwise.solver.results import Tokens


@pytest.mark.parametrize("right", [0, 3, 20])
def test_the_interval_of_an_accuracy_is_wilsons(right):
    expected = binomtest(right, 20).proportion_ci(method="wilson")
    assert wilson_interval(right / 20, 20) == pytest.approx(tuple(expected), abs=1e-6)


def test_a_paired_interval_counts_only_where_runs_differ():
    old = [0, 1] * 200
    assert paired_interval(old, old) == (0, 0, 0)
    # 40 gains in 400: the standard error is √(.1 × .9 / 400) = .015.
    assert paired_interval([1] * 80 + old[80:], old) == pytest.approx(
        (0.1, 0.071, 0.129), abs=0.003
    )


def test_auroc_counts_a_tie_as_half():
    assert auroc([2, 3], [1, 2]) == 3.5 / 4
    assert auroc([1], []) is None


def test_diagnostics_of_a_verifier():
    rows = [
        ("a", 1, [0.5, 1.0], 0.1),
        ("a", 1, [0.5, 0.6], 0.1),
        ("a", 0, [0.5], 0.2),
        ("b", 0, [0.0, 0.7], 0.3),
    ]
    scored = [{"question": q, "label": y, "scores": s, "deviations": [d]} for q, y, s, d in rows]
    scored = [row | {"steps": [0] * len(row["scores"])} for row in scored]
    found = diagnose(scored, [{"deviations": [0.15]}], excluded="b")
    assert found["brier"] == pytest.approx({"1": 0.75 / 4, "2": (0.16 + 0.49) / 3})
    assert found["calibration"][1] == {"step": 1, "score": 0.5, "correct": 2 / 3, "count": 3}
    assert found["variance_by_difficulty"] == pytest.approx({"medium": 0.01})
    assert found["final_auroc"] == 0.75
    aurocs = {kind: figures["auroc"] for kind, figures in found["uncertainty"].items()}
    assert aurocs == {"familiar": None, "excluded": 1, "scrambled": 2 / 3}


def test_a_run_is_summed_up_over_problems_and_seeds(tmp_path):
    def save(name, by_seed):
        """A problem is its candidates' answers; "1" is right, and the first is the one chosen."""
        journals = {seed: Journal(tmp_path / f"{name}{seed}", "") for seed in by_seed}
        for seed, problems in by_seed.items():
            for index, answers in enumerate(problems):
                candidates = [{"answer": answer, "correct": answer == "1"} for answer in answers]
                row = {
                    "question": str(index),
                    "correct": answers[0] == "1",
                    "candidates": candidates,
                }
                row["tokens"] = asdict(Tokens(10 * len(answers)))
                journals[seed].add(index, {"row": row, "seconds": 0.5, "siblings": None})
        save_run(tmp_path / name, {"split": "test"}, journals, str.__eq__, with_trees=False)

    save("old", {0: ["2", "2"]})
    save("new", {0: ["122", "211"], 1: ["122", "222"]})
    metrics = collect_metrics({name: tmp_path / name for name in ("old", "new")}, {})
    expected = {"problems": 2, "accuracy": 0.5, "coverage": 0.75, "precision": 0.25, "tokens": 30}
    assert expected.items() <= metrics["new"].items() and metrics["new"]["seconds"] == 1
    assert "+50.0 (+0.0 to +100.0) vs old" in tables.results(metrics)[2]
    assert metrics["new"]["by_seed"] == [0.5, 0.5]
    assert metrics["new"]["by_difficulty"] == {"easy": 1, "hard": 0}


def test_what_uncertainty_is_worth_worked_out_on_paper():
    def row(score, deviation, correct):
        one = {"answer": "1", "score": score, "deviation": deviation, "correct": correct}
        return {"answer": "1", "correct": correct, "candidates": [one]}

    # The first is the only misjudged one. It has the highest score, and the largest deviation.
    rows = [row(0.9, 0.5, False), row(0.8, 0.1, True), row(0.7, 0.1, True), row(0.4, 0.1, False)]
    figures = uncertainty_figures(rows)
    assert figures["deviation"] == pytest.approx(0.2)
    assert (figures["error_auroc"], figures["error_auroc_of_score"]) == (1, 0)
    assert (figures["surer_half"], figures["bound_gain"]) == (0.5, 0.5)
    assert figures["bound_gain_low"] <= 0 < figures["bound_gain_high"]
    assert uncertainty_figures([{"correct": True, "candidates": [{"score": 1}]}]) is None


def test_only_different_steps_with_one_beginning_are_compared_as_siblings():
    def rollout(steps, scores, label):
        marks = step_marks({"tokens": steps, "step_ends": [1, 2, 3]})
        return {"question": "q", "steps": marks, "scores": scores, "label": label}

    scored = [rollout([1, 1, 1], [0.9, 0.2, 1], 1), rollout([1, 2, 1], [0.9, 0.7, 0], 0)]
    scored.append(rollout([2, 1, 1], [0.1, 0.1, 0], 0))
    found = diagnose(scored, [], None)
    by_depth = {depth: own["auroc"] for depth, own in found["sibling_auroc_by_depth"].items()}
    assert (by_depth, found["sibling_auroc"], found["within_auroc"]) == ({"1": 1, "2": 0}, 0.5, 1)
