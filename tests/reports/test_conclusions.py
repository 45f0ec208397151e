"""The report's conclusions, on made-up results whose truth is known."""

import re
from pathlib import Path

import pytest
from made_up import PROBLEMS, perfect, store, store_pool, useless, workspace

from branchwise import Problem
from branchwise.reports import adapting
from branchwise.reports.conclusions import Scale, too_few, trust, what_to_use
from branchwise.reports.options import Option, options_of
from branchwise.stages.report.sections import Report

TEST = Path("test.jsonl")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    iteration = {"collect": {}, "distil": {"epochs": 1}, "reverify": {}, "evaluate": {}}
    rounds, baselines = {"r1": {"after": "."}}, {"control": {"method": "unfiltered", "tokens": 1}}
    return root, workspace(root, rounds=rounds, baselines=baselines, iteration=iteration)


@pytest.fixture
def conclude(made, tmp_path):
    def conclude(chance, score, more=lambda root, params: None):
        store_pool(tmp_path, made[1], chance, score)
        more(tmp_path, made[1])
        found = Report(made[1], tmp_path).conclusions
        return lambda topic: next(c.text for c in found if re.search(topic, c.topic, re.IGNORECASE))

    return conclude


def test_a_clear_win(conclude):
    about = conclude(lambda _: 0.35, perfect)
    assert about("large budget, up to 250 ").startswith(
        "Use the search 'weighted' (weighted vote)."
    )
    assert "Against greedy decoding it is better: +" in about("large")
    assert "Against a majority vote with 250 tokens it is better: +" in about("large")
    assert about("large").endswith("use it by default.") and "with 50 tokens" in about("small")
    assert about("verifier").startswith("It can be trusted") and "100.0% of" in about("verifier")
    assert about("limits").startswith("The budget.") and "sample more" in about("limits")


def test_a_useless_verifier(conclude):
    about = conclude(lambda _: 0.35, useless)
    assert about("verifier").startswith("Do not trust it yet")
    assert not re.search(r"majority vote with \d+ tokens it is better", about("large"))
    assert about("limits").startswith("The verifier.")


def test_a_tie(conclude):
    about = conclude(lambda number: number % 2, perfect)  # every search solves the same half
    assert about("any budget").endswith("(greedy decoding). It solves 50.0% with 50 tokens.")
    assert "solve and serve use the search 'weighted'" in about("the default")
    assert about("verifier").startswith("It cannot be judged")
    assert about("limits").startswith("The policy")


def test_a_lead_within_its_interval_is_too_close_to_tell():
    def option(rule, tokens, solved):
        outcomes = {str(n): float(n in solved) for n in range(100)}
        return Option(rule, rule, tokens, outcomes, validation=len(solved))

    options = [option("greedy", 10, range(50)), option("search", 100, range(5, 57))]
    options += [option("majority", tokens, range(30)) for tokens in (50, 120, 900)]
    small, large = what_to_use(options, "search", TEST, Scale())[:2]
    assert small.text == "Use the search 'greedy'. It solves 50.0% with 10 tokens."
    assert small.command == (
        "branchwise solve --search greedy --input test.jsonl --output reports/solved.jsonl"
    )
    assert "Against greedy decoding it is too close to tell: +2.0 points (-" in large.text
    assert "a majority vote with 120 tokens it is better: +22.0 points (+" in large.text


def test_a_few_problems_prove_nothing():
    def option(rule, tokens, solved):
        return Option(rule, rule, tokens, {str(n): float(n < solved) for n in range(4)}, solved)

    options = [option("greedy", 10, 0), option("search", 100, 3)]
    *_, large = what_to_use(options, "search", TEST, Scale())
    assert "on only 3 problems, which is too few to tell." in large.text and "+" not in large.text
    assert "only 4" in too_few(4)[0].text and not too_few(300)


def test_a_harmful_round(conclude):
    def round(root, params):
        def solving(count):
            return [[("1" if number < count else "2", None)] for number in range(PROBLEMS)]

        counts = {"start-greedy": 40, "greedy": 41, "search": 10}
        for run, count in (counts | {"start-validation": 60, "validation": 20}).items():
            store(root, params, f"r1/{run}", solving(count))
        store(root, params, "control/greedy", solving(53))

    text = conclude(lambda _: 0.35, perfect, round)("training up to round 'r1'")
    assert "For greedy decoding it is too close to tell: +0.8 points" in text
    assert "Against 'control', its greedy decoding is worse: -10.0 points (-" in text
    assert "It harmed search: -" in text and "The first models did best on validation" in text


def test_a_rounds_models_are_advised_where_validation_prefers_them(conclude):
    def round(root, params):
        solved = [[("1" if number < 110 else "2", None)] for number in range(PROBLEMS)]
        for run in ("greedy", "greedy-validation"):
            store(root, params, f"r1/{run}", solved)

    text = conclude(lambda _: 0.35, perfect, round)("any budget")
    assert text.startswith("Use the search 'r1/greedy' (greedy decoding, with the models of round")


def test_solutions_that_are_never_finished_point_to_the_budget(made, tmp_path):
    store(tmp_path, made[1], "greedy", [[("2", None)]] * 9, status="budget")
    assert Report(made[1], tmp_path).conclusions[-1].text.startswith("The budget. On 100.0%")


@pytest.mark.parametrize(
    ("auroc", "interval", "start"),
    [(0.3, (0.2, 0.4), "Do not trust it, "), (0.65, (0.6, 0.7), "It is better than chance but")],
)
def test_a_weak_verifier_and_a_perverse_one(auroc, interval, start):
    assert trust("v", {"within_auroc": auroc, "within_auroc_interval": interval}).text.startswith(
        start
    )


def test_diagnostics_of_an_earlier_release_are_not_taken_for_a_lack_of_problems():
    assert "earlier release" in trust("v", {"final_auroc": 0.9}).text


def test_a_probe_that_ends_thinking_is_not_said_to_know_right_answers():
    figures = {"within_auroc": 0.9, "within_auroc_interval": (0.8, 1.0)}
    assert "a right solution" in trust("v", figures).text
    assert "a right solution" not in trust("v", figures, ends_thinking=True).text
    unsure = {"within_auroc": 0.55, "within_auroc_interval": (0.4, 0.7)}
    assert trust("v", unsure, ends_thinking=True).text.startswith("Do not trust it yet")


def test_one_sample_is_not_called_a_vote():
    run = {"method": "sample", "settings": {"n": 1}, "problems": 1, "tokens": 9}
    rows = [{"question": "q", "correct": True, "verdicts": [True], "tokens": {"sampled": 9}}]
    (option,) = options_of("exit", run, rows, {"majority": [[1.0]]}, None)
    assert option.called == "the search 'exit' (one sample)" and option.rule != "majority"


def test_rungs_without_time_are_told_once_with_the_remedy():
    late = {"kept": False, "why": adapting.NO_TIME}
    rungs = {"imitate": {"kept": False, "why": "nothing to learn"}, "a": late, "b": late}
    assert adapting.training(rungs).text == (
        "'imitate' was skipped: nothing to learn. There was no time for 'a', 'b'. "
        "To train for longer, run it in a new folder with a larger --hours."
    )


def test_a_constant_answer_is_not_flattered_by_a_test_on_which_it_is_rare():
    train, test = ([Problem("q", gold) for gold in golds] for golds in ("aab", "abbb"))
    run = {"commonest_answer": adapting.commonest_answer(train, test)}
    (said,) = adapting.without_skill(run | {"versus_untouched": {"accuracy": 0.1, "unread": 0}})
    assert "'a' solves 25.0%" in said.text and said.text.endswith("would solve 75.0%.")


def test_no_more_than_the_gain_is_put_down_to_the_format():
    (said,) = adapting.without_skill({"versus_untouched": {"accuracy": 0.1, "unread": 0.15}})
    assert said.text.startswith("Up to 10.0 points")


@pytest.mark.parametrize(
    ("method", "settings", "described"),
    [
        ("greedy", {}, "greedy decoding"),
        ("sample", {"n": 8}, "a majority vote of 8"),
        ("sample", {"n": 8, "aggregate": "best"}, "the best score of 8"),
        ("widening", {"n": 2}, "the method widening"),
    ],
)
def test_the_recommended_search_is_described(method, settings, described):
    run = {"method": method, "settings": settings, "accuracy": 0.5, "tokens": 9}
    said = adapting.recommendation("best", run, {}, Path("test.jsonl"))
    assert f"which is {described} with the untouched model" in said.text
