"""Real architectures, shrunk and randomly initialised, with a real byte-level tokenizer."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from branchwise.models.cards import POOLINGS, ProbeInputs, VerifierCard, vocabulary_fingerprint
from branchwise.models.identity import weights_signature
from branchwise.models.loading import load_model, load_tokenizer
from branchwise.tasks.registry import TaskSettings, describe
from branchwise.training.tokenizer import train_tokenizer
from branchwise.verifiers.model import Verifier
from branchwise.verifiers.probe import Probe

_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
CONFIGS = {
    "llama": _LLAMA_LIKE,
    # One layer attends in full, and the other through a window shorter than the prompts.
    "qwen2": _LLAMA_LIKE
    | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": _LLAMA_LIKE | {"head_dim": 16},
    "smollm3": _LLAMA_LIKE | {"no_rope_layer_interval": 2, "pad_token_id": None},
    "mistral": _LLAMA_LIKE | {"sliding_window": 12},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "gpt_neox": {k: v for k, v in _LLAMA_LIKE.items() if k != "num_key_value_heads"},
}
CACHEABLE = ["llama", "qwen2", "qwen3", "mistral", "smollm3", "gpt2"]
QUESTIONS = [f"What is {a} plus {b}?" for a in range(1, 11) for b in range(10, 20)]


@functools.cache
def tokenizer():
    text = "Question: What is 12 plus 7?\nAnswer:\nyes no Yes No it is 19.\n\nThe answer is 19.\n"
    return train_tokenizer([text] * 3, 300, None)


def make_policy(folder, architecture="llama", seed=0, talkative=True):
    """Random weights. If talkative, it often writes a newline or a digit, and sometimes stops."""
    torch.manual_seed(seed)
    words = tokenizer()
    ids = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(
        architecture,
        **ids,
        initializer_range=0.2 if talkative else 0.02,
        tie_word_embeddings=False,
        **CONFIGS[architecture],
    )
    model = AutoModelForCausalLM.from_config(config)
    if talkative:
        # One large input dimension survives every layer, and so acts as a bias on the logits.
        model.get_input_embeddings().weight.data[:, 0] = 30
        output = model.get_output_embeddings().weight.data
        output[:, 0] = 0
        for text, bias in {"\n": 1.0, "<end>": 0.75, **dict.fromkeys("123", 0.9)}.items():
            output[words.encode(text)[0], 0] = bias
        output[0, 1:] = 0
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<end>{% endfor %}assistant:"
)


def card_for(policy, **changes):
    about = {
        "task": describe(TaskSettings()),
        "kind": "value",
        "score_range": (0, 1),
        "policy": str(policy),
        "vocabulary": vocabulary_fingerprint(load_tokenizer(policy)),
    }
    return VerifierCard(**about | changes)


def probe_card(policy, **changes):
    reads = ProbeInputs(
        layers=[1], pools=POOLINGS, hidden_size=32, weights=weights_signature(policy)
    )
    return card_for(policy, probe=reads, **changes)


def make_probe(folder, policy, seed=0, **card):
    torch.manual_seed(seed)
    probe = Probe(probe_card(policy, **card))
    for readout in (probe.step, probe.solution):
        torch.nn.init.normal_(readout.mean.weight, std=0.05)
    probe.save(folder)
    return folder


def make_verifier(folder, policy, seed=0, **card):
    torch.manual_seed(seed)
    verifier = Verifier(load_model(policy, with_lm_head=False), card_for(policy, **card))
    torch.nn.init.normal_(verifier.head.mean.weight[:, 1:], std=0.2)
    torch.nn.init.constant_(verifier.head.mean.bias, 0.5)
    verifier.save(folder)
    return folder
