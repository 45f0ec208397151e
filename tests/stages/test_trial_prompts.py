"""Choosing among prompts, with made-up results."""

import random
from types import SimpleNamespace

import pytest

from branchwise.stages import trial_prompts
from branchwise.stages.trial_prompts import Tried, best_prompt, run_off

FIRST = 48  # problems


@pytest.fixture
def trial(monkeypatch):
    """Gives the first results and the finalists. A prompt is its chance of solving a problem."""
    rng = random.Random(0)

    def try_prompt(solver, name, chance, problems):
        tokens = SimpleNamespace(sampled=1)
        samples = (
            [SimpleNamespace(correct=rng.random() < chance, ungraded=None)] for _ in problems
        )
        results = [
            SimpleNamespace(question=question, candidates=own, tokens=tokens)
            for question, own in zip(problems, samples, strict=True)
        ]
        return Tried(chance, results, 0)

    def trial(*chances, problems=1000):
        tried = {n: try_prompt(None, n, one, range(FIRST)) for n, one in enumerate(chances)}
        return tried, run_off(None, tried, range(FIRST, problems))

    monkeypatch.setattr(trial_prompts, "try_prompt", try_prompt)
    return trial


def test_a_run_off_picks_the_better_of_two_close_prompts_more_often(trial):
    trials = [trial(0.05, 0.35, 0.47, 0.05) for _ in range(200)]
    before, after = (sum(best_prompt(one[at]) != 2 for one in trials) for at in (0, 1))
    assert after < before / 2
    # The two can have two more turns for the cost of the first turn of all four.
    assert max(len(one.results) for _, last in trials for one in last.values()) == 3 * FIRST


@pytest.mark.parametrize("chances", [(0.1, 0.9), (0, 0, 0), (1, 1), (0.5,)])
def test_no_more_problems_are_tried_if_the_winner_is_clear_or_all_are_alike(trial, chances):
    _, finalists = trial(*chances)
    assert [len(one.results) for one in finalists.values()] == [FIRST]


def test_a_run_off_ends_with_the_problems(trial):
    _, finalists = trial(0, 0, 0.5, 0.5, problems=FIRST + 1)
    assert [len(one.results) for one in finalists.values()] == [FIRST + 1] * 2
