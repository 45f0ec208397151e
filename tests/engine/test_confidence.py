"""The scores that need no training."""

import math

import pytest
import torch
from tiny import QUESTIONS

from branchwise import Problem, Solver
from branchwise.engine.confidence import lowest_mean
from branchwise.engine.tops import certainty_from_top
from branchwise.models.loading import load_model


def test_the_lowest_window_counts_and_a_short_path_has_its_mean():
    assert [lowest_mean([5, 1, 3, 0, 8], window) for window in (1, 2, 3, 9)] == [0, 1.5, 4 / 3, 3.4]
    assert lowest_mean([], 3) == 0


def test_certainty_from_the_likeliest_is_exact_for_an_even_tail_and_else_too_low():
    def exact(chances):
        return -sum(map(math.log, chances)) / 4 - math.log(4)

    bound = certainty_from_top([math.log(0.6), math.log(0.2)], 4)
    assert bound == pytest.approx(exact([0.6, 0.2, 0.1, 0.1])) and bound < exact(
        [0.6, 0.2, 0.19, 0.01]
    )


@pytest.mark.parametrize("cache", [True, False])
@torch.inference_mode()
def test_confidence_slides_over_the_tokens_of_a_long_path(models, cache):
    settings = {"method": "sample", "n": 6, "max_tokens": 12, "finish_at_limit": True}
    solver = Solver(models()[0], "confidence", confidence_window=3, cache=cache, **settings)
    (done,) = solver.run([Problem(QUESTIONS[0])], lambda _, tree: solver.search(tree))
    assert max(leaf.length for leaf in done.output) > 3
    for leaf in done.output:
        logits = load_model(models()[0])(torch.tensor([leaf.tokens()[:-1]])).logits[
            0, -leaf.length :
        ]
        measure = lowest_mean((-logits.log_softmax(-1).topk(20).values.mean(-1)).tolist(), 3)
        assert leaf.value == pytest.approx(measure / (measure + 10), abs=1e-5)
