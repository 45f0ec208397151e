"""Stopping early, followed on paper; and the scores that need no training."""

import math

import pytest
import torch
from scripted import Scripted, names
from tiny import QUESTIONS

from branchwise import Problem, Solver
from branchwise.models.loading import load_model
from branchwise.search.stopping import is_settled, lead_probability
from branchwise.search.tree_settings import TreeSettings


def drawn(answers, method="sample", values=None, **settings):
    model = Scripted({"": [f"{answer}." for answer in answers]}, values or {})
    tree, solutions = model.run(method, score_range=values and (0, 1), **{"n": 20} | settings)
    return "".join(name[0] for name in names(solutions)), tree.sampled


def test_the_chance_that_the_leader_stays_ahead():
    assert lead_probability(3, 0) == pytest.approx(15 / 16)
    assert lead_probability(4, 0) == pytest.approx(31 / 32)
    assert lead_probability(6, 1) == pytest.approx(1 - 9 / 256)


@pytest.mark.parametrize(
    ("answers", "settings", "expected"),
    [
        ("a", {"wave": 1}, "aaaa"),
        ("baaaaaaaa", {"wave": 1}, "baaaaaa"),  # 5 to 1 gives 0.94, and 6 to 1 gives 0.96
        ("baaaaaaaa", {"wave": 3}, "baaaaaaaa"),
        ("a", {"wave": 1, "stop_confidence": 0.8}, "aa"),
        ("ab", {"n": 5}, "ababa"),
    ],
)
def test_the_beta_rule(answers, settings, expected):
    assert drawn(answers, early_stop="beta", **settings) == (expected, len(expected))


def test_the_beta_rule_counts_a_verifiers_weights():
    values = {"a.": 1.0, "b.": 0.0}
    assert (
        drawn("ab", values=values, early_stop="beta", wave=1, stop_confidence=0.95)[0] == "abababa"
    )
    assert drawn("ab", values=values, early_stop="beta", aggregate="majority")[1] == 20


def test_a_window_has_to_be_unanimous_within_itself():
    assert drawn("baaaabccc", early_stop="window", window=3)[0] == "baaaabccc"


def test_a_tree_search_stops_too():
    model = Scripted(
        {"": [*"abcdef"], **{name: ["x."] for name in "abcdef"}},
        dict.fromkeys([*"abcdef", "x."], 1.0),
    )
    settings = {"n": 6, "root_width": 6, "width": 1, "prune_ratio": 0}
    assert len(model.run("dfs", **settings)[1]) == 6
    assert len(model.run("dfs", early_stop="beta", **settings)[1]) == 4


def test_a_sure_model_stops_after_four_samples(taught):
    solver = Solver(taught[0], method="sample", n=16, temperature=0.1, early_stop="beta")
    result = solver.solve(QUESTIONS[0])
    assert (result.answer, len(result.candidates)) == ("19", 4)


@pytest.mark.parametrize("name", ["confidence", "self-certainty"])
def test_a_confidence_is_that_of_the_models_own_logits(taught, name):
    solver = Solver(taught[0], name, method="greedy")
    (done,) = solver.run([Problem(QUESTIONS[0])], lambda _, tree: solver.search(tree))
    (leaf,) = done.output
    logits = load_model(taught[0])(torch.tensor([leaf.tokens()[:-1]])).logits[0, -leaf.length :]
    logprobs = logits.detach().log_softmax(dim=-1)
    expected = {
        "confidence": -logprobs.topk(20).values.mean(),
        "self-certainty": -logprobs.mean() - math.log(logprobs.shape[1]),
    }
    assert 10 * leaf.value / (1 - leaf.value) == pytest.approx(float(expected[name]), abs=1e-3)
    assert done.forwarded[1] == 0


def test_only_the_end_of_a_rollout_votes_even_beyond_the_depth():
    model = Scripted({"": ["a"], "a": ["b"], "b": ["c."]}, {})
    _, solutions = model.run("sample", score_range=None, early_stop="window", window=2, depth=1)
    assert len(solutions) == 2


def test_a_weighted_vote_of_low_scores_ends_before_its_last_sample_unless_told_otherwise():
    def is_over(drawn, **given):
        settings = TreeSettings(early_stop="beta", **given)
        return is_settled(["a"] * drawn, [0.05] * drawn, str.__eq__, settings, 32)

    assert not is_over(4) and is_over(16) and not is_over(30, stop_confidence=0.95)
