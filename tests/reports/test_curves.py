"""`branchwise curves`, and the pools that searches replay."""

import functools
import itertools
import json
from statistics import fmean

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from branchwise import Problem, Solver
from branchwise.data.pools import fill_from_pool, write_pool
from branchwise.data.rollouts import draw_rollouts
from branchwise.data.settings import RolloutSettings
from branchwise.files import read_jsonl, write_jsonl
from branchwise.reports.adaptive import beta_stops, window_stops
from branchwise.reports.curves import curves
from branchwise.search.settings import SearchSettings
from branchwise.search.stopping import is_settled, wave_size
from branchwise.search.voting import parties, vote, vote_weights
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.samples import Sample

SOLUTIONS = [f"The answer is {answer}." for answer in ("7", "9", "9.0", "4")]
SCORES = [0.9, 0.3, 0.2, 0.4]


def accuracies(rows):
    return {
        rule: [row["accuracy"] for row in own]
        for rule, own in itertools.groupby(rows, lambda row: row["rule"])
    }


@pytest.mark.parametrize("layout", ["lists", "rows", "csv"])
def test_a_pool_worked_out_on_paper(cli, tmp_path, layout):
    about, pairs = {"question": "Q?", "gold": 7}, [*zip(SOLUTIONS, SCORES, strict=True)]
    file = tmp_path / ("pool.csv" if layout == "csv" else "pool.jsonl")
    if layout == "csv":
        file.write_text(
            "Question;Gold;Solution;Score\n" + "".join(f"Q?;7;{s};{v}\n" for s, v in pairs)
        )
    elif layout == "rows":
        write_jsonl(file, [about | {"solution": one, "score": score} for one, score in pairs])
    else:
        write_jsonl(file, [about | {"solution": SOLUTIONS, "score": SCORES}])
    assert "| 4 | 100.0 (" in cli("curves", file, "--grader", "number", "--output", "out").out
    found = accuracies(rows := read_jsonl(tmp_path / "out"))
    assert (
        found["pass"]
        == found["best"]
        == found["weighted"]
        == pytest.approx([1 / 4, 1 / 2, 3 / 4, 1])
    )
    # Half of the pairs have the 7, and tie. Of the triples with it, two tie three ways.
    assert found["majority"] == pytest.approx([1 / 4, 1 / 4, 1 / 6, 0])
    assert all(row["accuracy_low"] <= row["accuracy"] <= row["accuracy_high"] for row in rows)
    assert "tokens" not in rows[0]


def test_sharper_weights_let_one_likely_solution_outvote_doubtful_ones(cli, tmp_path):
    row = {"question": "Q?", "gold": 7, "solution": SOLUTIONS[:3], "score": [0.6, 0.45, 0.45]}
    write_jsonl(tmp_path / "pool.jsonl", [row])

    def solved(*settings):
        cli("curves", "pool.jsonl", "--output", "out", *(f"--set={one}" for one in settings))
        return accuracies(read_jsonl(tmp_path / "out"))["weighted"][-1]

    # The odds are 3/2 against twice 9/11.
    assert [solved(), solved("normalise=odds"), solved("normalise=odds", "sharpness=2")] == [
        0,
        0,
        1,
    ]


def by_enumeration(samples, rule, n):
    def chance(subset):
        voters = [one for one in subset if one.answer]
        if rule == "pass" or not voters:
            return any(one.correct for one in subset)
        if rule == "best":
            return fmean(v.correct for v in voters if v.score == max(v.score for v in voters))
        weight = {v.answer: 0 for v in voters}
        for voter in voters:
            weight[voter.answer] += voter.score if rule == "weighted" else 1
        return fmean(answer == "a" for answer in weight if weight[answer] == max(weight.values()))

    return fmean(map(chance, itertools.combinations(samples, n)))


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "b", "c", None]), st.integers(0, 4)), min_size=1, max_size=9
    )
)
def test_curves_agree_with_trying_every_subset(drawn):
    samples = [Sample(answer, answer == "a", score / 4) for answer, score in drawn]
    for row in curves([samples], str.__eq__):
        exact = (
            len(samples) <= 6 or row["rule"] in ("pass", "best") or row["n"] in (1, len(samples))
        )
        expected = by_enumeration(samples, row["rule"], row["n"])
        assert row["accuracy"] == pytest.approx(expected, abs=1e-9 if exact else 0.04)


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "b", "c", None]), st.integers(-4, 4)),
        min_size=1,
        max_size=5,
    )
)
def test_curves_of_votes_against_an_answer_agree_too(drawn):
    samples = [Sample(answer, answer == "a", score / 4) for answer, score in drawn]
    for row in curves([samples], str.__eq__):
        assert row["accuracy"] == pytest.approx(by_enumeration(samples, row["rule"], row["n"]))


def test_doubtful_solutions_vote_against_their_answer():
    ballots, scores = ["a", "a", "a", "b"], [0.7, 0.1, 0.1, 0.6]

    def winner(**settings):
        given = {"settings": SearchSettings(**settings), "score_range": (0, 1)}
        return ballots[vote(ballots, None, scores, functools.partial(vote_weights, **given))]

    assert winner() == winner(normalise="odds") == winner(normalise="logit", neutral=0.05) == "a"
    assert winner(normalise="logit") == "b"


def test_the_greedy_solution_can_be_the_first_of_a_vote(models):
    greedy = Solver(models()[0], max_tokens=12)
    mixed = greedy.variant(method="sample", n=4, with_greedy=True, temperature=3)
    first, *others = (one.solution for one in mixed.solve("Why?").candidates)
    assert first == greedy.solve("Why?").candidates[0].solution not in others and len(others) == 3


def test_the_rows_of_solve_give_tokens_and_its_own_accuracy(cli, taught, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"question": q, "answer": 19} for q in tiny.QUESTIONS[:6]])
    models = ["--policy", taught[0], "--verifier", taught[1], "--method", "sample"]
    settings = ["--set=n=4", "--set=temperature=1.5", "--set=max_tokens=12", "--set=aggregate=best"]
    cli("solve", "--input", "in.jsonl", "--output", "rows.jsonl", *models, *settings)
    cli("curves", "rows.jsonl", "--output", "out")
    solved, rows = read_jsonl(tmp_path / "rows.jsonl"), read_jsonl(tmp_path / "out")
    assert accuracies(rows)["best"][-1] == pytest.approx(fmean(row["correct"] for row in solved))
    assert rows[-1]["tokens"] == pytest.approx(fmean(row["tokens"]["sampled"] for row in solved))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"solution": ["1", "2"], "score": [1]}], "line 1: 2 solutions, but 1 scores"),
        ([{"solution": "1", "score": "high"}], "the score 'high' is not a number"),
        ([{"solution": "1", "score": 1}, {"solution": "2"}], "some solutions have a score"),
        ([{"solution": []}], "no samples"),
        ([{"candidates": [], "correct": None, "tokens": {"sampled": 0}}], "without a gold answer"),
        ([{"candidates": "x", "correct": True}], "not as `solve` writes it"),
    ],
)
def test_a_bad_pool_is_named(cli, tmp_path, rows, message):
    write_jsonl(tmp_path / "pool.jsonl", [{"question": "Q?", "gold": 1} | row for row in rows])
    assert message in cli("curves", "pool.jsonl", status=2).err


def test_rewards_cast_no_negative_votes_and_uneven_pools_are_cut(cli, tmp_path):
    rows = [
        {"question": "A?", "gold": 9, "solution": SOLUTIONS[:3], "score": [-1, -1.5, -1.5]},
        {"question": "B?", "gold": 9, "solution": SOLUTIONS, "score": [-9, 1, 1, -9]},
    ]
    write_jsonl(tmp_path / "pool.jsonl", rows)
    told = cli("curves", "pool.jsonl", "--output", "out").err
    assert "n goes up to 3" in told and "from -9 to 1" in told
    assert accuracies(read_jsonl(tmp_path / "out"))["weighted"][-1] == 1


SAMPLING = {"temperature": 0.8, "max_tokens": 24}
PROBLEMS = [Problem(question, "1") for question in tiny.QUESTIONS[:5]]


@pytest.fixture(scope="module")
def stored(models, tmp_path_factory):
    folder, policy = tmp_path_factory.mktemp("pool"), models()[0]
    settings = RolloutSettings(validation_samples=6, layers=[1], sampling=SAMPLING)
    write_pool(draw_rollouts([policy], PROBLEMS, "test", settings, 3, folder), folder)
    return folder, tiny.make_probe(folder / "probe", policy)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({"n": 6}, "all"),
        ({"n": 4, "path_score": "min"}, "all"),
        ({"n": 6, "early_stop": "beta", "stop_confidence": 0.55, "wave": 1}, "all"),
        ({"n": 9}, "some"),
        ({"n": 6, "max_tokens": 8}, "some"),
        ({"budget": 50}, "some"),
        ({"n": 6, "temperature": 0.5}, "none"),
        ({"n": 6, "seed": 4}, "none"),
        ({"method": "greedy"}, "none"),
        ({"method": "beam"}, "none"),
    ],
    ids=str,
)
def test_a_replay_gives_what_the_live_run_gives(models, stored, settings, share, tmp_path):
    def run(pool):
        own = {"method": "sample", "seed": 3, "keep_draws": pool and tmp_path} | SAMPLING | settings
        solver = Solver(models()[0], stored[1], **own)
        fill_from_pool(solver, stored[0], "test")
        return solver.solve_many(PROBLEMS)

    def essence(result):
        row = json.loads(json.dumps(result.row()))
        return (
            row["answer"],
            [one["solution"] for one in row["candidates"]],
            row["tokens"]["sampled"],
        )

    live, replayed = run(None), run(stored[0])
    assert [*map(essence, replayed)] == [*map(essence, live)]
    assert [r.score for r in replayed] == pytest.approx([r.score for r in live], abs=2e-3)
    reused, drawn = sum(r.replayed for r in replayed), sum(r.tokens.sampled for r in live)
    assert share == ("all" if reused == drawn else "some" if reused else "none")
    assert (share == "all") == (not any(r.tokens.policy_forward for r in replayed))


@given(
    st.lists(st.tuples(st.integers(-1, 2), st.sampled_from([0, 0.25, 1])), min_size=1, max_size=20),
    st.sampled_from(["beta", "window"]),
    st.integers(2, 3),
    st.sampled_from([0.7, None]),
)
def test_replayed_stops_are_those_of_the_live_rule(drawn, rule, step, least):
    settings = SearchSettings(early_stop=rule, wave=step, window=step, stop_confidence=least)
    party, weights = (np.array([column]) for column in zip(*drawn, strict=True))
    answers = [None if one < 0 else str(one) for one in party[0]]
    looks = range(wave_size(settings), len(drawn), wave_size(settings))
    settled = (
        n for n in looks if is_settled(answers[:n], weights[0, :n], str.__eq__, settings, 20)
    )
    stops = (
        beta_stops(party, weights, settings, 20) if rule == "beta" else window_stops(party, step)
    )
    assert stops.tolist() == [next(settled, len(drawn))]


SPELLINGS = ["1", "1.0", "01", "-0", "0", "1/3", "0.333333", "0.33333", "$1", "1 m", "one", "One."]


@pytest.mark.parametrize("grader", ["number", "text", "truth"])
@given(st.lists(st.sampled_from(SPELLINGS)))
def test_keys_form_the_parties_that_comparing_does(grader, answers):
    task = load_task(TaskSettings(grader=grader))
    assert parties(answers, task.equivalent) == parties(answers, task.grader.equivalent)


def test_few_orders_of_many_problems_favour_no_place(monkeypatch):
    ranked = [Sample(answer, answer == "a", 0.5) for answer in "aaabbcde"]
    exact = [by_enumeration(ranked, "majority", n) for n in range(1, 9)]
    monkeypatch.setattr("branchwise.reports.curves.ALL_COUNTED", 1)
    assert accuracies(curves([ranked] * 500, None))["majority"] == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize(
    ("rows", "message"),
    [("Q?,4,It is 4.\nTotal,4,", "line 3: 'Total' is a row of sums"), ("Q?,4,", "is empty")],
)
def test_a_sheets_sums_and_an_empty_column_are_no_wrong_answers(cli, tmp_path, rows, message):
    (tmp_path / "pool.csv").write_text(f"question,answer,solution\n{rows}\n")
    assert message in cli("curves", "pool.csv", status=2).err
