"""One budget for a file, the confidence of an answer, and early stopping replayed."""

import json
import operator

import numpy as np
import pytest
from commands import rows
from scripted import Scripted
from tiny import QUESTIONS

from branchwise import Problem, Solver, save_results
from branchwise.reports.abstaining import abstaining
from branchwise.search.allocation import promise, rounds
from branchwise.search.confidence import confidence, evidence, fit_calibration
from branchwise.search.node import Step
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Answers, Tree
from branchwise.solver.resuming import solve_resumably
from branchwise.tasks.registry import load_task

PROBLEMS = [Problem(question, "1", question) for question in QUESTIONS[:12]]
VOTE = {"method": "sample", "max_tokens": 10}


def allotted(answers, budget, **settings):
    """Each problem draws its answers in turn, at one token each."""
    own = SearchSettings(method="sample", max_tokens=1, wave=1, **settings)
    voting = Answers(lambda node: node.step.text, str.__eq__)
    trees = [Tree(Step((0,), ""), 0, own, answers=voting) for _ in answers]
    models = [Scripted({"": [f"{one}." for one in letters]}, {}) for letters in answers]
    turns = []
    for counts in rounds(trees, budget):
        turns.append([*counts])
        for index, count in counts.items():
            models[index].answer(trees[index].roll_out([trees[index].root] * count))
    return turns, trees


def test_samples_go_to_the_vote_that_is_most_in_doubt():
    # After one sample each, both have 1/4. Then the first has (1/8) / 2. The second has
    # (1/2) / 2, (5/16) / 3, (1/2) / 4, (11/32) / 5, (1/2) / 6, and (93/256) / 7, which is less.
    turns, trees = allotted(["a", "ab"], 10)
    assert turns == [[0, 1], [0], [1], [1], [1], [1], [1], [1], [0]]
    assert promise(trees[1]) == pytest.approx(93 / 256 / 7)


def test_a_problem_stops_at_n_or_when_it_is_settled_and_a_small_budget_runs_out():
    _, trees = allotted(["a", "ab"], 99, n=6, early_stop="beta")
    assert [tree.sampled for tree in trees] == [4, 6]
    assert allotted("abc", 2)[0] == [[0, 1]]


def test_a_files_budget_is_kept_whatever_the_batch_and_draws_the_usual_samples(models):
    def solved(**settings):
        results = Solver(*models(), **VOTE | settings).solve_many([*PROBLEMS, "z" * 999])
        return [[one.solution for one in result.candidates] for result in results], results

    solutions, results = solved(file_budget=400)
    assert 390 < sum(result.tokens.sampled for result in results) <= 400
    assert solutions == solved(file_budget=400, batch=1)[0] and results[-1].status == "too_long"
    assert all(
        own == more[: len(own)] for own, more in zip(solutions, solved(n=32)[0], strict=True)
    )
    assert len({*map(len, solutions)}) > 2 and solved(file_budget=20)[1][-2].status == "budget"


def test_a_files_budget_resumes_without_sampling_again(models, tmp_path, monkeypatch):
    def attempt(name, steps=999):
        solver, taken = Solver(*models(), file_budget=400, **VOTE), []
        step = solver.engine.policy.step

        def counted():
            taken.append(1 / (steps - len(taken)))
            return step()

        solver.engine.policy.step = counted
        journal = solve_resumably(solver, PROBLEMS, tmp_path / name, "")
        return [[c["solution"] for c in entry["row"]["candidates"]] for entry in journal], len(
            taken
        )

    whole, steps = attempt("whole")
    with pytest.raises(ZeroDivisionError):
        attempt("broken", steps // 2)
    resumed, further = attempt("broken")
    assert resumed == whole and further < 0.7 * steps
    assert {path.name for path in tmp_path.iterdir()} == {"whole", "broken"}


@pytest.mark.parametrize("rule", ["majority-beta", "majority-window", "weighted-beta"])
def test_curves_charge_a_rule_what_a_live_run_draws(models, cli, tmp_path, rule):
    (aggregate, stop), easy = rule.split("-"), {"stop_confidence": 0.55, "window": 2}
    cut = (
        {"finish_at_limit": True, "temperature": 0.2} if stop == "window" else {"temperature": 0.4}
    )
    solver = Solver(*models(), n=8, aggregate=aggregate, **VOTE | easy | cut)
    save_results(pool := solver.solve_many(PROBLEMS), tmp_path / "pool.jsonl")
    live = solver.variant(early_stop=stop).solve_many(PROBLEMS)
    options = [word for key, value in easy.items() for word in ("--set", f"{key}={value}")]
    assert rule in cli("curves", "pool.jsonl", "--output", "out.jsonl", *options).out
    points = {(p["rule"], p["n"]): p for p in rows((tmp_path / "out.jsonl").read_text())}
    spent, of_all = (np.mean([r.tokens.sampled for r in results]) for results in (live, pool))
    assert points[rule, 8]["tokens"] == pytest.approx(spent) and spent < of_all
    assert points[rule, 8]["accuracy"] == pytest.approx(np.mean([r.correct for r in live]))


def vote(answers, correct=None):
    candidates = [
        {"answer": a if a != "-" else None, "score": 0.1 * n} for n, a in enumerate(answers)
    ]
    return {"answer": answers[0], "candidates": candidates, "correct": correct}


def test_the_evidence_for_an_answer():
    assert evidence(vote("aba-"), operator.eq) == pytest.approx([1, 2 / 5, 0.1])
    assert confidence(vote("aba-"), [-1, 5, 10], operator.eq) == pytest.approx(1 / (1 + np.exp(-2)))
    assert confidence({"answer": None}, [9, 9, 9], operator.eq) == 0


def test_the_fit_gives_each_kind_of_vote_its_share_of_right_answers():
    graded = [vote("aaa", n < 90) for n in range(100)] + [vote("abc", n < 30) for n in range(100)]
    weights = fit_calibration(graded, operator.eq)
    found = [confidence(vote(answers), weights, operator.eq) for answers in ("aaa", "abc")]
    assert found == pytest.approx([0.9, 0.3], abs=0.02)


def test_accuracy_against_the_share_answered():
    pairs = zip([0.95, 0.25, 0.95, 0.65], [True, False, False, True], strict=True)
    found = abstaining(
        [{"confidence": c, "correct": r, "failure": None, "status": "ok"} for c, r in pairs]
    )
    assert found["calibration_error"] == pytest.approx((0.9 + 0.25 + 0.35) / 4)
    shown = [(one["share"], one["accuracy"]) for one in found["answered"]]
    assert shown == [(0.5, 0.5), (0.5, 0.5), (0.75, 2 / 3), (1, 0.5)]


def test_a_workspace_calibrates_on_validation_and_solve_uses_it(models, cli, tmp_path):
    from workspaces import with_models

    from branchwise.stages import choose, search
    from branchwise.stages.runtime import StageRun
    from branchwise.workspace.editing import change_params

    entry = {"method": "sample", "file_budget": 400, "verifier": "value", "calibrate": True}
    change_params(with_models(tmp_path, *models()), {"searches.beam": entry})
    choose.main(StageRun("choose", "beam"))
    search.main(StageRun("search", "beam"))
    stored = rows((tmp_path / "reports/runs/beam/results.jsonl").read_text())
    solved = rows(cli("solve", "--input", "data/problems/test.jsonl").out)
    summary = json.loads((tmp_path / "reports/runs/beam/summary.json").read_text())
    weights, equivalent = summary["settings"]["calibration"], load_task("custom").grader.equivalent
    assert any(row["confidence"] for row in solved) and summary["answered"]
    assert all(row["confidence"] == confidence(row, weights, equivalent) for row in stored + solved)
    cli("report")
    assert "Answering only when sure" in (tmp_path / "reports/report.html").read_text()


@pytest.mark.parametrize("batch", [1, 3])
def test_drawing_ahead_changes_no_result_and_saves_steps(models, batch):
    def solved(free_rows):
        rule = {"early_stop": "beta", "stop_confidence": 0.7, "wave": 1, "n": 6, "batch": batch}
        solver, steps = Solver(*models(), **VOTE | rule), []
        policy, step = solver.engine.policy, solver.engine.policy.step
        solver.engine.free_rows_a_job = lambda: free_rows  # and no guesses, which save steps too
        policy.step = lambda: steps.append(1) or step()
        results = solver.solve_many(PROBLEMS)
        found = [(r.answer, r.tokens.sampled, [c.solution for c in r.candidates]) for r in results]
        return found, len(steps)

    (plain, steps), (ahead, fewer) = solved(0), solved(4)
    assert ahead == plain and fewer < 0.6 * steps
