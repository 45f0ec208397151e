"""Public reward models: the exact text that each reads, and where its score is taken."""

import pytest
import torch
from safetensors.torch import save_file
from tiny import CONFIGS, QUESTIONS
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from branchwise import InputError, Problem, Solver
from branchwise.search.node import Step
from branchwise.training.tokenizer import train_tokenizer

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
QUESTION, STEPS = "Q?", ["one\n", "two\n"]
QWEN = "<system>Please reason step by step, and put your final answer within \\boxed{}.<end>"


@pytest.fixture
def words():
    """Not the policy's tokenizer."""
    words = train_tokenizer(["one two ки Q? ки ки"] * 3, 280, None)
    words.add_special_tokens({"additional_special_tokens": ["<extra_0>"], "bos_token": "<s>"})
    words.chat_template = TEMPLATE
    return words


def make(kind, folder, words, **more):
    torch.manual_seed(0)
    ids = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model("qwen2", initializer_range=0.3, **ids, **CONFIGS["llama"], **more)
    model = kind.from_config(config).eval()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model


def with_head(folder, words, name, head):
    """A checkpoint as its makers ship it: the backbone under `model`, and the head beside it."""
    backbone = make(AutoModel, folder, words)
    weights = torch.nn.ModuleDict({"model": backbone, name: head}).state_dict()
    save_file(weights, folder / "model.safetensors")
    return lambda ids: backbone(ids).last_hidden_state


def plus_or_minus(folder, words):
    model, signs = make(AutoModelForCausalLM, folder, words), words.convert_tokens_to_ids([*"+-"])
    return lambda ids: model(ids).logits[..., signs].softmax(-1)[..., 0]


def qwen(folder, words):
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    hidden = with_head(folder, words, "score", head)
    return lambda ids: head(hidden(ids)).softmax(-1)[..., 1]


def skywork(folder, words):
    head = torch.nn.ModuleDict({"summary": torch.nn.Linear(32, 1)})
    hidden = with_head(folder, words, "v_head", head)
    return lambda ids: head["summary"](hidden(ids)).sigmoid()[..., 0]


def trl(folder, words):
    model = make(AutoModelForTokenClassification, folder, words)
    return lambda ids: model(ids).logits.softmax(-1)[..., 1]


# Each input as its makers write it, cut just after the token at which a step's score is read.
FORMATS = {
    "math-shepherd": (plus_or_minus, [["Q? Step 1: one ки"], ["\nStep 2: two ки"], ["\n"]]),
    "rlhflow": (
        plus_or_minus,
        [["<user>Q? one<end><assistant>"], ["+<end><user>two<end><assistant>"], ["+<end>"]],
    ),
    "qwen": (qwen, [[f"{QWEN}<user>Q?<end><assistant>one<extra_0>"], ["two<extra_0>"], ["<end>"]]),
    "skywork": (skywork, [["<s>Q?\n", "one", "\n"], ["two", "\n"], []]),
    "trl": (trl, [["<s>", "Q?", "one", "\n"], ["two", "\n"], []]),
}


def scores(solver):
    def work(_, tree):
        nodes = tree.graft([*map(Step, solver.engine.policy.codec.steps(STEPS, False), STEPS)])
        yield from tree.score(nodes)
        return [node.value for node in nodes]

    (done,) = solver.run([Problem(QUESTION)], work)
    return done.output, done.forwarded[1]


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("form", FORMATS)
@torch.inference_mode()
def test_a_format_has_its_exact_tokens_and_score_positions(models, words, tmp_path, form, cache):
    build, parts = FORMATS[form]
    chances, ids, ends = build(tmp_path, words), [], []
    for pieces in parts:
        ids += [token for piece in pieces for token in words.encode(piece)]
        ends.append(len(ids))
    expected = chances(torch.tensor([ids]))[0, [ends[0] - 1, ends[1] - 1]].tolist()

    solver = Solver(models()[0], f"{form}:{tmp_path}", cache=cache)
    read = []
    embeddings = solver.engine.runners[1].model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: read.append(given[0][0].tolist()))
    found, forwarded = scores(solver)
    assert found == pytest.approx(expected, abs=1e-4) and abs(found[0] - found[1]) > 1e-3
    assert read[-1] == ids[: ends[1]]
    assert forwarded == (ends[1] if cache else ends[0] + ends[1])


@torch.inference_mode()
def test_any_sequence_classifier_is_an_outcome_model(models, words, tmp_path):
    model = make(AutoModelForSequenceClassification, tmp_path, words, num_labels=1)
    chats = (f"<user>Q?<end><assistant>{answer}<end>" for answer in ("one", "one\ntwo"))
    expected = [model(torch.tensor([words.encode(c)])).logits.sigmoid().item() for c in chats]
    found, _ = scores(Solver(models()[0], f"classifier:{tmp_path}"))
    assert found == pytest.approx(expected, abs=1e-5)

    settings = {"outcome_verifier": f"classifier:{tmp_path}", "max_tokens": 24, "step_tokens": 6}
    assert any(result.score for result in Solver(*models(), **settings).solve_many(QUESTIONS[:8]))


def test_a_model_without_the_formats_head_is_refused(models, words, tmp_path):
    make(AutoModelForCausalLM, tmp_path, words)
    with pytest.raises(InputError, match=r"has no weights for v_head\.summary"):
        Solver(models()[0], f"skywork:{tmp_path}").load()


def test_remote_code_runs_only_when_asked(models, words, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    own = {"AutoModelForSequenceClassification": "own.Own"}
    make(AutoModelForSequenceClassification, tmp_path, words, num_labels=1, auto_map=own)
    (tmp_path / "own.py").write_text(
        "from transformers import Qwen2ForSequenceClassification as Stock\nclass Own(Stock): pass\n"
    )
    for trusted in (False, True):
        solver = Solver(models()[0], f"classifier:{tmp_path}", trust_remote_code=trusted)
        assert (type(solver.engine.verifier._classifier.model).__name__ == "Own") == trusted
