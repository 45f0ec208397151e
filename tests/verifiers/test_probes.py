"""Probes: trained on a tiny real policy's states, and used like any other verifier."""

import json
import math
import shutil

import fake_vllm
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from branchwise import InputError, Problem, Solver
from branchwise.cli.compare import _on_one_policy
from branchwise.data.pools import fill_store, write_rollouts
from branchwise.data.rollouts import draw_rollouts
from branchwise.data.settings import RolloutSettings
from branchwise.engine.trie import Meter
from branchwise.models.cards import PolicyCard, Uncertainty
from branchwise.models.loading import load_model
from branchwise.reports.diagnostics import diagnose
from branchwise.reports.statistics import within_auroc
from branchwise.search.declaration import METHODS
from branchwise.search.node import Step
from branchwise.stages.reverify import hand_on
from branchwise.training.examples import save_policy
from branchwise.training.loop import with_lora
from branchwise.training.losses import Pairs, platt
from branchwise.training.probe import FittedProbe, PolicyStates, fit_probe, with_uncertainty
from branchwise.training.settings import HeadSettings, Lora, VerifierSettings
from branchwise.training.verifier import score_validation
from branchwise.verifiers.model import Verifier
from branchwise.verifiers.store import StateStore
from branchwise.workspace.rounds import Home

QUESTION = "What is 1 plus 2?"
SMALL = {"n": 3, "beam": 2, "width": 2, "max_tokens": 10, "step_tokens": 4, "budget": 150}
SAMPLING = {"max_tokens": 24, "temperature": 0.8}


@pytest.fixture(scope="module")
def probe(models, tmp_path_factory):
    return tiny.make_probe(tmp_path_factory.mktemp("probe"), models()[0])


@pytest.fixture(scope="module")
def both_paths(models, probe):
    return [Solver(models()[0], probe, cache=cache, **SMALL) for cache in (True, False)]


def scores(result):
    return [candidate.score for candidate in result.candidates]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_same_with_and_without_the_cache(both_paths, method):
    cached, plain = (solver.variant(method=method).solve(QUESTION) for solver in both_paths)
    assert [c.solution for c in cached.candidates] == [c.solution for c in plain.candidates]
    assert scores(cached) == pytest.approx(scores(plain), abs=1e-4)


def test_scoring_what_was_sampled_forwards_nothing(models, probe):
    # The cache is small enough to be swept while the samples are drawn.
    settings = {"method": "sample", "n": 8, "max_tokens": 24, "cache_mb": 0.7, "batch": 1}
    results = Solver(models()[0], probe, **settings).solve_many(tiny.QUESTIONS[:12])
    assert len({score for result in results for score in scores(result)}) > 10
    assert sum(result.tokens.verifier_forward for result in results) == 0


def test_tokens_as_nodes_are_told_apart(both_paths):
    tree = both_paths[0].variant(node="token", width=3).solve(QUESTION, keep_tree=True).tree
    assert len({node["score"] for node in tree["nodes"][1:4]}) == 3


def test_probes_join_an_ensemble(models, probe, tmp_path):
    other = tiny.make_probe(tmp_path, models()[0], seed=1, uncertainty=Uncertainty())
    members = [probe, other, models()[1]]
    settings = {"method": "sample", "n": 12, "max_tokens": 24}
    each = [scores(Solver(models()[0], one, **settings).solve(QUESTION)) for one in members]
    together = Solver(models()[0], members, **settings)
    means = [sum(own) / 3 if own[0] else None for own in zip(*each, strict=True)]
    assert any(means) and scores(together.solve(QUESTION)) == pytest.approx(means, abs=1e-5)
    assert together.variant(method="beam", select="thompson").solve(QUESTION).tokens.sampled


def test_beside_another_back_end_a_probe_reads_the_text_once(models, probe, monkeypatch):
    fake_vllm.install(monkeypatch)
    monkeypatch.setattr(fake_vllm.Engine, "gives_states", False)
    settings = {"method": "sample", "n": 8, "max_tokens": 24}
    solver = Solver(models()[0], probe, backend="vllm", **settings)
    (done,) = solver.run([Problem(QUESTION)], lambda _, tree: solver.search(tree))
    finished = [node for node in done.output if node.finished]
    expected = Solver(models()[0], probe, cache=False).engine.verifier.score(
        [(node, Meter()) for node in finished]
    )
    assert [n.value for n in finished] == pytest.approx([v.mean for v in expected], abs=1e-4)
    assert 0 < done.forwarded[1] <= len(done.tree.root.step.tokens) + done.tree.unique


def test_a_probe_is_refused_on_other_weights_and_accepted_on_a_copy(models, probe, tmp_path):
    copy = shutil.copytree(models()[0], tmp_path / "copy")
    load_model(copy).bfloat16().save_pretrained(copy)
    Solver(copy, probe).load()
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"] *= 1.02
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="has other weights"):
        Solver(copy, probe).load()
    with pytest.raises(InputError, match="is a probe"):
        Verifier.load(probe)


def test_a_round_can_hand_a_probe_on_to_its_adapted_policy(models, probe, tmp_path):
    old, new = Home(tmp_path / "old"), Home(tmp_path / "new")
    shutil.copytree(probe, old.verifiers / "probe")
    adapted = with_lora(load_model(models()[0]), Lora(), models()[0], "CAUSAL_LM")
    save_policy(adapted, tiny.tokenizer(), new.policy, {})
    with pytest.raises(InputError, match="has other weights"):
        Solver(new.policy, probe).load()
    hand_on("probe", old, new)
    # An adapter that has not been trained changes no state.
    before = Solver(models()[0], probe).score(QUESTION, ["3"])
    assert Solver(new.policy, new.verifiers / "probe").score(QUESTION, ["3"]) == before


def test_the_gate_skips_a_probe_of_another_policy(models, tmp_path):
    (tmp_path / "models/policy").mkdir(parents=True)
    PolicyCard(task={}, identity=str(models()[0])).save(tmp_path / "models/policy")
    own, other = (tiny.make_probe(tmp_path / n, models(n)[0]) for n in ("llama", "qwen3"))
    assert _on_one_policy(own, own, tmp_path) and not _on_one_policy(other, own, tmp_path)


def test_solve_uses_the_search_that_a_probe_records(models, tmp_path, cli):
    recorded = {"method": "sample", "n": 5, "temperature": 0.6, "max_tokens": 9}
    probe = tiny.make_probe(tmp_path / "probe", models()[0], search=recorded)
    cli("solve", QUESTION, "--policy", models()[0], "--verifier", probe, "--output", "row.jsonl")
    assert len(json.loads((tmp_path / "row.jsonl").read_text())["candidates"]) == 5
    beam = Solver(models()[0], probe, method="beam", max_tokens=7).settings
    assert (beam.n, beam.temperature, beam.max_tokens) == (None, 0.6, 7)


@pytest.fixture(scope="module")
def sampled(models, tmp_path_factory):
    """Rollouts that count as right if they have a 1 in them, and the policy with their states."""
    folder, policy = tmp_path_factory.mktemp("rollouts"), models()[0]
    settings = RolloutSettings(samples=8, validation_samples=8, layers=[1, 2], sampling=SAMPLING)
    problems = [Problem(question) for question in tiny.QUESTIONS]
    drawn = [
        draw_rollouts([policy], own, split, settings, 0, folder)
        for split, own in (("train", problems[:40]), ("validation", problems[40:60]))
    ]
    write_rollouts(drawn, folder / "rollouts.parquet", folder / "states.parquet")
    rows = [row | {"label": float("1" in row["solution"])} for own in drawn for row in own.rows()]
    actor = Solver(policy).engine.policy
    return rows, PolicyStates(actor.runners[0], actor.codec, StateStore(folder / "states.parquet"))


def trained(models, sampled, **changes):
    rows, policy = sampled
    settings = VerifierSettings(**{"backbone": "policy", "layers": [1, 2]} | changes)
    card = tiny.probe_card(models()[0], kind=settings.kind, uncertainty=settings.uncertainty)
    validation = [row for row in rows if row["split"] == "validation"]
    return FittedProbe(fit_probe(policy, card, rows, validation, settings, 0)[0], policy)


def diagnosed(fitted, sampled):
    return diagnose(*score_validation(fitted, sampled[0], fitted.policy.codec), None)


@pytest.mark.parametrize("changes", [{}, {"kind": "outcome"}, {"td_lambda": 0.5}], ids=str)
def test_a_probe_learns_from_stored_states_alone(models, sampled, changes, monkeypatch):
    monkeypatch.setattr(sampled[1].runner, "hidden", None)  # any forward pass would fail
    fitted = trained(models, sampled, **changes)
    finished = [row for row in sampled[0] if row["finished"]]
    figures = diagnose(*score_validation(fitted, finished, None), None)
    assert figures["within_auroc"] > 0.85


def test_the_layer_that_tells_is_chosen_and_the_scores_are_calibrated(models, sampled, tmp_path):
    class WithNoiseInLayerOne(PolicyStates):
        def points(self, rows, kind, layers):
            points = super().points(rows, kind, layers)
            if 1 in layers:
                points.features.states[:, 0].normal_()
            return points

    fitted = trained(models, (sampled[0], WithNoiseInLayerOne(*sampled[1])), penalties=[30, 0.01])
    assert fitted.probe.reads.layers == (2,)
    rows = [row for row in sampled[0] if row["split"] == "validation" and row["finished"]]
    chances = [row["scores"][-1] for row in fitted.score_rollouts(rows)]
    assert sum(chances) == pytest.approx(sum(row["label"] for row in rows), abs=1.5)


def test_search_scores_a_solution_as_training_did(models, sampled, tmp_path):
    (fitted := trained(models, sampled)).save(tmp_path)
    rows = [row for row in sampled[0] if row["question"] == tiny.QUESTIONS[41] and row["finished"]]
    live = Solver(models()[0], tmp_path, method="sample", n=8, **SAMPLING).solve(tiny.QUESTIONS[41])
    expected = [row["scores"][-1] for row in fitted.score_rollouts(rows)]
    assert rows and [scores(live)[row["draws"][0]] for row in rows] == pytest.approx(
        expected, abs=0.02
    )


def test_td_targets_steady_the_steps_and_leave_solutions_alone(models, sampled):
    plain, steadied = (trained(models, sampled, td_lambda=value).probe for value in (1, 0))
    assert torch.equal(plain.solution.mean.weight, steadied.solution.mean.weight)
    assert not torch.allclose(plain.step.mean.weight, steadied.step.mean.weight, atol=1e-3)


def test_uncertainty_is_higher_on_states_unlike_those_trained_on(models, sampled):
    rows, policy = sampled
    plain, together = (trained(models, sampled, uncertainty=own).probe for own in (None, {}))
    head = with_uncertainty(plain, policy, rows, Uncertainty(), HeadSettings(verifier="probe"), 0)
    familiar, _, finished, *_ = policy.points(rows[-40:], "value", plain.reads.layers)
    unlike = familiar._replace(states=familiar.states.flip(-1))
    for probe in (head, together):
        assert torch.allclose(probe(familiar, finished)[0], plain(familiar, finished)[0])
        near, far = (probe(own, finished)[1].norm(dim=-1).mean() for own in (familiar, unlike))
        assert 3 * near < far
    assert diagnosed(FittedProbe(head, policy), sampled)["uncertainty"]["scrambled"]["deviation"]


def test_a_probes_spread_is_in_the_units_of_its_scores(models, sampled):
    rows, policy = sampled
    probe = trained(models, sampled, uncertainty={}).probe
    features, _, finished, *_ = policy.points(rows[:4], "outcome", probe.reads.layers)
    readout, small = probe.solution, 1e-2
    # From even odds, move the log-odds a little along the first component of their spread.
    first = (readout.learned + readout.prior)[:, 0]
    readout.mean.weight.data, readout.mean.bias.data = small * first[None], torch.zeros(1)
    value, spread = probe(features, torch.ones_like(finished))
    torch.testing.assert_close(((value - 0.5) / small).float(), spread[:, 0], atol=1e-4, rtol=1e-2)


def test_rollouts_that_are_all_wrong_train_nothing(models, sampled):
    with pytest.raises(InputError, match="nothing to learn from"):
        trained(models, ([row | {"label": 0.0} for row in sampled[0]], sampled[1]))


def test_the_ranking_loss_worked_out_on_paper():
    # Problem a has two pairs, b has one, and c has none.
    pairs = Pairs.of(torch.tensor([1.0, 0, 0, 0, 1, 1, 1]), "aaabbcc")
    log_odds = torch.tensor([1.0, 0, 1, 2, 0, 9, -9])
    a, b = (math.log1p(math.exp(-1)) + math.log(2)) / 2, math.log1p(math.exp(2))
    assert float(pairs.loss(log_odds)) == pytest.approx((a + b) / 2)
    assert float(Pairs.of(torch.ones(2), "aa").loss(torch.ones(2))) == 0


def test_knowing_which_problems_are_hard_earns_no_within_problem_auroc():
    labels, problems = [1, 1, 1, 0, 1, 0, 0, 0], "aaaabbbb"
    assert within_auroc([0.9] * 4 + [0.1] * 4, labels, problems) == 0.5
    assert within_auroc([3, 2, 0, 1, 9, 1, 1, 1], labels, problems) == pytest.approx(5 / 6)
    assert within_auroc([1, 2], [1, 1], "aa") is None


def test_calibration_recovers_a_known_distortion():
    generator = torch.Generator().manual_seed(0)
    truth = 2 * torch.randn(20_000, generator=generator)
    labels = torch.bernoulli(truth.sigmoid(), generator=generator)
    assert platt((truth - 1) / 3, labels) == pytest.approx((3, 1), abs=0.1)


@pytest.mark.parametrize("cache", [True, False])
def test_a_steps_embedding_is_the_mean_of_its_own_states(models, cache):
    solver = Solver(models()[0], embedder="policy-states", cache=cache)
    tree, embedder = solver.tree(QUESTION), solver.engine.embedder
    _, step = tree.graft([Step((5, 6, 7), ""), Step((8, 9, 10), "")])
    (vector,) = embedder.embed([("", step, Meter())])

    model, ids = load_model(models()[0]), torch.tensor([step.tokens()])
    outputs = []
    for layer in embedder.reader.layers:
        model.model.layers[layer - 1].register_forward_hook(lambda *seen: outputs.append(seen[2]))
    model(ids)
    # From the token that closed the step before, to the last but one of its own.
    states = torch.rms_norm(torch.cat(outputs)[:, -4:-1], [model.config.hidden_size])
    expected = states.mean(dim=1).flatten().detach()
    assert vector == pytest.approx((expected / expected.norm()).numpy(), abs=1e-4)


def test_merging_by_the_policys_states_forwards_no_more(models, probe):
    solver = Solver(models()[0], probe, method="beam", embedder="policy-states", **SMALL)
    exact = solver.solve(QUESTION, keep_tree=True)
    twin = solver.variant(merge="embedding", merge_distance=0).solve(QUESTION)
    merged = solver.variant(merge="embedding", merge_distance=2).solve(QUESTION)
    assert scores(twin) == pytest.approx(scores(exact)) and not twin.tokens.policy_forward
    assert merged.tokens.sampled < exact.tokens.sampled
    assert solver.settings.merge_distance == 0.005
    with pytest.raises(InputError, match="needs backend=torch"):
        Solver(models()[0], embedder="policy-states", backend="vllm")


def test_in_int8_stored_states_give_the_scores_of_a_live_run(models, probe, tmp_path):
    sampling, problems = (
        SAMPLING | {"dtype": "int8", "device": "cpu"},
        [Problem(QUESTION, "3", "1")],
    )
    settings = RolloutSettings(validation_samples=8, layers="auto", sampling=sampling)
    drawn = draw_rollouts([models()[0]], problems, "test", settings, 0, tmp_path)
    write_rollouts([drawn], tmp_path / "samples", tmp_path / "states")
    vote = {"method": "sample", "n": 8} | sampling
    live, replay = (Solver(models()[0], probe, keep_draws=k, **vote) for k in (None, tmp_path))
    fill_store(replay, tmp_path / "samples", tmp_path / "states", "test")
    replayed = replay.solve(QUESTION)
    assert replayed.tokens.verifier_forward == 0 and any(scores(replayed))
    assert scores(replayed) == pytest.approx(scores(live.solve(QUESTION)), abs=1e-6)
