"""Escalation and withholding: in Python, in the server, and from a workspace to its bundle."""

import json
import shutil
from pathlib import Path

import openai
import pytest
import tiny
from served import served
from workspaces import with_models

from branchwise import InputError, Problem, Solver, fit_goal
from branchwise.api.fitting import fit_curve
from branchwise.cli.options import workspace_for
from branchwise.cli.solvers import build_solver
from branchwise.files import read_jsonl, write_json
from branchwise.models.cards import PolicyCard
from branchwise.reports.diagnostics import diagnose
from branchwise.server.service import WITHHELD
from branchwise.tasks.store import save_problems
from branchwise.workspace import layout
from branchwise.workspace.dvc_internals import read_stages
from branchwise.workspace.editing import change_params
from branchwise.workspace.inputs import unseen_inputs
from branchwise.workspace.params import Params

# The small model always answers 19, and the large one 7.
PROBLEMS = [Problem(q, "19" if n % 4 else "7") for n, q in enumerate(tiny.QUESTIONS[:80])]
HARD = {problem.question for problem in PROBLEMS if problem.gold == "7"}
SURE = (-4, 0, 8)


def knows(question, solution):
    return 0.1 + len(question) / 1000 if question in HARD else 0.9


@pytest.fixture(scope="module")
def large(taught, tmp_path_factory):
    from branchwise import train_policy

    rows = [{"question": q, "gold": "7", "solution": "The answer is 7."} for q in tiny.QUESTIONS]
    folder = tmp_path_factory.mktemp("large") / "policy"
    train_policy(taught[0], rows, folder, steps=30, learning_rate=0.02, precision="float32")
    return folder


@pytest.fixture
def tiers(taught, large):
    small = Solver(taught[0], knows, method="greedy", calibration=SURE, batch=2)
    return {"small": small, "large": Solver(large, calibration=(1, 0, 0), batch=1)}


def test_only_unsure_problems_move_on_and_pay_for_both(tiers):
    results = Solver.escalating(tiers, escalate_below=[0.5]).solve_many(PROBLEMS)
    alone = {name: one.solve(PROBLEMS[0]).tokens.sampled for name, one in tiers.items()}
    for problem, result in zip(PROBLEMS, results, strict=True):
        asked = [*tiers][: 1 + (problem.question in HARD)]
        assert result.correct and result.row()["tier"] == asked[-1] and [*result.tiers] == asked
        assert result.tokens.sampled == sum(alone[name] for name in asked)


def test_an_unsure_answer_is_withheld_and_is_not_right(tiers):
    hard, easy = tiers["small"].variant(least_confidence=0.5).solve_many(PROBLEMS[:2])
    assert (hard.status, hard.answer, hard.solution, easy.status) == ("unsure", None, None, "ok")
    both = Solver.escalating(tiers, escalate_below=[0.5], least_confidence=0.8)
    last = both.solve(PROBLEMS[0], keep_tree=True)
    assert (last.status, last.correct, last.failure) == ("unsure", False, "withheld")
    assert (last.tree["tier"], last.tree["status"]) == ("large", "unsure")


def test_an_earlier_answer_stands_if_the_last_tier_has_none(tiers):
    tiers["large"] = tiers["large"].variant(max_tokens=1)
    result = Solver.escalating(tiers, escalate_below=[1]).solve(PROBLEMS[1])
    assert (result.tier, result.correct, len(result.tiers)) == ("small", True, 2)


def test_a_larger_vote_takes_over_the_draws_and_the_model_of_a_smaller_one(models):
    policy, verifier = models()
    votes = {"method": "sample", "max_tokens": 12}
    few, many = Solver(policy, n=2, **votes), Solver(policy, verifier, n=6, **votes)
    both = Solver.escalating({"few": few, "many": many}, escalate_below=[1])
    assert both.tiers["few"].models is both.tiers["many"].models
    for whole, alone in zip(*(s.solve_many(tiny.QUESTIONS[:6]) for s in (both, many)), strict=True):
        assert whole.tokens.sampled == alone.tokens.sampled > whole.tiers["many"].sampled
        assert whole.tier == "few" or whole.answer == alone.answer


@pytest.mark.parametrize(
    "settings, words",
    [({}, "a threshold for each tier"), ({"escalate_below": [0.5], "n": 2}, "unknown setting")],
)
def test_an_escalation_that_cannot_work_is_refused(tiers, settings, words):
    with pytest.raises(InputError, match=words):
        Solver.escalating(tiers, **settings).solve("q")


def test_no_answer_is_withheld_or_passed_on_without_a_confidence(tiers, taught):
    with pytest.raises(InputError, match="calibrate"):
        Solver(taught[0], least_confidence=0.5).solve("q")
    with pytest.raises(InputError, match="calibrate"):
        Solver.escalating(tiers | {"small": Solver(taught[0])}, escalate_below=[0.5]).solve("q")


def test_a_goal_is_fitted_and_every_point_of_its_curve_is_what_a_live_run_gives(tiers, capsys):
    solver = fit_goal(tiers, PROBLEMS, wanted_accuracy=0.9, prices={"small": 1, "large": 9})
    assert "It meets wanted_accuracy: 0.9" in capsys.readouterr().err
    assert sum(one.correct for one in solver.solve_many(PROBLEMS)) >= 76
    for point in fit_curve(solver, PROBLEMS, {}).curve.points:
        live = solver.variant(**point.settings).solve_many(PROBLEMS)
        assert [one.correct for one in live] == point.right.tolist()
        assert [one.tokens.sampled for one in live] == point.tokens.tolist()


def test_a_vote_gets_the_threshold_that_its_cost_allows(taught):
    vote = Solver(taught[0], method="sample", n=12, early_stop="beta", temperature=0.3, wave=1)
    one = vote.variant(n=1).solve(PROBLEMS[0]).tokens.sampled
    fitted = fit_goal(vote, PROBLEMS[:8], wanted_cost=1.5 * one)
    assert len(fitted.solve(PROBLEMS[0]).candidates) == 1 < len(vote.solve("What?").candidates)
    with pytest.raises(InputError, match="needs a threshold"):
        fit_goal(vote.variant(early_stop="none"), PROBLEMS, wanted_loss=0.1)


def test_the_server_escalates_withholds_and_follows_the_effort(tiers):
    efforts = {"minimal": {"escalate_below": [0]}, "max": {"escalate_below": [1]}}
    solver = Solver.escalating(tiers, escalate_below=[0.5], efforts=efforts)
    questions = [problem.question for problem in PROBLEMS[:2]]

    def ask(client, **more):
        reply = client.completions.create(model="branchwise", prompt=questions, extra_body=more)
        return [one.search["tier"] for one in reply.choices], reply

    with served(solver) as (client, _):
        answered, reply = ask(client)
        assert answered == ["large", "small"] and reply.choices[0].text == "The answer is 7."
        own = sum(one.tokens.sampled for one in solver.solve_many(questions))
        assert reply.usage.completion_tokens == own
        assert ask(client, reasoning_effort="none")[0] == ["small", "small"]
        assert ask(client, reasoning_effort="xhigh")[0] == ["large", "large"]
        budget = own // 3 + 2
        assert all(
            c.search["tokens"]["sampled"] <= budget for c in ask(client, budget=budget)[1].choices
        )
        chunks = client.completions.create(model="branchwise", prompt=questions[0], stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "The answer is 7."
        plain = client.completions.create(
            model="branchwise", prompt="q", extra_body={"method": "greedy"}
        )
        assert "tier" not in plain.search
        with pytest.raises(openai.BadRequestError):
            ask(client, escalate_below=[1])
    with served(solver.variant(least_confidence=0.8)) as (client, _):
        choice = ask(client)[1].choices[0]
        assert (choice.text, choice.search["status"]) == (WITHHELD, "unsure")


@pytest.fixture
def workspace(cli, taught, large, tmp_path, monkeypatch):
    monkeypatch.chdir(with_models(tmp_path / "w", *taught))
    for split in ("validation", "test"):
        save_problems(layout.PROBLEMS / f"{split}.jsonl", [("made", one) for one in PROBLEMS])
    verifier = f"function:{__name__}:knows"
    searches = {
        "small": {"method": "greedy", "verifier": verifier, "price": 1},
        "large": {"method": "greedy", "policy": str(large), "price": 10},
        "both": {"escalate": ["small", "large"], "wanted_accuracy": 0.9},
    }
    change_params(Path(), {"searches": searches, "recommended": "both", "task": {}})

    def run(*names):
        for name in names:
            cli("stage", "choose", name), cli("stage", "search", name)
        return cli("stage", "report").out, json.loads(layout.METRICS.read_text())

    return run


def test_a_workspace_fits_reports_solves_and_bundles_an_escalation(workspace, cli, monkeypatch):
    said, metrics = workspace("small", "large", "both")
    both = metrics["both"]
    assert "It meets wanted_accuracy: 0.9" in said and "at the same cost, it is better" in said
    assert both["accuracy"] >= 0.95 and both["versus_random"]["accuracy_low"] > 0
    assert metrics["small"]["cost"] < both["cost"] < metrics["large"]["cost"]
    assert metrics["small"]["operations"] < both["operations"] < 2 * metrics["small"]["operations"]
    assert 0.2 <= both["tiers"]["large"]["answered"] <= 0.25
    assert "price of a thousand" in layout.PAGE.read_text()

    def rows(*options):
        cli("solve", "--input", test, "--output", "out.jsonl", *options)
        return [(r["tier"], r["answer"], r["confidence"]) for r in read_jsonl(Path("out.jsonl"))]

    test = (layout.PROBLEMS / "test.jsonl").resolve()
    stored = read_jsonl(layout.RUNS / "both" / "results.jsonl")
    assert rows() == [(r["tier"], r["answer"], r["confidence"]) for r in stored]
    assert {tier for tier, *_ in rows("--set", "escalate_below=[0]")} == {"small"}
    assert "beam:" in cli("solve", "--method", "beam", "What is 1 plus 1?").err
    expected = rows()
    cli("bundle", "../b")
    monkeypatch.chdir("..")
    assert "--trust" in cli("solve", "--bundle", "b", "q", status=2).err
    assert rows("--bundle", "b", "--trust") == expected


def test_escalation_is_a_candidate_among_its_siblings(workspace):
    rivals = {"one": {"method": "greedy"}, "vote": {"method": "sample", "n": 4}}
    rivals["when-unsure"] = {"escalate": ["one", "large"]}
    best = {
        "choose": rivals,
        "verifier": f"function:{__name__}:knows",
        "calibrate": True,
        "price": 1,
    }
    change_params(Path(), {"searches.both": best | {"least_confidence": 0.1}})
    said, metrics = workspace("both")
    assert (
        metrics["both"]["chosen"] == "when-unsure" and "escalation through 'one', 'large'" in said
    )


def test_a_stage_depends_on_the_entries_that_it_escalates_to(workspace):
    def inputs():
        stage = read_stages(Path())["choose@both"]
        return unseen_inputs(stage, Params.load())

    before = inputs()
    change_params(Path(), {"searches.large.max_tokens": 9})
    assert inputs() != before and len(before["models"]) == 1


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"both.escalate": ["small", "larg"]}, "did you mean 'large'"),
        ({"both.escalate": ["small", "small"]}, "two or more different"),
        ({"both.escalate": ["large", "small"]}, "needs a verifier to say"),
        ({"both.escalate": ["small", "both"], "both.price": 1}, "cannot have escalate"),
        ({"both.wanted_cost": 3}, "name one goal"),
        ({"small.wanted_loss": 0.1}, "a threshold to fit"),
        ({"both.least_confidence": 0.5}, "which lowers it"),
        ({"small.least_confidence": 0.5}, "needs calibrate"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_stage(workspace, changes, words):
    with pytest.raises(InputError, match=words):
        change_params(Path(), {f"searches.{key}": value for key, value in changes.items()})
        Params.load()


@pytest.mark.parametrize("auroc, is_tried", [(0.9, True), (0.6, False)])
def test_a_tree_is_tried_only_if_its_verifier_can_judge_beginnings(workspace, auroc, is_tried):
    rivals = {"one": {"method": "greedy"}, "tree": {"method": "beam", "least_auroc": 0.75}}
    change_params(Path(), {"searches.both": {"choose": rivals, "verifier": "value"}})
    found = diagnose([], [], None) | {"sibling_auroc": auroc}
    write_json(layout.DIAGNOSTICS / "verifier-value.json", found)
    said, metrics = workspace("both")
    assert ("tree" in metrics["both"]["choices"]) == is_tried
    assert ("60% of the time, and they need 75%" in said) != is_tried


def test_a_bundle_has_the_main_tier_and_the_thinking_of_its_workspace(workspace, cli, large):
    PolicyCard(task={"thinking": True}, identity="x").save(layout.POLICY)
    searches = {"large": {"method": "sample", "n": 2, "policy": str(large)}}
    searches["small"] = {"method": "greedy", "thinking": False}
    searches["both"] = {"escalate": ["large", "small"], "escalate_below": [1]}
    change_params(Path(), {"searches": searches})
    cli("bundle", "../b")
    for solver in (build_solver(workspace_for(None)), Solver.from_bundle("../b")):
        assert solver.main_tier == "small" and not solver.main.task.format.thinking
    assert Solver.from_bundle("../b", method="greedy").solve(PROBLEMS[1]).correct


def test_a_round_withholds_by_a_confidence_of_its_own(workspace, cli):
    both = {"escalate": ["large", "small"], "least_confidence": 0.5}
    changes = {"searches.both": both, "searches.large.verifier": f"function:{__name__}:knows"}
    rounds = {"rounds": {"r1": {"after": "."}}, "iteration.evaluate": {"cross": False}}
    change_params(Path(), changes | rounds)
    shutil.copytree("models", "rounds/r1/models")
    workspace("both")
    cli("stage", "search", "r1")
    stored = read_jsonl(layout.ROUND_REPORTS / "r1/runs/search/results.jsonl")
    live = build_solver(workspace_for(None), round="r1").solve_many(PROBLEMS)
    assert [row["status"] for row in stored] == [one.status for one in live]
    assert {one.question for one in live if one.status == "unsure"} == HARD


def test_a_shard_leaves_the_fit_and_the_output_to_the_stage(workspace, cli, monkeypatch):
    vote = {"method": "sample", "n": 4, "early_stop": "beta", "wanted_cost": 20}
    change_params(Path(), {"searches.both": vote})
    monkeypatch.setenv("BRANCHWISE_SHARD", "0/4")
    cli("stage", "choose", "both")
    assert not layout.choice_of("both").exists()
