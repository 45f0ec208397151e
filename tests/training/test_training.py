"""Value targets, the uncertainty head, and training on real tiny models."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tiny import QUESTIONS, make_policy, tokenizer

from branchwise import Problem, Solver
from branchwise.models.cards import Uncertainty
from branchwise.models.loading import load_model
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.registry import TaskSettings, describe
from branchwise.training import flat, loop, packing, sft
from branchwise.training.batches import ByLength
from branchwise.training.examples import IGNORED, imitation_examples
from branchwise.training.optimisers import Muon
from branchwise.training.packing import collate_packed, packing_pays
from branchwise.training.settings import HeadSettings, Lora, SftSettings, VerifierSettings
from branchwise.training.sft import fine_tune
from branchwise.training.targets import ValueExamples, collate, lambda_returns
from branchwise.training.verifier import fit, new_verifier, score_rollouts, values_at, with_new_head
from branchwise.verifiers.heads import ValueHead, value_loss
from branchwise.verifiers.model import Verifier

TASK = describe(TaskSettings())
QUICK = {"steps": 40, "batch_size": 8, "learning_rate": 5e-3, "precision": "float32"}


@pytest.fixture(scope="module")
def codec():
    return Codec(StepFormat(), tokenizer())


@pytest.fixture(scope="module")
def rollouts(codec):
    """The first step gives the outcome away."""
    rows = []
    for question in QUESTIONS[:16]:
        for word, label in (("yes", 1.0), ("no", 0.0)):
            first, last = codec.steps([f"{word}\n", "it is 19."])
            rows.append(
                {"question": question, "split": "train", "tokens": [*first, *last], "label": label}
                | {"step_ends": [len(first), len(first + last)], "step_labels": [1 - label, label]}
            )
    return rows


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    return make_policy(tmp_path_factory.mktemp("blank"), talkative=False)


@pytest.fixture
def trained(blank, codec, rollouts, tmp_path):
    def trained(**settings):
        settings = VerifierSettings(**QUICK | settings)
        verifier = new_verifier(blank, blank, codec, TASK, settings, 0)
        fit(verifier, rollouts, codec, settings, 0, tmp_path / "scratch")
        return verifier

    return trained


@pytest.mark.parametrize(
    ("td_lambda", "expected"),
    [
        (0, [0.4, 0.7, 1, 1]),  # the next value; the last step's is the outcome itself
        (0.8, [0.2 * 0.4 + 0.2 * 0.8 * 0.7 + 0.8**2 * 1, 0.2 * 0.7 + 0.8 * 1, 1, 1]),
        (1, [1, 1, 1, 1]),
    ],
)
def test_lambda_returns(td_lambda, expected):
    returns = lambda_returns(torch.tensor([[0.5, 0.4, 0.7, 0.9]]), torch.ones(1), td_lambda)
    assert returns[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "offsets", "targets"),
    [
        ("value", [0, 2, 3], [1, 1, 1]),
        ("token", [0, 1, 2, 3], [1, 1, 1, 1]),
        ("outcome", [3], [1]),
        ("process", [2, 3], [-0.5, 1]),
    ],
)
def test_each_kind_of_verifier_has_its_targets_at_its_own_tokens(
    models, codec, kind, offsets, targets
):
    row = {
        "question": "q",
        "tokens": [7, 8, 9],
        "step_ends": [2, 3],
        "label": 1,
        "step_labels": [0.25, 1],
    }
    card = Verifier.load(models()[1]).card.model_copy(update={"kind": kind, "score_range": (-1, 1)})
    (example,) = ValueExamples([row], codec, card)
    last_of_prompt = len(codec.prompt("q")) - 1
    assert example["positions"] == [last_of_prompt + offset for offset in offsets]
    assert example["targets"] == targets


def test_padding_keeps_every_finished_solution_in_the_last_column():
    batch = collate(
        [
            {"input_ids": [5, 6], "positions": [1], "targets": [0.5]},
            {"input_ids": [5, 6, 7], "positions": [0, 2], "targets": [1.0, 1.0]},
        ]
    )
    assert batch["positions"].tolist() == [[-1, 1], [0, 2]]
    assert batch["targets"][:, -1].tolist() == [0.5, 1]


@pytest.fixture
def head():
    torch.manual_seed(0)
    head = ValueHead(6, Uncertainty(components=3, u=0.7, p0=1.3))
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    return head


def test_a_zero_index_gives_the_plain_value(head):
    plain, hidden = ValueHead(6), torch.randn(4, 6)
    plain.mean = head.mean
    mean, spread = head(hidden)
    assert torch.equal(mean + spread @ torch.zeros(3), plain(hidden)[0])


def test_the_closed_form_loss_is_the_mean_over_the_signed_one_hot_indices(head):
    hidden, target = torch.randn(4, 6), torch.rand(4)
    weights = 0.7 * head.learned + 1.3 * head.prior
    indices = torch.cat([torch.eye(3), -torch.eye(3)])
    errors = [
        (head.mean(hidden)[:, 0] + hidden @ weights @ index - target) ** 2 for index in indices
    ]
    torch.testing.assert_close(value_loss(*head(hidden), target), sum(errors) / 6)


def test_the_uncertainty_term_sends_no_gradient_into_the_backbone(head):
    hidden, target = torch.randn(4, 6, requires_grad=True), torch.rand(4)
    (whole,) = torch.autograd.grad(value_loss(*head(hidden), target).sum(), hidden)
    (plain,) = torch.autograd.grad(value_loss(head(hidden)[0], None, target).sum(), hidden)
    assert torch.equal(whole, plain) and whole.any()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"td_lambda": 0.5, "td_warmup": 10, "optimiser": "muon"},
        {"lora": {"rank": 4}, "gradient_checkpointing": True, "score_range": (-1, 1)},
        {"kind": "process", "step_labels": "any"},
        {"loss": "cross-entropy", "ranking": 1, "td_lambda": 0.8, "score_range": (-1, 1)},
        {"head_width": 16},
    ],
    ids=["monte-carlo", "td", "lora", "process", "cross-entropy", "hidden-layer"],
)
def test_a_verifier_learns_and_the_engine_scores_as_it_was_trained(
    trained, models, codec, rollouts, tmp_path, settings
):
    verifier = trained(**settings, steps=100)
    good, bad = (row["scores"] for row in score_rollouts(verifier, rollouts[:2], codec))
    assert good[1] - bad[1] > 0.3
    assert (good[0] - bad[0]) * (-1 if "kind" in settings else 1) > 0.3

    verifier.save(tmp_path / "verifier")
    solver = Solver(models()[0], tmp_path / "verifier", max_tokens=4)
    (done,) = solver.run([Problem("q")], lambda _, tree: tree.score([tree.root]))
    expected = verifier.cpu()(torch.tensor([codec.prompt("q")]))[0][0, -1].item()
    assert done.tree.root.value == pytest.approx(expected, abs=1e-4)


def fitted_on(validation, blank, codec, rollouts, scratch, **settings):
    settings = VerifierSettings(**QUICK | settings)
    verifier = new_verifier(blank, blank, codec, TASK, settings, 0)
    fit(verifier, rollouts, codec, settings, 0, scratch, validation)
    return [row["scores"][-1] for row in score_rollouts(verifier, rollouts[:2], codec)]


@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
def test_calibration_gives_the_validation_rollouts_chances(blank, codec, rollouts, tmp_path, loss):
    # On validation, the tell is right three times in four.
    validation = rollouts * 3 + [row | {"label": 1 - row["label"]} for row in rollouts]
    settings = {"loss": loss, "calibrate": True, "kind": "outcome", "steps": 100}
    chances = fitted_on(validation, blank, codec, rollouts, tmp_path, **settings)
    assert chances == pytest.approx([0.75, 0.25], abs=0.06)


def test_the_checkpoint_that_ranks_best_on_validation_is_kept(
    blank, codec, rollouts, tmp_path, monkeypatch
):
    def scores_if(*qualities):  # of the last checkpoint, and then of the first
        found = iter(qualities)
        monkeypatch.setattr("branchwise.training.verifier.ranking_quality", lambda _: next(found))
        settings = {"steps": 20, "checkpoints": 2, "schedule": "constant"}
        return fitted_on(rollouts, blank, codec, rollouts, tmp_path / str(qualities), **settings)

    def scores_after(steps):
        return fitted_on((), blank, codec, rollouts, tmp_path, steps=steps, schedule="constant")

    assert scores_if(0.6, 0.7) == pytest.approx(scores_after(10), abs=1e-5)
    assert scores_if(0.7, 0.6) == pytest.approx(scores_after(20), abs=1e-5)


def test_the_ranking_loss_widens_the_gap_within_a_problem(blank, codec, rollouts, tmp_path):
    def gap(ranking):
        settings = {"loss": "cross-entropy", "ranking": ranking, "steps": 25}
        right, wrong = fitted_on((), blank, codec, rollouts, tmp_path, **settings)
        return right - wrong

    assert gap(5) > gap(0) + 0.02


def test_the_frozen_prior_never_moves_and_survives_saving(trained, tmp_path):
    before = trained(uncertainty={}, steps=1, learning_rate=1e-12).head
    after = trained(uncertainty={}, weight_decay=0.1)
    assert torch.equal(before.prior, after.head.prior) and after.head.learned.abs().max() > 0.01
    after.save(tmp_path / "saved")
    assert torch.equal(Verifier.load(tmp_path / "saved").head.prior, before.prior.cpu())


def test_a_head_on_a_frozen_verifier_keeps_its_values_and_grows_sure_of_its_data(
    models, codec, rollouts, tmp_path
):
    settings, ids = (
        HeadSettings(verifier="any", **QUICK),
        torch.tensor([codec.prompt(QUESTIONS[0])]),
    )
    verifier = with_new_head(models()[1], settings, 0)
    unsure = verifier(ids)[1][0, -1].norm()
    fit(verifier, rollouts, codec, settings, 0, tmp_path)
    mean, spread = verifier.cpu().eval()(ids)
    assert torch.equal(mean, Verifier.load(models()[1])(ids)[0])
    assert spread[0, -1].norm() < unsure / 2


def test_random_tokens_leave_nothing_of_the_text(trained, rollouts, monkeypatch):
    noisy = trained(random_tokens=True, steps=3).state_dict()
    for row in rollouts:
        monkeypatch.setitem(row, "tokens", row["tokens"][::-1])
    torch.testing.assert_close(trained(random_tokens=True, steps=3).state_dict(), noisy)


@pytest.mark.parametrize(("optimiser", "damaged"), [("adamw", False), ("muon", True)])
def test_interrupted_training_resumes_to_the_same_weights(
    trained, monkeypatch, capsys, optimiser, damaged, tmp_path
):
    unbroken = trained(steps=8, optimiser=optimiser).state_dict()
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def interrupt(self, args, state, control, **_):
            self.interval = -1  # however long saving takes
            if state.global_step == 3:
                raise KeyboardInterrupt

        patch.setattr(loop._Resumable, "on_step_begin", interrupt)
        trained(steps=8, optimiser=optimiser)
    if damaged:
        (tmp_path / "scratch/checkpoint-3/optimizer.pt").write_bytes(b"PK")
    torch.testing.assert_close(trained(steps=8, optimiser=optimiser).state_dict(), unbroken)
    said = capsys.readouterr().err
    assert f"resuming after step {2 if damaged else 3}" in said
    assert ("checkpoint-3/optimizer.pt is damaged" in said) == damaged


def test_only_the_solution_is_imitated(codec):
    (example,) = imitation_examples([Problem("q", solutions=("yes\nno",))], codec, 99)
    solution = [*tokenizer().encode("yes\nno"), codec.end]
    assert example["input_ids"] == codec.prompt("q") + solution
    assert example["labels"] == [IGNORED] * len(codec.prompt("q")) + solution


@pytest.mark.parametrize("lora", [None, {"rank": 8}], ids=["full", "lora"])
def test_sft_teaches_the_policy_and_keeps_checkpoints(models, tmp_path, lora):
    problems = [Problem(question, "19", solutions=("The answer is 19.",)) for question in QUESTIONS]
    settings = SftSettings(**QUICK | {"steps": 60, "learning_rate": 2e-2, "lora": lora})
    folders = [tmp_path / name for name in ("policy", "checkpoints", "scratch")]
    curve = fine_tune(models()[0], problems, [], TASK, settings, 0, *folders)
    assert curve[-1]["loss"] < curve[0]["loss"] - 0.3
    assert sorted(folder.name for folder in folders[1].iterdir()) == ["20", "40"]
    assert (folders[0] / "adapter_config.json").exists() == bool(lora)
    before, after = (
        load_model(m).model.layers[0].mlp.up_proj.weight for m in (models()[0], folders[0])
    )
    assert not torch.equal(before, after)
    backbone = load_model(folders[0], with_lm_head=False)  # as a verifier starts from it
    assert torch.equal(backbone.layers[0].mlp.up_proj.weight, after)


@pytest.mark.parametrize(
    "architecture, lora", [("llama", None), ("llama", {"rank": 4}), ("qwen3", None), ("gpt2", None)]
)
def test_sft_learns_the_same_when_it_forwards_the_prompts_opening_once(
    models, tmp_path, monkeypatch, architecture, lora
):
    base = tmp_path / "base"
    shutil.copytree(models(architecture)[0], base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {k: 0.0 for k in config if "pdrop" in k}))
    problems = [Problem(f"{QUESTIONS[0]} {one}", solutions=("19\nyes",)) for one in QUESTIONS[:6]]
    settings = SftSettings(steps=4, learning_rate=1e-2, lora=lora, precision="float32", warmup=0)
    monkeypatch.setattr(sft, "can_flatten", lambda _: False)
    shared, real = [], sft.opening_with
    monkeypatch.setattr(sft, "opening_with", lambda *given: shared.append(1) or real(*given))
    losses = []
    for least in (2, 1000):
        monkeypatch.setattr(packing, "LEAST_OPENING", least)
        folders = tmp_path / f"policy-{least}", None, tmp_path / f"scratch-{least}"
        curve = fine_tune(base, problems, [], TASK, settings, 0, *folders)
        losses.append([point["loss"] for point in curve])
    assert shared == [1] and losses[0][-1] < losses[0][0]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_an_adapter_on_the_top_layers_leaves_the_others_alone(models, tmp_path, architecture):
    base = models(architecture)[0]
    adapted = loop.with_lora(load_model(base), Lora(top_layers=1), base, "CAUSAL_LM")
    for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
        torch.nn.init.normal_(weight, std=0.05)
    adapted.save_pretrained(tmp_path)
    before, after = (load_model(one).state_dict() for one in (base, tmp_path))
    changed = {name.split(".")[2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {str(adapted.config.num_hidden_layers - 1)} != {"0"}


@pytest.mark.filterwarnings("error:.*config file")  # PEFT's sign that it tried the Hub
def test_an_adapter_on_an_adapter_is_saved_offline_and_loads(models, codec, tmp_path):
    base, policy = models()[0], tmp_path / "policy"
    loop.with_lora(load_model(base), Lora(), base, "CAUSAL_LM").save_pretrained(policy)
    verifier = new_verifier(policy, policy, codec, TASK, VerifierSettings(lora={}), 0)
    for weight in filter(lambda weight: weight.requires_grad, verifier.parameters()):
        torch.nn.init.normal_(weight, std=0.05)
    verifier.save(tmp_path / "verifier")
    ids = torch.tensor([codec.prompt("q")])
    torch.testing.assert_close(Verifier.load(tmp_path / "verifier")(ids)[0], verifier(ids)[0])


def test_without_worked_solutions_the_policy_is_the_base_model(models, tmp_path):
    folders = [tmp_path / name for name in ("policy", "checkpoints", "scratch")]
    assert fine_tune(models()[0], [Problem("q", "1")], [], TASK, SftSettings(), 0, *folders) == []
    weights = [(folder / "model.safetensors").read_bytes() for folder in (models()[0], folders[0])]
    assert weights[0] == weights[1]


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_agrees_with_torchs_own(shape):
    torch.manual_seed(0)
    start = torch.randn(2, *shape)
    ours, theirs = ([torch.nn.Parameter(one.clone()) for one in start] for _ in range(2))
    rates = {"lr": 0.1, "weight_decay": 0.05}
    optimisers = [
        Muon([{"params": ours} | rates]),
        torch.optim.Muon(theirs, adjust_lr_fn="match_rms_adamw", **rates),
    ]
    for gradients in torch.randn(4, 2, *shape):
        for weights, optimiser in zip([ours, theirs], optimisers, strict=True):
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient.clone()
            optimiser.step()
    ours, theirs = torch.stack(ours), torch.stack(theirs)
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # bfloat16's rounding


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_rollouts_that_share_a_row_have_the_values_that_they_have_alone(
    models, codec, rollouts, architecture, attention
):
    verifier = Verifier.load(models(architecture)[1])
    verifier.backbone.set_attn_implementation(attention)
    examples = ValueExamples([*rollouts[:3], *rollouts[:2], *rollouts[:2]], codec, verifier.card)
    packed, plain = collate_packed(examples), collate(examples)
    assert packing_pays(examples, verifier.backbone) and len(packed["input_ids"]) == 3
    torch.testing.assert_close(*(values_at(verifier, batch)[0] for batch in (packed, plain)))
    assert not packing_pays(examples, Verifier.load(models("mistral")[1]).backbone)


def test_batches_by_length_hold_each_example_once_and_need_little_padding():
    lengths = [1 + number % 50 for number in range(203)]
    sampler = ByLength(lengths, [[index] for index in range(203)], 4, seed=0)
    order = list(sampler)
    padded = sum(4 * max(lengths[i] for i in order[at : at + 4]) for at in range(0, 203, 4))
    assert sorted(order) == list(range(203)) and padded < 1.15 * sum(lengths)
    sampler.set_epoch(1)
    assert list(sampler) != order


@pytest.mark.parametrize(
    "architecture, lora, accumulation",
    [("llama", {}, 1), ("llama", {"top_layers": 1}, 2), ("qwen3", {}, 1), ("smollm3", {}, 1)],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the flat pass is for a CPU")
def test_the_flat_pass_trains_the_adapter_that_trl_trains(
    models, tmp_path, monkeypatch, architecture, lora, accumulation
):
    solutions = itertools.cycle(["19\nyes", "no", "The answer is 19."])
    problems = [Problem(one, solutions=(next(solutions),)) for one in QUESTIONS[:12]]
    settings = SftSettings(
        steps=4, batch_size=3, accumulation=accumulation, lora=lora, precision="float32"
    )
    base, losses, weights = models(architecture)[0], [], []
    assert sft._can_train_flat(base, settings)
    for name in ("flat", "stock"):
        folders = tmp_path / name, None, tmp_path / f"scratch-{name}"
        losses.append(
            [p["loss"] for p in fine_tune(base, problems, [], TASK, settings, 0, *folders)]
        )
        weights.append(load_file(folders[0] / "adapter_model.safetensors"))
        monkeypatch.setattr(sft, "can_flatten", lambda _: False)
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)
    assert max(one.abs().max() for name, one in weights[0].items() if "lora_B" in name) > 1e-3


def test_gradients_through_int8_weights_point_the_same_way(models, codec, monkeypatch):
    base = models("llama")[0]
    adapted = loop.with_lora(load_model(base), Lora(), base, "CAUSAL_LM")
    problems = [Problem(one, solutions=("19\nyes",)) for one in QUESTIONS[:4]]
    batch, gradients = flat.collate_flat(imitation_examples(problems, codec, 99)), []
    monkeypatch.setattr(flat, "suits_int8", lambda _: True)
    for precision in ("float32", "auto"):
        loss = flat.FlatModel(adapted, precision).loss(batch)
        found = torch.autograd.grad(loss, [w for w in adapted.parameters() if w.requires_grad])
        gradients.append(torch.cat([one.flatten() for one in found]))
    assert 0.99 < torch.cosine_similarity(*gradients, dim=0) < 1


def test_an_adapter_learns_faster_than_whole_weights_unless_told_otherwise(models):
    model = load_model(models()[0])
    assert loop.learning_rate(model, SftSettings()) == 2e-5
    assert loop.learning_rate(model, SftSettings(lora={})) == 1e-3
    assert loop.learning_rate(model, SftSettings(lora={}, learning_rate=0.5)) == 0.5
    model.config.hidden_size = 4096
    assert loop.learning_rate(model, SftSettings(lora={})) == pytest.approx(3.3e-4, rel=0.02)
