"""The features that probes read from the prefix cache."""

import math

import pytest
import torch
from tiny import CACHEABLE

from branchwise import InputError, Problem, Solver
from branchwise.engine import cache
from branchwise.engine.states import StateReader, TokenPath, probed_layers
from branchwise.engine.trie import Meter
from branchwise.models.loading import load_model
from branchwise.verifiers.features import CONFIDENCES, LEAST_DOUBT, Forecast, Trace, pooled
from branchwise.verifiers.store import StateStore, state_rows, write_states

SAMPLING = {"method": "sample", "n": 6, "max_tokens": 14}


def reader_of(solver, layers=(1, 2)):
    return StateReader(solver.engine.policy.runners[0], layers)


def sampled_paths(solver):
    (done,) = solver.run([Problem("What is 1 plus 2?")], lambda _, tree: solver.search(tree))
    return [TokenPath.of(node, Meter()) for node in done.tree.nodes]


def assert_close(found, expected, tolerance=1e-3):
    for own, other in zip(found, expected, strict=True):
        torch.testing.assert_close(own, other, atol=tolerance, rtol=tolerance)


def test_pooling_worked_out_on_paper():
    # The first token is certain. The second is one of two equally likely ones.
    logits = torch.tensor([[0.0, -40.0], [0.0, 0.0], [0.0, 0.0]])
    states = torch.tensor([1.0, 2.0, 6.0]).view(1, 3, 1, 1)
    forecast = Forecast(*(part[None] for part in Forecast.of(logits)))
    features = pooled(Trace(states, forecast, [3]), [[0, 1]])
    half = math.log(2)
    doubt = (9 * LEAST_DOUBT + 6 * half) / (3 * LEAST_DOUBT + half)
    assert features.states.flatten().tolist() == pytest.approx([3, doubt, 6])
    assert dict(zip(CONFIDENCES, features.confidence[0].tolist(), strict=True)) == pytest.approx(
        {
            **{"mean_logprob": -half / 2, "least_logprob": -half, "total_logprob": -half},
            **{"mean_entropy": half / 2, "most_entropy": half, "log_length": half},
            **{"self_certainty": (20 - half) / 2, "least_certainty": 0},
            "confidence": (40 + 2 * half) / 4,
        },
        abs=1e-5,
    )


@pytest.mark.parametrize("architecture", CACHEABLE)
@pytest.mark.parametrize("cache_mb", [64, 0.02], ids=["roomy", "evicting"])
@pytest.mark.parametrize("positions", [1, 60], ids=["one by one", "padded"])
def test_cached_features_agree_with_the_plain_path(
    models, architecture, cache_mb, positions, monkeypatch
):
    monkeypatch.setattr(cache, "TRACED_AT_ONCE", {"cpu": positions, "cuda": positions})
    policy = models(architecture)[0]
    reader = reader_of(cached := Solver(policy, cache_mb=cache_mb, **SAMPLING))
    paths = sampled_paths(cached)
    assert_close(reader.read(paths), reader_of(Solver(policy, cache=False)).read(paths))


def test_text_sampled_elsewhere_gives_the_same_features(models):
    reader = reader_of(solver := Solver(models()[0], **SAMPLING))
    paths = sampled_paths(solver)
    assert_close(reader.read(paths), reader_of(Solver(models()[0])).read(paths))


def test_the_states_are_those_that_transformers_reports(models):
    policy, tokens = models()[0], [5, 6, 7, 8, 9]
    states = load_model(policy)(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1]
    states = states[0, 2:] / states[0, 2:].pow(2).mean(dim=-1, keepdim=True).sqrt()
    found = reader_of(Solver(policy), [1]).read([TokenPath(tokens, 3, False, Meter())])
    assert_close(found.states[0, 0, [0, 2]], [states.mean(dim=0), states[-1]])


def test_reading_a_sampled_step_costs_no_forward_pass(models):
    reader = reader_of(solver := Solver(models()[0], **SAMPLING))
    paths = [path for path in sampled_paths(solver) if path.closed]
    reader.read(paths)
    assert paths and not any(path.meter.tokens for path in paths)


def test_stored_features_stand_in_for_the_policy(models, tmp_path):
    paths = sampled_paths(solver := Solver(models()[0], **SAMPLING))
    rows = state_rows([path.tokens for path in paths], (1, 2), reader_of(solver).read(paths))
    write_states(tmp_path / "states.parquet", rows)
    reader = reader_of(Solver(models()[0]), [2])
    reader.store = StateStore(tmp_path / "states.parquet")
    fresh = [path._replace(meter=Meter()) for path in paths]
    assert_close(reader.read(fresh), reader_of(solver, [2]).read(paths), 5e-3)
    assert not any(path.meter.tokens for path in fresh)
    assert reader.store.find(paths[0].tokens, [3]) is None


def test_layers_are_chosen_by_depth():
    assert probed_layers("auto", 32) == (20, 24, 28)
    assert probed_layers("auto", 1) == (1,)
    with pytest.raises(InputError, match="no layer 9"):
        probed_layers([9], 8)
