import math

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from branchwise.engine.sampling import exponential_noise, sample_tokens, token_weights
from branchwise.search.keys import branch
from branchwise.search.requests import Sampling

SETTINGS = [
    Sampling(),
    Sampling(0.5),
    Sampling(1.3, 5),
    Sampling(1, None, 0.7),
    Sampling(2, 9, 0.8),
]


def reference(logits, sampling):
    logits = TemperatureLogitsWarper(float(sampling.temperature))(None, logits)
    logits = TopKLogitsWarper(sampling.top_k or logits.shape[1])(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_truncation_agrees_with_transformers(sampling):
    # Flat rows have a nucleus wider than the first guess, and sharp rows a narrower one.
    logits = torch.randn(8, 2000, generator=torch.manual_seed(0)) * torch.arange(1, 9)[:, None] / 2
    weights = token_weights(logits.clone(), sampling)
    torch.testing.assert_close(weights / weights.sum(-1, True), reference(logits, sampling))


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
@pytest.mark.parametrize("varying", ["key", "position"])
def test_frequencies_match_probabilities(sampling, varying):
    draws, logits = 40_000, torch.randn(1, 23, generator=torch.manual_seed(1))
    keys = np.array([branch(7, n * (varying == "key")) for n in range(draws)], dtype=np.uint64)
    positions = np.arange(draws, dtype=np.uint64) * np.uint64(varying == "position")
    tokens = sample_tokens(logits, sampling, keys, positions, np.zeros(draws, dtype=int))
    frequencies, expected = tokens.bincount(minlength=23) / draws, reference(logits, sampling)[0]
    torch.testing.assert_close(frequencies, expected, atol=0.008, rtol=0)
    assert not frequencies[expected == 0].any()


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_the_noise_is_splitmix64_on_every_device(device):
    keys, positions = [0, 7, 2**63, 2**64 - 1], [0, 1, 5, 100_000]
    given = (np.array(numbers, dtype=np.uint64) for numbers in (keys, positions))
    found = exponential_noise(*given, 9, torch.device(device)).tolist()
    for row, key, position in zip(found, keys, positions, strict=True):
        bits = (branch(key, ((position + 1) << 32) + column - 1) for column in range(9))
        # `branch` ends with a step that the noise leaves out, and which changes only lower bits.
        assert row == pytest.approx([-math.log(one / 2**64) for one in bits], abs=1e-5)
