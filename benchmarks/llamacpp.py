"""A Llama-like model with a byte-level tokenizer, such as SmolLM2, on a llama.cpp server."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gguf
import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_gguf(name: str, path: Path) -> Path:
    """In float32, so that it computes what the torch back end does."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer, config = AutoTokenizer.from_pretrained(name), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    special = tokenizer.get_added_vocab()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for own, weight in model.named_parameters():
        if own.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring dimensions, and transformers the two halves of a head.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(str(names.get_name(own, [".weight"])), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def llama_server(
    model: Path, port: int, slots: int, *options: str
) -> Iterator["subprocess.Popen[bytes]"]:
    command = ["llama-server", "--model", str(model), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--parallel", str(slots), "--ctx-size", str(1024 * slots), "--offline", *options]
    with started(command, f"http://127.0.0.1:{port}/health") as server:
        yield server


@contextmanager
def started(command: list[str], url: str, **variables: str) -> Iterator["subprocess.Popen[bytes]"]:
    """A server, once it answers at `url`."""
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | variables, **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(url):
                    break
                time.sleep(0.1)
            else:
                raise OSError(f"{command[0]} did not start")
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(server.pid).children(recursive=True):
                    process.kill()
            server.kill()
