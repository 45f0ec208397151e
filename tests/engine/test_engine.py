"""The engine against a plain forward pass of the stock model."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import CACHEABLE, QUESTIONS, make_verifier, tokenizer

from branchwise import InputError, Problem, Solver
from branchwise.engine.cache import CachedRunner
from branchwise.engine.policies import local
from branchwise.engine.trie import Cursor, Meter, TokenTrie
from branchwise.models.cards import Uncertainty
from branchwise.models.loading import load_model
from branchwise.search.declaration import METHODS
from branchwise.search.requests import Likelihood
from branchwise.verifiers.model import Verifier

SMALL = {"beam": 2, "width": 3, "step_tokens": 6, "max_tokens": 24}
TIGHT_MB = 0.1  # under a hundred tokens a model
COUNTABLE = {"device": "cpu"}  # a graph that is replayed calls no hook
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def trees(solver, questions):
    done = solver.run(map(Problem, questions), lambda _, tree: solver.search(tree))
    return sorted(done, key=lambda one: one.index)


def count_forwarded(runner):
    """Counts at the model's own input, not by the engine's bookkeeping."""
    seen = []
    embeddings = runner.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    return seen


def prefixes(sequences):
    return {tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, {"cache_mb": TIGHT_MB}, {"cache": False}], ids=str)
@pytest.mark.parametrize("architecture", CACHEABLE)
@torch.inference_mode()
def test_logprobs_and_scores_agree_with_a_plain_forward_pass(
    models, architecture, settings, device
):
    policy, verifier = models(architecture)
    solver = Solver(policy, verifier, device=device, **SMALL, **settings)
    done = trees(solver, QUESTIONS[::7])
    assert {isinstance(r, CachedRunner) for r in solver.engine.runners} == {
        settings.get("cache", True)
    }

    plain_policy, plain_verifier = load_model(policy), Verifier.load(verifier)
    nodes = [node for one in done for node in one.tree.nodes[1:]]
    assert max(node.depth for node in nodes) >= 3
    for node in nodes:
        ids = torch.tensor([node.tokens()])
        logprobs = plain_policy(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert node.step.logprob == pytest.approx(
            logprobs[-len(node.step.tokens) :].sum().item(), abs=1e-4
        )
        assert node.score.mean == pytest.approx(plain_verifier(ids)[0][0, -1].item(), abs=1e-4)
    if "cache_mb" in settings:  # the budget really did force evictions, and really held
        needed = len(prefixes(node.tokens() for node in nodes))
        assert sum(one.forwarded[1] for one in done) > needed
        for runner in solver.engine.runners:
            assert runner.trie.capacity * runner.slot_bytes <= TIGHT_MB * 2**20 / 2


@pytest.mark.parametrize("method", METHODS)
def test_no_prefix_is_computed_twice(models, method):
    solver = Solver(*models(), method=method, n=2, rounds=8, batch=3, **SMALL, **COUNTABLE)
    policy_saw, verifier_saw = map(count_forwarded, solver.engine.runners)
    done = trees(solver, QUESTIONS[:6])

    nodes = [node for one in done for node in one.tree.nodes]
    sampled_after = prefixes(node.tokens()[:-1] for node in nodes if node.parent)
    scored = prefixes(node.tokens() for node in nodes if node.score)
    assert sum(policy_saw) == len(sampled_after) == sum(one.forwarded[0] for one in done)
    assert sum(verifier_saw) == len(scored) == sum(one.forwarded[1] for one in done)


def test_problems_share_forward_passes(models):
    def passes(batch):
        solver = Solver(*models(), method="mcts-alpha", batch=batch, **SMALL, **COUNTABLE)
        seen = count_forwarded(solver.engine.policy.runner)
        solver.solve_many(QUESTIONS[:16])
        return len(seen)

    assert passes(16) < passes(1) / 4


def test_scores_wait_for_company_and_stay_the_same(models, monkeypatch):
    def run():
        solver = Solver(*models(), method="best-first", batch=16, budget=200, **SMALL)
        seen = count_forwarded(solver.engine.runners[1])
        results = solver.solve_many(QUESTIONS[:16])
        return len(seen), [[c.solution for c in result.candidates] for result in results]

    passes, solutions = run()
    monkeypatch.setattr("branchwise.engine.scheduler.HELD_SHARE", 0)
    passes_unheld, solutions_unheld = run()
    assert passes < passes_unheld
    assert solutions == solutions_unheld


@pytest.mark.parametrize("settings", [{}, {"cache_mb": TIGHT_MB}, {"method": "sample"}], ids=str)
def test_draws_that_advance_in_halves_are_the_same(models, monkeypatch, settings):
    def solved(least):
        monkeypatch.setattr(local, "LEAST_HALVED", dict.fromkeys(DEVICES, least))
        solver = Solver(*models(), n=5, **SMALL, **settings)
        next(dropped := solver.as_completed(QUESTIONS[:8]))
        dropped.close()
        assert not solver.engine.policy.busy
        policy, halved = solver.engine.policy, []
        step = policy.step
        policy.step = lambda: halved.append(bool(policy._begun.rows)) or step()
        results = solver.solve_many(QUESTIONS[:8])
        return [[one.solution for one in result.candidates] for result in results], any(halved)

    (whole, never), (in_halves, sometimes) = solved(10**9), solved(2 if settings else 9)
    assert whole == in_halves and sometimes and not never


def test_a_sweep_keeps_exactly_the_wanted_prefixes():
    rng, trie = random.Random(0), TokenTrie()
    trie.grow(10**5)
    sequences = [[]]
    for _ in range(60):
        start = rng.choice(sequences)[: rng.randrange(300)]
        sequences.append(start + rng.choices(range(3), k=rng.randrange(1, 150)))
        cursor = Cursor(sequences[-1], Meter())
        trie.insert(cursor, trie.follow(cursor))
    wanted = rng.sample(sequences[1:], 20) * 2
    assert trie.sweep(wanted, 10**5) == 40 and trie.used == len(prefixes(wanted))
    assert not any(trie.follow(Cursor(one, Meter())) for one in wanted)


def test_a_solution_does_not_depend_on_batch_neighbours_or_cache(models):
    def solutions(questions, **settings):
        results = Solver(*models(), **SMALL, **settings).solve_many(questions)
        return {r.question: [c.solution for c in r.candidates] for r in results}

    together = solutions(QUESTIONS, batch=64)
    assert len({str(found) for found in together.values()}) > 50
    alone = solutions(QUESTIONS[::-1], batch=1)
    assert sum(alone[question] == together[question] for question in QUESTIONS) >= 98
    for settings in ({"cache": False}, {"cache_mb": TIGHT_MB}):
        assert solutions(QUESTIONS[:10], **settings).items() <= together.items()
    assert not solutions(QUESTIONS[:10], seed=1).items() <= together.items()


def test_a_budget_below_one_sequence_still_finishes(models):
    starved = Solver(*models(), cache_mb=1e-6, **SMALL).solve(QUESTIONS[0])
    usual = Solver(*models(), **SMALL).solve(QUESTIONS[0])
    assert [c.solution for c in starved.candidates] == [c.solution for c in usual.candidates]


def test_ended_problems_free_their_slots_before_the_pool_grows(models, monkeypatch):
    monkeypatch.setattr("branchwise.engine.cache.FIRST_POOL_BYTES", 1)
    solver = Solver(*models(), batch=1, **SMALL)
    forwarded = sum(result.tokens.verifier_forward for result in solver.solve_many(QUESTIONS[:40]))
    assert solver.engine.runners[1].trie.capacity < forwarded / 8


@given(
    st.lists(
        st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=20), min_size=1, max_size=30),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([1, 20_000, 1 << 22]),
)
def test_any_forest_of_sequences_gets_its_own_hidden_states(models, calls, budget):
    plain = load_model(models("mistral")[0], with_lm_head=False)
    runner = CachedRunner(load_model(models("mistral")[0], with_lm_head=False), budget)
    with torch.inference_mode():
        for sequences in calls:
            hidden = runner.hidden([Cursor(tokens, Meter()) for tokens in sequences])[:, 0]
            expected = [plain(torch.tensor([t])).last_hidden_state[0, -1] for t in sequences]
            torch.testing.assert_close(hidden, torch.stack(expected), atol=1e-4, rtol=0)


def test_greedy_matches_transformers_generate(models):
    solver = Solver(models()[0], method="greedy", max_tokens=12)
    (done,) = trees(solver, QUESTIONS[:1])
    prompt = torch.tensor([done.tree.root.tokens()])
    expected = load_model(models()[0]).generate(prompt, do_sample=False, max_new_tokens=12)
    assert done.output[0].tokens() == expected[0].tolist()


@torch.inference_mode()
def test_token_nodes_are_the_top_tokens_with_their_probabilities(models):
    (done,) = trees(Solver(*models(), node="token", width=4, beam=1, max_tokens=3), QUESTIONS[:1])
    root = done.tree.root
    top = load_model(models()[0])(torch.tensor([root.tokens()])).logits[0, -1].softmax(-1).topk(4)
    assert [child.step.tokens[0] for child in root.children] == top.indices.tolist()
    assert [c.prior for c in root.children] == pytest.approx(
        (top.values / top.values.sum()).tolist(), abs=1e-4
    )


def test_fixed_size_nodes_run_across_separators(models):
    (done,) = trees(Solver(*models(), node=5, width=6, max_tokens=20), QUESTIONS[:1])
    steps = [node.step for node in done.tree.nodes[1:] if not node.finished]
    assert {len(step.tokens) for step in steps} == {5}
    assert any("\n" in step.text.strip() for step in steps)


def test_an_overlong_step_continues_below_itself(models):
    (done,) = trees(Solver(*models(), step_tokens=2, width=4, depth=2), QUESTIONS[:1])
    cut = [node for node in done.tree.nodes[1:] if not node.step.closed and node.children]
    assert cut and all(node.steps == node.parent.steps for node in cut)


@pytest.mark.parametrize("cache", [True, False])
@torch.inference_mode()
def test_likelihoods_agree_with_a_plain_forward_pass(models, cache):
    pairs = [([5, 6, 7], [8, 9]), ([5], [6, 7, 1]), ([5, 6], [2, 2]), ([9], [9])]

    def work(*_):
        return (yield Likelihood(pairs))

    (done,) = Solver(models()[0], cache=cache).run([Problem("any")], work)
    for (prefix, rest), logprobs in zip(pairs, done.output, strict=True):
        logits = load_model(models()[0])(torch.tensor([prefix + rest])).logits[0, len(prefix) - 1 :]
        assert logprobs == pytest.approx(
            logits.log_softmax(-1)[range(len(rest)), rest].tolist(), abs=1e-4
        )


@torch.inference_mode()
def test_the_prompted_verifier_is_the_probability_of_yes(models):
    solver = Solver(models()[0], "prompted", **SMALL)
    (done,) = trees(solver, QUESTIONS[:1])
    node, words = done.tree.root.children[0], tokenizer()
    asked = node.tokens() + words.encode(solver.engine.verifier.QUESTION)
    chances = load_model(models()[0])(torch.tensor([asked])).logits[0, -1].softmax(-1)
    spelled = [words.decode([token]).strip().lower() for token in range(len(words))]
    yes, no = (
        sum(c for c, s in zip(chances, spelled, strict=True) if s == w) for w in ("yes", "no")
    )
    assert not node.finished
    assert node.value == pytest.approx(float(yes / (yes + no)), abs=1e-4)


def test_an_ensemble_keeps_its_members_mean_and_spread(models, tmp_path):
    policy, first = models()
    second = make_verifier(tmp_path, policy, 1, score_range=(-1, 1), uncertainty=Uncertainty())
    (done,) = trees(Solver(policy, [first, second], select="ucb", **SMALL), QUESTIONS[:1])
    node = done.tree.nodes[1]
    with torch.inference_mode():
        a = Verifier.load(first)(torch.tensor([node.tokens()]))[0][0, -1].item()
        b, own = (part[0, -1] for part in Verifier.load(second)(torch.tensor([node.tokens()])))
    b, own = (b.item() + 1) / 2, own.norm().item() / 2  # on the first member's scale
    assert node.score.mean == pytest.approx((a + b) / 2, abs=1e-4)
    assert np.sum(node.score.spread**2) == pytest.approx(np.var([a, b]) + own**2 / 2, abs=1e-4)


def test_finished_paths_go_to_the_outcome_model(models, tmp_path):
    policy, value = models()
    outcome = make_verifier(tmp_path, policy, seed=1, kind="outcome")
    done = trees(Solver(policy, value, outcome_verifier=outcome, **SMALL), QUESTIONS[:3])
    nodes = [node for one in done for node in one.tree.nodes[1:]]
    assert {node.finished for node in nodes} == {True, False}
    scorers = {True: Verifier.load(outcome), False: Verifier.load(value)}
    for node in nodes:
        expected = scorers[node.finished](torch.tensor([node.tokens()]))[0][0, -1].item()
        assert node.score.mean == pytest.approx(expected, abs=1e-4)


def test_a_long_path_is_walked_in_strides_and_no_freed_slot_is_found():
    trie, tokens = TokenTrie(), [*range(300)]
    trie.grow(600)
    trie.follow(first := Cursor(tokens, Meter()))
    trie.insert(first, 300)
    for _ in range(2):
        assert trie.follow(later := Cursor([*tokens[:200], 7], Meter())) == 1
        assert later.slots == first.slots[:200] and len(trie._strides) == 3
    trie.sweep([tokens[:70]], 600)
    assert trie.follow(Cursor(tokens, Meter())) == 230


def test_problems_wait_when_a_verifiers_cache_is_full(models, monkeypatch):
    def run():
        solver = Solver(*models(), cache_mb=0.3, **SMALL)
        results = solver.solve_many(QUESTIONS[::3])
        return sum(r.tokens.verifier_forward for r in results), [r.solution for r in results]

    forwarded, solutions = run()
    monkeypatch.setattr(CachedRunner, "crowded", property(lambda _: False, lambda *_: None), False)
    forwarded_unlimited, same = run()
    assert forwarded < 0.9 * forwarded_unlimited and solutions == same


def test_the_context_window_ends_one_problem_and_not_the_run(models):
    solver = Solver(*models("gpt2"), method="sample", n=8, temperature=50)
    too_long, tight, usual = solver.solve_many(["z" * 300, "z" * 245, QUESTIONS[0]])
    assert (too_long.status, too_long.tokens.sampled) == ("too_long", 0)
    assert 0 < tight.tokens.sampled <= 8 * 11 < usual.tokens.sampled


def test_a_solver_works_again_after_an_abandoned_run(models):
    solver = Solver(*models(), **SMALL)
    expected = [c.solution for c in solver.solve(QUESTIONS[5]).candidates]
    run = solver.as_completed(QUESTIONS[:10])
    next(run)
    run.close()
    assert [c.solution for c in solver.solve(QUESTIONS[5]).candidates] == expected


def test_a_mismatched_verifier_is_caught_on_loading(models, tmp_path, capsys):
    policy, verifier = models()
    with pytest.raises(InputError, match="another tokenizer"):
        Solver(policy, make_verifier(tmp_path, policy, vocabulary="other")).load()
    with pytest.raises(InputError, match="steps that end in"):
        Solver(policy, verifier, task={"separator": "\n\n"}).load()
    with pytest.raises(InputError, match="not a verifier"):
        Solver(policy, policy)
    Solver(models("qwen3")[0], verifier, task={"prompt": "{question}"}).load()
    warnings = capsys.readouterr().err
    assert "another policy" in warnings and "another prompt" in warnings


def test_a_dropped_solver_frees_its_cache_at_once(models):
    gc.disable()
    try:
        (solver := Solver(*models(), max_tokens=8)).solve(QUESTIONS[0])
        runners = [*map(weakref.ref, solver.engine.runners)]
        del solver
        assert [runner() for runner in runners] == [None, None]
    finally:
        gc.enable()
