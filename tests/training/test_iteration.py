"""Collecting, PPO, GRPO and reward models."""

from statistics import fmean

import pytest
import torch
from tiny import QUESTIONS, tokenizer

from branchwise import InputError, Problem, Solver
from branchwise.data.collect import best_solutions, collect
from branchwise.data.outcomes import Outcomes
from branchwise.data.preferences import read_preferences
from branchwise.data.settings import CollectSettings, RewardSettings
from branchwise.models.loading import load_model
from branchwise.tasks.cells import Columns
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import load_task
from branchwise.tasks.task import Verdict
from branchwise.training import loop
from branchwise.training.ppo import Ppo, advantages, clipped_loss
from branchwise.training.settings import BaselineSettings, RewardModelSettings, VerifierSettings
from branchwise.training.targets import training_rows
from branchwise.verifiers.model import Verifier

PROBLEMS = [Problem(question, "1") for question in QUESTIONS[:8]]
ONLINE = {"problems": 4, "samples": 8, "learning_rate": 1e-2, "kl": 0.001}


def test_advantages_match_a_case_worked_out_on_paper():
    rewards = torch.tensor([[0.0, -0.1, 1.0], [0.0, 1.0, 0.0]])
    values = torch.tensor([[0.5, 0.4, 0.8], [0.2, 0.6, 0.0]])
    # Errors r + .9 V' − V: −.14, .22, .2; and .34, .4. Each advantage adds .9 × .5 of the next.
    expected = [[-0.14 + 0.45 * 0.31, 0.22 + 0.45 * 0.2, 0.2], [0.34 + 0.45 * 0.4, 0.4, 0]]
    torch.testing.assert_close(advantages(rewards, values, 0.9, 0.5), torch.tensor(expected))


def test_the_clipped_loss_matches_a_case_worked_out_on_paper():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss = clipped_loss(logprobs, torch.zeros(5), torch.tensor([2.0, -2, 2, -2, 1]), 0.2)
    assert loss.item() == pytest.approx(-(1.2 * 2 - 1.5 * 2 + 0.5 * 2 - 0.8 * 2 + 1.1) / 5)
    loss.backward()  # a ratio that has gone far enough in the good direction has no gradient
    assert logprobs.grad.tolist() == pytest.approx([0, 3 / 5, -1 / 5, 0, -1.1 / 5])


def says_two(rollouts):
    return [float("2" in row["solution"]) if n % 29 else None for n, row in enumerate(rollouts)]


def ppo(models, tokens):
    policy, verifier = models()
    settings = BaselineSettings(method="ppo", tokens=tokens, **ONLINE)
    return Ppo(Solver(policy, max_tokens=3), Verifier.load(verifier), settings)


def assert_learned(curve, tokens):
    rewards = [point["reward"] for point in curve]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3
    assert tokens * 0.8 < curve[-1]["sampled"] < tokens * 1.2


def test_ppo_raises_the_reward(models, tmp_path):
    assert_learned(ppo(models, 2000).train(PROBLEMS, says_two, tmp_path), 2000)


def test_the_kl_penalty_is_paid_at_each_chosen_token_and_the_outcome_at_the_last(models):
    learner = ppo(models, 1)
    learner.settings = learner.settings.model_copy(update={"kl": 0.5, "gae_lambda": 1})
    learner.policy.lm_head.weight.data *= 1.1
    rollouts = [{"ids": [5, 6, 7, 8], "length": 2}, {"ids": [5, 9], "length": 1}]
    found = learner._experience(rollouts, [1.0, 0.25])
    assert found.acts.tolist() == [[False, True, True], [True, False, False]]
    penalty = 0.5 * (found.logprobs - learner._logprobs(learner.reference, found.ids))
    expected = [1 - penalty[0, 1:].sum(), 1 - penalty[0, 2], 0.25 - penalty[1, 0]]
    torch.testing.assert_close(found.returns[found.acts], torch.stack(expected))


def test_interrupted_ppo_resumes_to_the_same_weights(models, tmp_path, monkeypatch):
    curve = (unbroken := ppo(models, 400)).train(PROBLEMS, says_two, tmp_path)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    labellers = iter([says_two] * 2)
    with pytest.raises(StopIteration):
        ppo(models, 400).train(PROBLEMS, lambda rows: next(labellers)(rows), tmp_path)
    calls = []
    (resumed := ppo(models, 400)).train(
        PROBLEMS, lambda r: calls.append(1) or says_two(r), tmp_path
    )
    torch.testing.assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict())
    assert len(calls) == len(curve) - 2


def test_grpo_raises_the_reward(models, tmp_path):
    from branchwise.training.grpo import train_grpo

    settings = BaselineSettings(method="grpo", tokens=2500, **ONLINE)
    sampling, codec = Solver(models()[0], max_tokens=3).settings, Codec(StepFormat(), tokenizer())
    model = load_model(models()[0])
    curve = train_grpo(model, codec, PROBLEMS, says_two, sampling, settings, 3, 0, tmp_path)
    assert_learned(curve, 2500)


def test_collecting_gives_distinct_finished_paths_and_their_cost(models, tmp_path):
    solver = Solver(*models(), method="mcts-alpha", n=3, step_tokens=6, max_tokens=24)
    rows, sampled = collect(solver, PROBLEMS, CollectSettings(), tmp_path / "all")
    returned, _ = collect(solver, PROBLEMS, CollectSettings(paths="returned"), tmp_path / "own")
    assert sampled == sum(result.tokens.sampled for result in solver.solve_many(PROBLEMS))
    assert len({(row["question"], *row["tokens"]) for row in rows}) == len(rows) > len(returned) > 0
    assert all(row["finished"] and row["step_ends"][-1] == len(row["tokens"]) for row in rows)


def test_the_solutions_kept_are_right_distinct_capped_and_the_newest():
    found = [("a", 1, 1), ("b", 1, 2), ("b", 1, 2), ("c", 0, 3), ("d", 1, 3)]
    rows = [{"question": "q", "solution": s, "label": y, "round": r} for s, y, r in found]
    assert best_solutions(rows, 2, True, 0) == [Problem("q", solutions=("d", "b"))]
    rewarded = [row | {"reward": -at} for at, row in enumerate(rows)]
    assert best_solutions(rewarded, 3, False, 0)[0].solutions == ("a", "b", "c")


def test_hard_problems_get_more_solutions_and_repeat_the_few_that_they_have():
    found = {"easy": "ab", "even": "ab--", "hard": "a---", "hopeless": "--"}  # "-" is a wrong path
    rows = [
        {"question": question, "solution": one, "label": float(one != "-"), "round": -at}
        for question, paths in found.items()
        for at, one in enumerate(paths)
    ]
    kept = {p.question: "".join(p.solutions) for p in best_solutions(rows, 4, True, 0, True)}
    assert kept == {"easy": "a", "even": "ab", "hard": "aaa"}


def test_collecting_ends_with_enough_right_solutions_and_counts_earlier_ones(models, tmp_path):
    search = {"method": "sample", "n": 30, "wave": 1}
    task = load_task("custom")
    task.grade = lambda _, texts: [Verdict(None, float("2" in (text or ""))) for text in texts]
    solver = Solver(models()[0], task=task, max_tokens=4, finish_at_limit=True, **search)
    every, cost = collect(solver, PROBLEMS, CollectSettings(), tmp_path / "all")
    earlier = [
        {"question": PROBLEMS[at].question, "solution": solution, "label": label}
        for at, solution, label in [(0, "a", 1), (0, "b", 1), (1, "a", 1), (1, "a", 1), (1, "b", 0)]
    ]
    rows, sampled = collect(solver, PROBLEMS, CollectSettings(enough=2), tmp_path / "few", earlier)
    assert 0 < sampled < cost
    for problem, lacking in zip(PROBLEMS, [0, 1, 2, 2, 2, 2, 2, 2], strict=True):
        expected = []
        for row in (row for row in every if row["question"] == problem.question):
            if len({one["solution"] for one in expected if "2" in one["solution"]}) < lacking:
                expected.append(row)
        assert [row for row in rows if row["question"] == problem.question] == expected


def test_pure_data_is_the_last_checkpoints_and_that_of_later_rounds():
    import random

    rows = [{"question": "q", "split": "train", "checkpoint": c} for c in (1, 2, 2, None)]
    chosen = training_rows(rows, VerifierSettings(last_checkpoint=True), random.Random(0))
    assert sorted(row["checkpoint"] or 0 for row in chosen) == [0, 2, 2]


def test_instructions_and_preferences_are_read_without_held_out_prompts(tmp_path):
    task, path = load_task("alignment"), tmp_path / "pairs.csv"
    lines = [
        "Instruction,Input,Output,Chosen,Rejected",
        "Add,1 2,3,3!,no",
        "Hi,,a,b,c",
        "Go,,a,b,b",
    ]
    path.write_text("\n".join(lines))
    assert next(read_problems(path, task))[1] == Problem("Add\n1 2", None, "1", ("3",))
    assert [*read_preferences(path, task, Columns(), lambda q: q.lower() == "hi")] == [
        ("Add\n1 2", "3!", "no")
    ]
    path.write_text("prompt,chosen\nHi,a")
    with pytest.raises(InputError, match="line 2: expected text under both chosen and rejected"):
        list(read_preferences(path, task, Columns(), lambda _: False))


def test_a_reward_model_learns_the_preference_and_labels_rollouts(models, tmp_path):
    from tiny import make_policy

    from branchwise.training.reward import train_reward_model

    start = str(make_policy(tmp_path / "start", talkative=False))
    settings = RewardModelSettings(model=start, file="any", steps=30, learning_rate=5e-3)
    pairs = [(question, "yes", "no") for question in QUESTIONS]
    figures = train_reward_model(pairs, settings, 0, tmp_path / "reward", tmp_path / "scratch")
    assert (figures["accuracy"], figures["held_out_pairs"]) == (1, 10)

    reward = RewardSettings(model=str(tmp_path / "reward"), range=(-20, 20))
    rollouts = [{"question": QUESTIONS[0], "solution": reply} for reply in ("yes", "no")]
    good, bad = Outcomes(load_task("alignment"), reward, []).of(rollouts)
    assert good["reward"] > bad["reward"] + 1
    assert good["label"] == pytest.approx(0.5 + good["reward"] / 40)
