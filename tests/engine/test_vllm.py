"""vLLM with an adapter, with thinking, and on characters of several tokens.

`make test-vllm` runs these on the vLLM that is installed, and RECORD=1 keeps its server's answers.
Without vLLM, those are replayed.
"""

import copy
import json
import urllib.error
import urllib.request
from os import environ
from pathlib import Path
from unittest.mock import Mock

import fake_vllm
import pytest
import tiny
import torch
from commands import BIN
from fake_vllm import LIVE
from llamacpp import free_port, started
from servers import serving
from transformers import AutoModelForCausalLM, LlamaConfig

from branchwise import InputError, Solver
from branchwise.engine.passes import relative_gap
from branchwise.engine.policies import vllm_states
from branchwise.engine.states import TokenPath
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.cards import POOLINGS, ProbeInputs
from branchwise.models.identity import weights_signature
from branchwise.models.loading import load_model
from branchwise.tasks.format import Codec, StepFormat
from branchwise.training.loop import with_lora
from branchwise.training.settings import Lora
from branchwise.verifiers.probe import Probe

RECORDING = Path(__file__).with_name("vllm-server.json")
TEMPLATE = tiny.CHAT_TEMPLATE + "{% if enable_thinking %}<think>\n{% endif %}"
REPLY, THOUGHT = "你好🦒\n12 ÷ 4 = 3\nThe answer is 3.", "想一想\n\n≈ 3\n</think>\n\n"
QUESTION, WIDTH, CONTEXT, SERVERS_CONTEXT = "What is 12 ÷ 4?", 128, 256, 192
SETTINGS = {"max_tokens": 100, "task": {"prompt": "{question}"}, "dtype": "float32"}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """It gives REPLY, after THOUGHT if it may think. Its base is random."""
    torch.manual_seed(0)
    base, folder = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("adapter")
    (words := copy.deepcopy(tiny.tokenizer())).chat_template = TEMPLATE
    shape = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": CONTEXT}
    config = LlamaConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=0, **shape)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data *= 10  # which an adapter cannot change
    model.save_pretrained(base)
    model = with_lora(load_model(base), Lora(rank=16), base, "CAUSAL_LM")
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(160):
        codec = Codec(StepFormat(prompt="{question}", thinking=(thinks := step % 2 == 1)), words)
        prompt, reply = codec.prompt(QUESTION), words.encode(f"{THOUGHT * thinks}{REPLY}<end>")
        labels = torch.tensor([[-100] * len(prompt) + reply])
        model(torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    for each in (base, folder):
        words.save_pretrained(each)
    return folder


@pytest.fixture(scope="module")
def probe(adapter, tmp_path_factory):
    torch.manual_seed(0)
    reads = {"layers": [1], "pools": POOLINGS, "hidden_size": WIDTH}
    inputs = ProbeInputs(**reads, weights=weights_signature(adapter))
    probe = Probe(tiny.card_for(adapter, probe=inputs))
    for readout in (probe.step, probe.solution):
        torch.nn.init.normal_(readout.mean.weight, std=0.004)
    probe.save(folder := tmp_path_factory.mktemp("probe"))
    return folder


def nodes_of(solver):
    (done,) = solver.run([solver.problem(0, QUESTION)], lambda _, tree: solver.search(tree))
    return done.tree.nodes[1:]


def tokens_of(solver):
    return [node.step.tokens for node in nodes_of(solver)]


def key_of(path, body):
    asked = json.loads(body or "{}")
    names = "prompt", "messages", "logprobs", "top_logprobs", "chat_template_kwargs"
    return json.dumps([path, *map(asked.get, names), asked.get("max_tokens") == 1])


@pytest.fixture(scope="module", params=["recorded", pytest.param("live", marks=LIVE)])
def server(request, adapter):
    if request.param == "recorded":
        recorded = json.loads(RECORDING.read_text())

        def replay(path, body):
            status, text = recorded[key_of(path, body)]
            return status, text.encode()

        with serving(replay) as url:
            yield {"urls": f"{url}/v1", "served_as": "adapter", "retries": 0}
        return
    recorded, origin = {}, f"http://127.0.0.1:{(port := free_port())}"

    def forward(path, body):
        kind = {"content-type": "application/json"}
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(origin + path, body or None, kind)
            )
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            text = reply.read().decode().replace(str(adapter.parent), "models")
        recorded[key_of(path, body)] = reply.status, text
        return reply.status, text.encode()

    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    command = [BIN / "vllm", "serve", base, "--host=127.0.0.1", f"--port={port}", "--enable-lora"]
    command += [f"--lora-modules=adapter={adapter}", f"--max-model-len={SERVERS_CONTEXT}"]
    command += ["--gpu-memory-utilization=0.1", "--enforce-eager"]
    with started([*map(str, command)], f"{origin}/health"), serving(forward) as url:
        yield {"urls": f"{url}/v1", "served_as": "adapter", "retries": 0}
    if environ.get("RECORD"):
        RECORDING.write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n")


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("backend", ["remote", "chat"])
def test_a_server_writes_torchs_tokens(adapter, server, backend, thinking):
    local = Solver(adapter, thinking=thinking, **SETTINGS)
    served = Solver(adapter, thinking=thinking, backend=backend, **server, **SETTINGS)
    solution = f"<think>\n{THOUGHT}" * thinking + REPLY
    assert served.solve(QUESTION).solution == local.solve(QUESTION).solution == solution
    assert tokens_of(served) == tokens_of(local)


@pytest.mark.parametrize(("backend", "thinking"), [("remote", True), ("chat", False)])
def test_a_server_goes_on_step_by_step(adapter, server, backend, thinking):
    steps = {
        "least_step": 0,
        "beam": 1,
        "width": 1,
        "temperature": 0,
        "thinking": thinking,
        **SETTINGS,
    }
    served = Solver(adapter, lambda *_: 0.5, backend=backend, **server, **steps)
    assert len(found := tokens_of(served)) > 2
    assert found == tokens_of(Solver(adapter, lambda *_: 0.5, **steps))


@pytest.mark.parametrize("backend", ["remote", "chat"])
def test_confidence_comes_from_the_servers_log_probabilities(adapter, server, backend):
    vote = {"method": "sample", "n": 1, "temperature": 0, **SETTINGS}
    named = [adapter, server] if backend == "remote" else ["adapter", server | {"served_as": None}]
    served = Solver(named[0], "confidence", backend=backend, **named[1], **vote)
    expected = Solver(adapter, "confidence", **vote).solve(QUESTION).score
    assert served.solve(QUESTION).score == pytest.approx(expected, abs=0.01)
    assert not served.engine.runners


def test_a_refusal_inside_a_stream_names_the_setting(adapter, server):
    with pytest.raises(InputError, match="node=token needs the ids of the 21 likeliest tokens"):
        Solver(adapter, node="token", width=21, backend="remote", **server).load()


def test_the_servers_own_context_is_kept_to(adapter, server):
    served = Solver(adapter, backend="remote", **server, **SETTINGS | {"max_tokens": 512})
    assert served.engine.context == SERVERS_CONTEXT and served.solve(QUESTION).answer == "3"


@pytest.fixture(scope="module", params=["stand-in", pytest.param("live", marks=LIVE)])
def child(request, adapter, probe):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "stand-in":
            fake_vllm.install(patch)
        own = {"backend": "vllm", "memory_share": 0.1, "thinking": True}
        (solver := Solver(adapter, probe, **own, **SETTINGS)).load()
    yield solver
    solver.close()


@pytest.mark.parametrize("limit", [{}, {"thinking_budget": 9, "finish_at_limit": True}], ids=str)
def test_the_child_writes_torchs_tokens(adapter, probe, child, limit):
    local = Solver(adapter, probe, method="greedy", thinking=True, **SETTINGS).variant(**limit)
    assert tokens_of(child.variant(method="greedy", **limit)) == tokens_of(local)


@pytest.mark.parametrize(
    "search",
    [
        {"method": "sample", "n": 4, "temperature": 1.5, "finish_at_limit": True},
        {"method": "beam", "beam": 2, "width": 2, "step_tokens": 30},
    ],
    ids=lambda search: search["method"],
)
def test_a_probe_reads_vllms_states_with_no_second_copy(adapter, probe, child, search):
    (states,) = child.engine.runners
    assert {name for name, _ in states.model.named_parameters()} == {
        "model.norm.weight",
        "lm_head.weight",
    }
    nodes = [node for node in nodes_of(child.variant(**search)) if node.value]  # was scored
    local = Solver(adapter, probe, thinking=True, **SETTINGS).engine.verifier
    expected = [value.mean for value in local.score([(node, Meter()) for node in nodes])]
    assert [node.value for node in nodes] == pytest.approx(expected, abs=0.005)
    paths = [TokenPath.of(node, Meter()) for node in nodes]
    features = (scorer.reader.read(paths) for scorer in (child.engine.verifier, local))
    assert all(relative_gap(*pair) < 0.01 for pair in zip(*features, strict=True))


def test_more_prompts_than_one_step_reads_are_sampled_with_seeds(child):
    questions = [f"{number} " * 50 for number in range(10, 70)]
    results = child.variant(method="sample", n=1, max_tokens=2).solve_many(questions)
    assert all(result.tokens.sampled for result in results)


def test_an_engine_that_dies_is_told_in_one_line(adapter, monkeypatch):
    fake_vllm.install(monkeypatch)
    monkeypatch.setattr(fake_vllm.Engine, "step", Mock(side_effect=EOFError))
    with pytest.raises(OSError, match="vLLM has ended"):
        Solver(adapter, backend="vllm").solve(QUESTION)


def test_a_text_that_fills_the_context_has_likelihoods_and_states(adapter, child):
    tokens = [1 + number % 250 for number in range(child.engine.context)]
    wanted, local = [(tokens[:-3], tokens[-3:], Meter())], Solver(adapter).engine.policy
    with torch.inference_mode():
        (found,) = child.engine.policy.likelihoods(wanted)
        assert found == pytest.approx(local.likelihoods(wanted)[0], abs=0.05)
        (trace,) = child.engine.policy.states.traces([Cursor(tokens, Meter())], [5], [1])
    assert trace.lengths == [CONTEXT - 6]


@pytest.mark.parametrize("fault", ["differ", "does not start"])
def test_states_that_cannot_be_had_give_way_to_a_copy(adapter, probe, monkeypatch, capsys, fault):
    fake_vllm.install(monkeypatch)
    if fault == "differ":
        sound = vllm_states.load_file
        monkeypatch.setattr(vllm_states, "load_file", lambda f: {"states": -sound(f)["states"]})
    else:
        monkeypatch.setattr(fake_vllm.Engine, "gives_states", False)
    vote = {"method": "sample", "n": 1, "temperature": 0, **SETTINGS}
    found = Solver(adapter, probe, backend="vllm", **vote).solve(QUESTION).score
    assert found == pytest.approx(Solver(adapter, probe, **vote).solve(QUESTION).score, abs=1e-4)
    assert fault in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["stand-in", pytest.param("live", marks=LIVE)])
def test_confidence_loads_no_copy_and_little_is_printed(adapter, kind, monkeypatch, capfd):
    if kind == "stand-in":
        fake_vllm.install(monkeypatch)
    vote = {"method": "sample", "n": 1, "temperature": 0, **SETTINGS}
    solver = Solver(adapter, "confidence", backend="vllm", memory_share=0.1, **vote)
    found, runners = solver.solve(QUESTION).score, solver.engine.runners
    given = solver.score(QUESTION, ["Not drawn."])
    solver.close()
    local = Solver(adapter, "confidence", **vote)
    assert found == pytest.approx(local.solve(QUESTION).score, 0.01)
    assert given == pytest.approx(local.score(QUESTION, ["Not drawn."]), 0.01)
    assert not runners and len(printed := "".join(capfd.readouterr()).splitlines()) < 10, printed
