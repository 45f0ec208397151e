"""Every family of models gets a cache, and it changes no result."""

import pytest
import tiny
import torch
import transformers
from test_engine import count_forwarded, trees
from transformers import AutoConfig, AutoModelForCausalLM

from branchwise import InputError, Solver, train_policy, train_verifier
from branchwise.engine.cache import CachedRunner
from branchwise.engine.stock_cache import StockCacheRunner
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.loading import load_model, load_tokenizer
from branchwise.tasks.format import Codec, StepFormat

SHAPE = tiny.CONFIGS["llama"] | {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SHAPE |= {"initializer_range": 0.1}
WINDOWED = {
    "head_dim": 8,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA4 = WINDOWED | {"hidden_size_per_layer_input": 8, "global_head_dim": 16}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2}
GEMMA4 |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 300}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
ATTENDING = {
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOWED,
    "gemma4_text": GEMMA4,
    "phi": {},
    "phi3": {"sliding_window": 7},
    "olmo2": {},
    "olmo3": WINDOWED,
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "gpt_neox": {},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16},
    "gpt_oss": WINDOWED | EXPERTS,
}
NESTED = {
    "gemma3": (WINDOWED, {"vision_config": VISION, "mm_tokens_per_image": 4}),
    "gemma4": (GEMMA4, {"vision_config": None, "audio_config": None}),
    "mistral3": (
        {"model_type": "mistral", "head_dim": 8},
        {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}},
    ),
}
OTHERS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8)
    | dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    "mamba": {"state_size": 4},
    "mpt": {"max_seq_len": 64},
}


def make(folder, family, **changes):
    torch.manual_seed(0)
    shape, kind = SHAPE | {"vocab_size": len(tiny.tokenizer())} | changes, AutoModelForCausalLM
    if family in NESTED:
        text, rest = NESTED[family]
        config = AutoConfig.for_model(family, text_config=shape | text, **rest)
        kind = transformers.AutoModelForImageTextToText
    else:
        config = AutoConfig.for_model(family, **shape | (ATTENDING | OTHERS)[family])
    kind.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", [*ATTENDING, *NESTED, *OTHERS])
@torch.inference_mode()
def test_cached_and_plain_agree_and_no_token_is_read_twice(tmp_path, family):
    policy, plain = make(tmp_path / "policy", family), load_model(tmp_path / "policy")
    solver = Solver(policy, tiny.make_verifier(tmp_path / "verifier", policy), max_tokens=12)
    expected = StockCacheRunner if family in OTHERS else CachedRunner
    assert [type(runner) for runner in solver.engine.runners] == [expected] * 2

    seen = count_forwarded(solver.engine.policy.runner)
    sampled = trees(solver.variant(method="sample", n=4), tiny.QUESTIONS[:2])
    by_generate = sum(len(leaf.tokens()) - 1 for done in sampled for leaf in done.output)
    assert sum(seen) <= by_generate and len(seen) <= 2 * 12
    searched = trees(solver.variant(beam=2, width=2, step_tokens=4), tiny.QUESTIONS[:1])
    head = solver.engine.verifier.head.cpu()
    for node in (node for done in sampled + searched for node in done.tree.nodes[1:]):
        ids, size = torch.tensor([node.tokens()]), len(node.step.tokens)
        logprobs = plain(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert node.step.logprob == pytest.approx(logprobs[-size:].sum().item(), abs=1e-3)
        if node.score:
            value = head(plain.base_model(ids).last_hidden_state[:, -1])[0].item()
            assert node.value == pytest.approx(value, abs=1e-3)


def test_a_model_that_hides_its_recurrence_is_found_out(tmp_path):
    model = load_model(make(tmp_path, "lfm2"))
    model.config.layer_types = ["full_attention"] * 2
    with pytest.raises(Exception, match="mixes tokens in other ways"):
        CachedRunner(model, 1 << 20)


@torch.inference_mode()
def test_the_stock_cache_keeps_to_its_budget(tmp_path):
    runner = StockCacheRunner(load_model(make(tmp_path, "lfm2")), 20_000)
    for first in range(40):
        runner.hidden([Cursor([first, *range(10)], Meter())])
    assert 0 < runner._bytes <= 20_000 and len(runner._batches) < 40


def test_longrope_gets_the_prefix_cache_within_its_first_context(tmp_path, capsys):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    policy = make(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    assert type(Solver(policy, max_model_len=16).engine.runners[0]) is CachedRunner
    own, plain = (Solver(policy, max_tokens=20, cache=cache).solve("1") for cache in (True, False))
    assert "set max_model_len=16" in capsys.readouterr().err
    assert own.candidates == plain.candidates and own.tokens.sampled > 10


def test_a_context_under_another_name_is_known(tmp_path):
    assert (
        Solver(make(tmp_path, "mpt", max_position_embeddings=None)).solve("z" * 99).status
        == "too_long"
    )


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_a_nested_or_hybrid_model_is_trained_and_probed(tmp_path, family):
    solutions = ["The answer is 19.", "The answer is 7."]
    samples = [{"question": q, "gold": "19", "solution": solutions} for q in tiny.QUESTIONS[:10]]
    policy = train_policy(make(tmp_path / "base", family), samples, tmp_path / "sft", steps=1)
    for name, settings in {"own": {"steps": 1}, "policy": {}}.items():
        verifier = train_verifier(policy, samples, tmp_path / name, backbone=name, **settings)
        assert None not in Solver(policy, verifier).score("What is 1 plus 2?", solutions)


def test_a_quantised_checkpoint_without_its_library_gets_one_message(tmp_path):
    policy = make(tmp_path, "olmo2", quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(InputError, match=r"(?i)cannot load the model.*(awq|gptqmodel)"):
        Solver(policy).load()


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    config = make(tmp_path, "olmo2") / "config.json"
    names = '"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}'
    config.write_text(config.read_text().replace('"olmo2"', f'"own", {names}'))
    (tmp_path / "own.py").write_text(
        "from transformers import Olmo2Config, Olmo2ForCausalLM\n"
        "class Config(Olmo2Config):\n    model_type = 'own'\n"
        "class Model(Olmo2ForCausalLM):\n    config_class = Config\n"
    )
    with pytest.raises(InputError, match="set trust_remote_code"):
        Solver(tmp_path).load()
    # As a stage does for base.trust_remote_code, which covers no other folder.
    monkeypatch.setenv("BRANCHWISE_TRUSTS_BASE", str(tmp_path / "models"))
    with pytest.raises(InputError, match="set trust_remote_code"):
        Solver(tmp_path).load()
    monkeypatch.setenv("BRANCHWISE_TRUSTS_BASE", str(tmp_path))
    assert type(load_model(tmp_path, with_lm_head=False)).__name__ == "Olmo2Model"
    assert Solver(tmp_path, max_tokens=3).solve("1").tokens.sampled


def test_sentencepiece_steps_keep_their_indentation_and_gain_no_space(tmp_path):
    from sentencepiece import SentencePieceTrainer

    solution = "def f():\n    return 1\nThe answer is 1."
    SentencePieceTrainer.train(
        sentence_iterator=iter(solution.splitlines() * 9),
        model_prefix=str(tmp_path / "tokenizer"),
        **{"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    codec = Codec(StepFormat(), load_tokenizer(tmp_path))
    assert codec.text(tuple(codec.solution(solution))) == solution
