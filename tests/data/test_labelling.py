import json
from statistics import fmean

import pytest
import torch
from servers import serving, stream_of
from tiny import QUESTIONS, make_policy, tokenizer

from branchwise import InputError, Problem, Solver
from branchwise.data.outcomes import Outcomes
from branchwise.data.pair_judge import QUESTION, judge_pairs
from branchwise.data.pairs import consistency_label, deltas, mine_pairs, read_pairs, sibling_pairs
from branchwise.data.rollouts import draw_rollouts
from branchwise.data.settings import (
    PairSettings,
    RewardSettings,
    RolloutSettings,
    StepLabelSettings,
)
from branchwise.data.step_files import import_step_labels
from branchwise.data.step_labels import label_steps
from branchwise.files import write_jsonl
from branchwise.models.loading import load_model
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.patterns import identity
from branchwise.tasks.registry import load_task
from branchwise.tasks.task import Verdict
from branchwise.training.embedder import cosine_cross_entropy, train_embedder
from branchwise.training.settings import EmbedderSettings

PROBLEMS = [Problem(question, "1", str(number)) for number, question in enumerate(QUESTIONS[:4])]


@torch.inference_mode()
def logprobs(model, prefix, continuation):
    logits = model(torch.tensor([[*prefix, *continuation]])).logits[0, len(prefix) - 1 : -1]
    return logits.log_softmax(-1)[range(len(continuation)), continuation]


def test_rollouts_come_from_every_checkpoint_without_repeats(models, tmp_path):
    policies = [make_policy(tmp_path / "early", seed=1), models()[0]]
    settings = RolloutSettings(samples=30, keep=12, sampling={"max_tokens": 2, "top_k": 5})
    rows = [*draw_rollouts(policies, PROBLEMS, "train", settings, 0, tmp_path / "scratch").rows()]
    assert len({(row["id"], *row["tokens"]) for row in rows}) == len(rows) <= 4 * 2 * 12
    assert {(row["id"], row["checkpoint"]) for row in rows} == {
        (i, c) for i in "0123" for c in (1, 2)
    }
    assert all(row["step_ends"][-1] == len(row["tokens"]) for row in rows)


def test_only_a_finished_right_answer_is_labelled_one():
    rollouts = [
        {"question": QUESTIONS[0], "solution": solution, "finished": finished}
        for solution, finished in [("#### 1.0", True), ("#### 2", True), ("#### 1", False)]
    ]
    rows = Outcomes(load_task("custom"), RewardSettings(), PROBLEMS).of(rollouts)
    assert [row["label"] for row in rows] == [1, 0, 0]


def test_step_labels_are_the_share_of_rollouts_that_end_right(models, tmp_path):
    class EndsInOne(type(load_task("custom"))):
        def judge(self, problem, answer):
            verdicts.append(bool(answer and answer.endswith("1")))
            return verdicts[-1]

    solver = Solver(models()[0], task=EndsInOne(), max_tokens=40)
    row = {"question": QUESTIONS[0], "tokens": [5, 6, 7], "step_ends": [1, 2, 3], "label": 0.0}
    for rule, combine in (("soft", fmean), ("hard", any)):
        verdicts, settings = [], StepLabelSettings(completions=40, rule=rule)
        (found,) = label_steps(solver, PROBLEMS[:1], [row], settings, tmp_path / rule)
        assert len(verdicts) == 80 and 0 < sum(verdicts) < 80
        assert found["step_labels"] == [combine(verdicts[:40]), combine(verdicts[40:]), 0]


def test_long_solutions_are_labelled_at_a_stride_or_by_bisection(tmp_path, models, monkeypatch):
    solver, asked = Solver(models()[0], max_tokens=110), []

    def grade(_, problem, leaves):  # the 37th step is the first error
        starts = [sum(not node.rollout for node in leaf.path()[1:]) for leaf in leaves]
        asked.extend(starts)
        return [Verdict(None, float(start < 37)) for start in starts]

    monkeypatch.setattr("branchwise.solver.judging.Judge.grade", grade)
    steps = [*range(1, 101)]
    row = {"question": QUESTIONS[0], "tokens": steps, "step_ends": steps, "label": 0.0}
    settings = StepLabelSettings(completions=1, rule="first-error", most_steps=100)
    (found,) = label_steps(solver, PROBLEMS[:1], [row], settings, tmp_path / "a")
    assert found["step_labels"] == [1] * 36 + [0] * 64 and len(asked) <= 7
    settings = StepLabelSettings(completions=1, most_steps=4)
    (found,) = label_steps(solver, PROBLEMS[:1], [row], settings, tmp_path / "b")
    assert found["step_ends"] == [25, 50, 75, 100] and len(found["step_labels"]) == 4


def test_existing_step_labels_are_imported_without_held_out_problems(tmp_path):
    shepherd = "What is 1+1? Step 1: It is 1+1 {}\nStep 2: So 3. {}"
    rows = [
        {"input": shepherd.format("ки", "ки"), "label": shepherd.format("+", "-")},
        {"prompt": "What is 1+1?", "completions": ["It is 1+1", "So 3."], "labels": [True, False]},
        {"prompt": "Held  Out", "completions": ["x"], "labels": [1]},
    ]
    (path := tmp_path / "steps.jsonl").write_text("\n".join(map(json.dumps, rows)))
    codec = Codec(StepFormat(), tokenizer())
    first, second = import_step_labels(path, codec, lambda q: identity(q) == "held out")
    assert first == second
    assert (first["tokens"], first["step_labels"]) == (codec.solution("It is 1+1\nSo 3."), [1, 0])

    path.write_text(json.dumps({"prompt": "q", "completions": ["a", "b"], "labels": [1]}))
    with pytest.raises(InputError, match="line 1: every step needs one label"):
        list(import_step_labels(path, codec, lambda _: False))


def test_consistency_agrees_with_direct_forward_passes(models):
    solver = Solver(models()[0], method="tree-sample", n=1, step_tokens=4, max_tokens=30)
    settings, continuations = PairSettings(continuations=2), {}

    def work(_, tree):
        yield from solver.search(tree)
        pairs = sibling_pairs(tree, 3)[:3]
        measuring = deltas(tree, pairs, settings)
        drawn = yield (request := next(measuring))
        for draw, (step,) in zip(request.draws, drawn, strict=True):
            continuations.setdefault(draw.parent, []).append(step.tokens)
        try:
            measuring.send((yield measuring.send(drawn)))
        except StopIteration as stop:
            return zip(pairs, stop.value, strict=True)

    (done,), model = solver.run(PROBLEMS[:1], work), load_model(models()[0])
    measured = list(done.output)
    assert len(measured) == 3
    for (a, b), delta in measured:
        assert a.parent is b.parent and a.step.text != b.step.text
        changes = [
            logprobs(model, a.tokens(), tokens).mean().exp()
            - logprobs(model, b.tokens(), tokens).mean().exp()
            for tokens in continuations[a] + continuations[b]
        ]
        assert delta == pytest.approx(torch.stack(changes).abs().mean().item(), abs=1e-5)


def test_pairs_between_the_thresholds_are_dropped(models, tmp_path):
    assert [consistency_label(delta, PairSettings()) for delta in (0.01, 0.05, 0.09)] == [
        1,
        None,
        0,
    ]
    solver = Solver(models()[0], method="tree-sample", n=2, step_tokens=4, max_tokens=16)
    settings = PairSettings(same_below=0.0005, different_above=0.001)
    rows = mine_pairs(solver, PROBLEMS, settings, tmp_path)
    assert {row["label"] for row in rows} == {0, 1}
    assert not any(0.0005 <= row["delta"] <= 0.001 for row in rows)


def test_a_local_judge_says_whichever_of_yes_and_no_is_likelier(tmp_path, monkeypatch):
    monkeypatch.setattr("branchwise.data.pair_judge.QUESTION", "{} {}")
    judge, pairs = (
        make_policy(tmp_path / "judge", seed=3),
        [(str(n), chr(97 + n)) for n in range(20)],
    )
    model, words = load_model(judge), tokenizer()
    expected = []
    for a, b in pairs:
        prompt = words.encode(f"{a} {b}\n")
        yes, no = (logprobs(model, prompt, words.encode(reply)).sum() for reply in ("Yes", "No"))
        expected.append(float(yes > no))
    settings = PairSettings(route="prompting", judge=str(judge))
    assert judge_pairs(pairs, settings, tmp_path / "scratch") == expected


def test_a_remote_judge_is_asked_once_a_pair_even_across_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setattr("branchwise.data.pair_judge.REQUESTS_AT_ONCE", 1)
    replies = {("a", "b"): "**Yes**, they do", ("a", "c"): "no.", ("b", "c"): "Nobody knows"}
    by_question, asked, down = {QUESTION.format(*p): r for p, r in replies.items()}, [], True

    def answer(path, body):
        if path.endswith("/models"):
            return 404, b""
        reply = by_question[json.loads(body)["messages"][0]["content"]]
        if down and asked:
            return 401, b'{"error": {"message": "bad key sk-secret"}}'
        asked.append(reply)
        return 200, stream_of([{"delta": {"content": reply}, "finish_reason": "stop"}])

    with serving(answer) as url:
        settings = PairSettings(route="prompting", judge="any", judge_url=url)
        with pytest.raises(OSError, match="status 401") as failure:
            judge_pairs([*replies], settings, tmp_path)
        down = False
        assert judge_pairs([*replies], settings, tmp_path) == [1, 0, None]
    assert asked == [*replies.values()] and "secret" not in str(failure.value)


def test_the_embedders_loss_takes_the_cosine_as_a_probability():
    cosines = torch.tensor([0.9, 0.2, -0.5], requires_grad=True)
    loss = cosine_cross_entropy(cosines[:2], torch.tensor([1.0, 0.0]))
    assert loss.item() == pytest.approx((0.10536 + 0.22314) / 2, abs=1e-3)  # −ln .9 and −ln .8
    cosine_cross_entropy(cosines, torch.ones(3)).backward()
    assert (cosines.grad < 0).all()


def test_the_labels_of_prm800k_and_processbench_end_at_the_first_error(models, tmp_path):
    def step(*ratings, chosen=None, human=None):
        rated = [{"text": f"Rated {rating}.", "rating": rating} for rating in ratings]
        return {"completions": rated, "chosen_completion": chosen, "human_completion": human}

    steps = [
        step(-1, 0, chosen=1),
        step(-1, human={"text": "Mine."}),
        step(1, -1),
        step(1, chosen=0),
    ]
    labelled = [
        {"question": {"problem": "Q?"}, "label": {"steps": steps, "finish_reason": "found_error"}},
        {"question": {"problem": "Q?"}, "label": {"steps": [], "finish_reason": "bad_problem"}},
        {"problem": "Q?", "steps": ["One.", "Two.", "Three."], "label": 1},
        {"problem": "Q?", "steps": ["One.", "Two."], "label": -1},
    ]
    write_jsonl(path := tmp_path / "steps.jsonl", labelled)
    codec = Solver(models()[0]).engine.policy.codec
    rows = [*import_step_labels(path, codec, lambda _: False)]
    assert [row["step_labels"] for row in rows] == [[1, 1, 0], [1, 0], [1, 1]]
    assert codec.text((*rows[0]["tokens"],)) == "Rated 0.\nMine.\nRated -1.\n"
    assert [row["tokens"][-1] == codec.end for row in rows] == [False, False, True]


def test_branches_go_on_from_a_step_of_an_earlier_rollout(models, tmp_path):
    def rows(branches):
        settings = RolloutSettings(samples=3, branches=branches, sampling={"max_tokens": 40})
        drawn = draw_rollouts(
            [models()[0]], PROBLEMS, "train", settings, 0, tmp_path / str(branches)
        )
        return {(row["id"], *row["tokens"]): row for row in drawn.rows()}

    plain, branched = rows(0), rows(4)
    assert plain.keys() < branched.keys()
    for key in branched.keys() - plain.keys():
        first = 1 + branched[key]["step_ends"][0]
        assert not branched[key]["draws"] and any(own[:first] == key[:first] for own in plain)


def test_labelled_pairs_are_read_however_their_labels_are_spelled(tmp_path):
    (file := tmp_path / "pairs.csv").write_text("A;B;Label\nx;y;Yes\n\nx;z;0,5\ny;z;1E+00\n")
    assert [row["label"] for row in read_pairs(file)] == [1, 0.5, 1]
    file.write_text("a,b,label\nx,y,3\n")
    with pytest.raises(InputError, match="from 0 to 1"):
        read_pairs(file)
    write_jsonl(file := tmp_path / "pairs.jsonl", [{"a": "x", "b": None, "label": 1}])
    with pytest.raises(InputError, match="nothing in the column `b`"):
        read_pairs(file)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_an_embedder_keeps_the_pooling_that_it_is_given(models, tmp_path, pooling):
    from sentence_transformers import SentenceTransformer

    pairs = [{"question": q, "a": "it is", "b": q, "label": n % 2} for n, q in enumerate(QUESTIONS)]
    settings, folder = EmbedderSettings(pairs="p", steps=1, pooling=pooling), tmp_path / "e"
    _, figures = train_embedder(str(models()[0]), pairs, settings, 0, folder, tmp_path, pairs[:3])
    one, other = SentenceTransformer(str(folder)).encode(["it is 19", "it is not"])
    assert (one == pytest.approx(other)) == (pooling == "cls") and figures["held_out_pairs"] == 3
