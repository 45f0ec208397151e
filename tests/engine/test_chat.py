"""Policies that take and give only text: chat endpoints, against mocks and real servers."""

import json
from contextlib import contextmanager

import pytest
from commands import get, program, rows, run, running, until
from llamacpp import free_port, llama_server, write_gguf
from servers import serving
from tiny import CONFIGS, make_verifier
from transformers import AutoModelForCausalLM, LlamaConfig
from workspaces import write_problems

from branchwise import InputError, Solver
from branchwise.engine.policies.pieces import PieceTokenizer
from branchwise.models.loading import load_tokenizer
from branchwise.workspace.create import init

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY = "It is so.\nIt is é.\nThe answer is 19."
STANDARD = {"model", "messages", "max_tokens", "seed", "temperature", "stream"}


@contextmanager
def endpoint(owner, thinking="", finish="stop"):
    """Yields the settings for it, and the bodies that it is sent. It writes a letter a token."""
    bodies = []

    def answer(path, body):
        if path.endswith("/models"):
            return 200, json.dumps(
                {"data": [{"id": "x", "owned_by": "x"}, {"id": "m:1b", "owned_by": owner}]}
            ).encode()
        bodies.append(body := json.loads(body))
        last = body["messages"][-1]
        text = REPLY.removeprefix(last["content"] if last["role"] == "assistant" else "")
        deltas = [{"reasoning": c} for c in thinking] + [{"content": c} for c in text]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        events += [{"choices": [{"delta": {}, "finish_reason": finish}]}]
        events += [{"choices": [], "usage": {"completion_tokens": len(deltas) + 1}}]
        return 200, "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

    with serving(answer) as url:
        yield {"backend": "chat", "urls": url}, bodies


def test_an_unknown_server_gets_standard_fields_and_serves_whole_solutions(models):
    with endpoint("someone") as (settings, bodies):
        voting = Solver("m:1b", method="sample", n=16, early_stop="beta", top_k=5, **settings)
        result = voting.solve("q")
        assert [one.solution for one in result.candidates] == [REPLY] * 4
        assert result.tokens.sampled == 4 * (len(REPLY) + 1)
        assert {key for body in bodies for key in body} == STANDARD | {"stream_options"}
        assert len({body["seed"] for body in bodies}) == 4
        with pytest.raises(InputError, match="method=beam needs the continuing of a begun turn"):
            Solver(*models(), **settings).load()


def test_a_local_verifier_scores_the_text_as_it_would_any(models):
    with endpoint("someone") as (settings, _):
        result = Solver(*models(), method="sample", n=2, **settings).solve("q")
    assert [result.score] == pytest.approx(Solver(*models()).score("q", [REPLY]), abs=1e-5)


def test_step_search_continues_the_turn_where_the_server_can():
    with endpoint("vllm") as (settings, bodies):
        result = Solver("m:1b", lambda *_: 0.5, beam=1, width=2, **settings).solve("q")
    assert result.solution == REPLY and len(bodies) == 6
    assert bodies[-1]["messages"][-1] == {"role": "assistant", "content": "It is so.\nIt is é.\n"}
    assert bodies[-1]["continue_final_message"] and bodies[-1]["repetition_penalty"] == 1


def test_step_search_with_thinking_is_refused_where_the_template_would_close_it():
    with endpoint("vllm") as (settings, _), pytest.raises(InputError, match="backend=remote"):
        Solver("m:1b", lambda *_: 0.5, thinking=True, **settings).load()


def test_reasoning_becomes_thinking_and_a_cut_reply_is_unfinished():
    with endpoint("library", thinking="The answer is 3.") as (settings, _):
        result = Solver("m:1b", thinking=True, **settings).solve("q")
    assert result.solution == f"<think>\nThe answer is 3.\n</think>\n\n{REPLY}"
    with endpoint("library", finish="length") as (settings, _):
        assert Solver("m:1b", **settings).solve("q").status == "unfinished"


@pytest.mark.parametrize("finish", ["abort", "error"])
def test_a_reply_that_the_server_gave_up_is_asked_for_again_and_never_graded(finish):
    with endpoint("someone", finish=finish) as (settings, bodies):
        with pytest.raises(OSError, match=f"finish_reason: {finish}"):
            Solver("m", retries=1, **settings).solve("q")
        assert len(bodies) == 2


@pytest.mark.parametrize("count", [None, 1, 3, 99])
def test_pieces_spell_their_text(count):
    pieces, text = PieceTokenizer(), "\0a é\n\U0001d538 " * 3
    tokens = pieces.encode(text, count)
    assert pieces.decode([*tokens, 0]) == text and len(tokens) == (count or 6) and 0 not in tokens


@pytest.fixture(scope="module")
def smollm_gguf(tmp_path_factory):
    return write_gguf(SMOLLM, tmp_path_factory.mktemp("gguf") / "smollm.gguf")


@pytest.fixture(scope="module", params=["llama-server", "ollama"])
def server(request, smollm_gguf):
    program(request.param)
    port, folder = free_port(), smollm_gguf.parent
    if request.param == "llama-server":
        with llama_server(smollm_gguf, port, 4):
            yield f"http://127.0.0.1:{port}/v1"
        return
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": folder, "OLLAMA_NUM_PARALLEL": 4}
    own |= {"OLLAMA_NO_CLOUD": 1, "OLLAMA_CONTEXT_LENGTH": 512}
    with running("ollama", "serve", **own):
        until(lambda: get(f"http://127.0.0.1:{port}"))
        template = "{{ range $i, $m := .Messages }}{{ if $i }}<|im_end|>\n{{ end }}<|im_start|>"
        template += "{{ .Role }}\n{{ .Content }}{{ if and (eq (len (slice $.Messages $i)) 1) "
        template += '(ne .Role "assistant") }}<|im_end|>\n<|im_start|>assistant\n{{ end }}{{ end }}'
        lines = [f"FROM {smollm_gguf}", f'TEMPLATE """{template}"""', "PARAMETER num_thread 1"]
        (folder / "Modelfile").write_text("\n".join(lines))
        run("ollama", "create", "smollm", "--file", folder / "Modelfile", **own)
        yield f"http://127.0.0.1:{port}/v1"


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A tiny model with SmolLM2's tokenizer, for verifiers to start from."""
    folder, words = tmp_path_factory.mktemp("reader"), load_tokenizer(SMOLLM)
    config = LlamaConfig(vocab_size=len(words), eos_token_id=words.eos_token_id, **CONFIGS["llama"])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group("chat")
def test_a_real_server_votes_is_reranked_and_continues_steps(server, reader, cli, tmp_path):
    write_problems(tmp_path / "in.csv", lambda n: 11 + n, 2)
    settings = ["backend=chat", f"urls={server}", "n=2", "max_tokens=24", "finish_at_limit=true"]
    command = ["solve", "--input", "in.csv", "--method", "sample", "--policy", "smollm"]
    command += [word for setting in settings for word in ("--set", setting)]
    for row in rows(cli(*command).out):
        assert row["status"] == "ok" and 4 < row["tokens"]["sampled"] <= 48
    verifier = make_verifier(tmp_path / "verifier", reader)
    for row in rows(cli(*command, "--verifier", verifier, "--set", "aggregate=best").out):
        assert row["score"] == max(c["score"] for c in row["candidates"] if c["answer"])

    short = {"backend": "chat", "urls": server, "temperature": 0, "max_tokens": 12}
    whole = Solver("smollm", lambda *_: 0.5, method="greedy", finish_at_limit=True, **short)
    in_steps = whole.variant(method="beam", beam=1, width=1, step_tokens=4)
    texts = [solver.solve("Name a colour.").candidates[0].solution for solver in (whole, in_steps)]
    assert texts[0].split()[:5] == texts[1].split()[:5]


@pytest.mark.slow
@pytest.mark.xdist_group("chat")
def test_a_real_servers_rollouts_train_a_verifier_in_the_pipeline(server, reader, tmp_path):
    sampling = {"backend": "chat", "urls": server, "max_tokens": 16, "finish_at_limit": True}
    vote = {"method": "sample", "n": 2}
    changes = {"base.model": str(reader), "sft": {"epochs": 0}, "checks": {"alike_labels": "warn"}}
    changes |= {"rollouts": {"samples": 2, "validation_samples": 2, "sampling": sampling}}
    changes |= {"verifiers": {"value": {"steps": 2}}, "search": sampling, "recommended": "best"}
    changes |= {"searches": {"vote": vote, "best": vote | {"verifier": "value"}}}
    init(tmp_path, "custom", changes | {"data.test_size": 2, "data.validation_size": 2})
    write_problems(tmp_path / "data/raw/problems.csv", lambda n: 11 + n, 8)
    run("dvc", "repro", cwd=tmp_path)
    metrics = json.loads((tmp_path / "reports/metrics.json").read_text())
    assert metrics["vote"]["tokens"] > 4 and metrics["best"]["verifier_forward"] > 4
