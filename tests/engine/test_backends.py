"""One conformance suite for every back end that is present, and what is particular to each."""

import ast
import itertools
import json
import re
import sys
import threading
import time
import tomllib
import zipfile
from functools import partialmethod
from types import ModuleType

import fake_vllm
import pytest
import torch
from commands import ROOT, program, rows, run, running, until
from served import client_of
from servers import serving, stream_of
from tiny import QUESTIONS, make_probe, make_verifier, tokenizer

from branchwise import InputError, Problem, Solver
from branchwise.engine.policies.openai_client import Servers
from branchwise.engine.scheduler import Job
from branchwise.engine.tops import Tops
from branchwise.engine.trie import Meter
from branchwise.errors import ServerError
from branchwise.models.loading import load_model, load_tokenizer
from branchwise.search.declaration import METHODS
from branchwise.search.requests import Likelihood
from branchwise.server.limits import Limits
from branchwise.server.worker import Worker
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.registry import TaskSettings, describe
from branchwise.training.loop import with_lora
from branchwise.training.settings import Lora, VerifierSettings
from branchwise.training.verifier import new_verifier

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"beam": 2, "width": 2, "step_tokens": 4, "max_tokens": 8}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    from llamacpp import write_gguf

    program("llama-server")
    return write_gguf(SMOLLM, tmp_path_factory.mktemp("gguf") / "smollm.gguf")


@pytest.fixture(
    scope="module",
    params=[
        *("torch", "plain", "vllm stand-in"),
        pytest.param("vllm", marks=fake_vllm.LIVE),
        pytest.param("llama.cpp", marks=pytest.mark.slow),
    ],
)
def solver(request, models, tmp_path_factory):
    if request.param == "llama.cpp":
        from llamacpp import free_port, llama_server

        verifier = make_verifier(tmp_path_factory.mktemp("verifier"), SMOLLM)
        # One slot: with more, rounding depends on which requests happen to share a batch.
        with llama_server(request.getfixturevalue("gguf"), port := free_port(), 1):
            yield Solver(SMOLLM, verifier, backend="remote", urls=url_of(port), **SMALL)
    elif request.param == "vllm":
        own = {"backend": "vllm", "memory_share": 0.15, "max_model_len": 512}
        yield (solver := Solver(SMOLLM, "prompted", **own, **SMALL))
        solver.close()
    else:
        settings = {"torch": {}, "plain": {"cache": False}}.get(request.param, {"backend": "vllm"})
        with pytest.MonkeyPatch.context() as patch:
            fake_vllm.install(patch)
            (solver := Solver(*models(), **SMALL, **settings)).load()
        yield solver


def url_of(port):
    return f"http://127.0.0.1:{port}/v1"


def trees(solver, count=2):
    done = solver.run(map(Problem, QUESTIONS[:count]), lambda _, tree: solver.search(tree))
    return [one.tree for one in sorted(done, key=lambda one: one.index)]


@pytest.fixture(scope="module")
def logprobs(solver):
    model = load_model(solver.policy)
    return torch.inference_mode()(lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1))


def test_steps_have_the_models_log_probabilities_and_end_at_the_separator(solver, logprobs):
    for node in (node for tree in trees(solver) for node in tree.nodes[1:]):
        ids, size = node.tokens(), len(node.step.tokens)
        expected = logprobs(ids[:-1])[range(-size, 0), ids[-size:]].sum().item()
        if not (node.finished and solver.settings.backend == "remote"):  # a server hides the end's
            assert node.step.logprob == pytest.approx(expected, abs=0.1)
        assert size <= 4 and "\n" not in node.step.text.strip()


def test_greedy_decoding_and_token_nodes_take_the_likeliest_tokens(solver, logprobs):
    (tree,) = trees(solver.variant(method="greedy"), 1)
    ids, size = tree.nodes[-1].tokens(), tree.nodes[-1].length
    assert logprobs(ids[:-1])[-size:].argmax(-1).tolist() == ids[-size:]
    (tree,) = trees(solver.variant(node="token", width=3, max_tokens=1), 1)
    expected = logprobs(tree.root.tokens())[-1].topk(3).indices.tolist()
    assert [node.step.tokens[0] for node in tree.nodes[1:]] == expected


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["llama.cpp"], indirect=True)
def test_confidence_comes_from_a_servers_top_log_probabilities(solver):
    short = {"method": "sample", "n": 2, "max_tokens": 6, "finish_at_limit": True}
    served = Solver(SMOLLM, "confidence", backend="remote", urls=solver.settings.urls, **short)
    result = served.solve(QUESTIONS[0])
    assert not served.engine.runners and result.tokens.verifier_forward == 0
    (tree,) = trees(served, 1)
    local = Solver(SMOLLM, "confidence", dtype="float32").engine.verifier  # as the server's is
    leaves = [node for node in tree.nodes if node.finished]
    expected = [value.mean for value in local.score([(leaf, Meter()) for leaf in leaves])]
    assert [leaf.value for leaf in leaves] == pytest.approx(expected, abs=0.001) and leaves
    # Text from elsewhere is asked about token by token.
    served.engine.policy.tops = Tops(len(served.engine.policy.codec.tokenizer))
    again = served.engine.verifier.score([(leaf, Meter()) for leaf in leaves])
    assert [value.mean for value in again] == pytest.approx(expected, abs=0.001)


def test_a_seed_repeats_its_samples_and_another_does_not(solver):
    def sampled(seed):
        (tree,) = trees(
            solver.variant(seed, method="sample", n=4, temperature=1.5, max_tokens=3), 1
        )
        return [node.step.tokens for node in tree.nodes]

    # The other seed goes first, so that both repeats find the prompt cached and round alike.
    assert sampled(2) != sampled(1) == sampled(1)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_within_its_budget(solver, method):
    (tree,) = trees(solver.variant(method=method, budget=20), 1)
    assert (
        0 < tree.sampled == sum(len(node.step.tokens) for node in tree.nodes if node.parent) <= 20
    )


def test_a_dropped_run_leaves_the_engine_ready(solver):
    next(results := solver.as_completed(QUESTIONS[:3]))
    results.close()
    assert not solver.engine.policy.busy and trees(solver, 1)[0].sampled


def test_likelihoods_are_the_models_or_are_refused(solver, logprobs):
    def work(_, tree):
        return (yield Likelihood([([5, 6], [7, 8])]))

    if solver.settings.backend == "remote":
        with pytest.raises(InputError, match="cannot give the likelihood"):
            list(solver.run([Problem("q")], work))
    else:
        (done,) = solver.run([Problem("q")], work)
        assert done.output[0] == pytest.approx(logprobs([5, 6, 7])[[1, 2], [7, 8]], abs=0.05)


@pytest.mark.slow
def test_a_run_whose_server_is_killed_says_so_and_resumes(gguf, tmp_path):
    from llamacpp import free_port, llama_server

    (tmp_path / "in.csv").write_text("question\n" + "\n".join(QUESTIONS[:12]))
    port, partial, log = free_port(), tmp_path / "out.jsonl.partial", tmp_path / "log"
    command = ["branchwise", "solve", "--input", "in.csv", "--output", "out.jsonl"]
    command += ["--policy", SMOLLM, "--set", "backend=remote", "--set", f"urls={url_of(port)}"]
    command += ["--set", "batch=1", "--set", "max_tokens=6", "--set", "retries=1"]
    with llama_server(gguf, port, 1) as server, running(*command, cwd=tmp_path, log=log) as solving:
        until(lambda: partial.read_text().count("\n") > 2)
        server.kill()
        assert solving.wait() == 1
    assert "is unreachable, or broke off; run again to resume" in log.read_text()
    assert "Traceback" not in log.read_text()
    with llama_server(gguf, port, 1):
        assert "of 12 problems are already done" in run(*command, cwd=tmp_path).stderr
    assert [row["question"] for row in rows((tmp_path / "out.jsonl").read_text())] == QUESTIONS[:12]


@pytest.mark.slow
@pytest.mark.parametrize("opening", [0, 2])
def test_a_byte_that_is_no_text_cuts_its_draw_and_not_the_run(gguf, opening, monkeypatch):
    """llama.cpp answers 500 where it comes first, and sends an error event where it comes later."""
    from llamacpp import free_port, llama_server

    stray, stream = load_tokenizer(SMOLLM).encode("\U0001d538")[-1], Servers.stream
    # Token 33, "1", leads until the penalty on repeating it puts the stray byte ahead.
    bias = {str(stray): 100} | ({"33": 100 + 15 * (2 * opening - 1)} if opening else {})
    forced = partialmethod(stream, logit_bias=bias, frequency_penalty=30, repeat_last_n=opening)
    with llama_server(gguf, port := free_port(), 1):
        (solver := Solver(SMOLLM, backend="remote", urls=url_of(port), retries=0)).load()
        monkeypatch.setattr(Servers, "stream", forced)
        result = solver.solve("q")
    assert result.status == "unfinished"
    assert result.candidates[0].solution == "1" * opening + "\N{REPLACEMENT CHARACTER}"


def bare_server(trouble=lambda body: None, finish="stop"):
    """It streams text alone, and refuses `n` and log-probabilities."""

    def answer(path, body):
        if path.endswith("/models"):
            return 200, b'{"data": [{"id": "only"}]}'
        body = json.loads(body)
        if body.get("n", 1) > 1 or body.get("logprobs"):
            return 400, b"{}"
        pieces = [("it is", None), (" 19.\nThe", None), (" answer is 19.", finish)]
        events = ({"choices": [{"text": t, "finish_reason": why}]} for t, why in pieces)
        return trouble(body) or (
            200,
            "".join(f"data: {json.dumps(e)}\n\n" for e in events).encode(),
        )

    return serving(answer)


def remote(models, urls, **settings):
    return Solver(models()[0], backend="remote", urls=urls, **settings)


def test_a_server_with_text_alone_serves_what_it_can_and_the_rest_is_refused_by_name(models):
    with bare_server() as url:
        assert remote(models, url, method="sample", n=3).solve("q").answer == "19"
        for settings, message in [
            ({"method": "tree-sample"}, "method=tree-sample needs log-probabilities"),
            ({"node": "token"}, "node=token needs log-probabilities"),
        ]:
            with pytest.raises(InputError, match=message):
                remote(models, url, **settings).load()


@pytest.mark.parametrize("finish", ["length", "content_filter"])
def test_a_completion_that_the_server_cut_is_unfinished(models, finish):
    with bare_server(finish=finish) as url:
        assert remote(models, url).solve("q").status == "unfinished"


def test_a_completion_that_the_server_gave_up_is_its_failure(models):
    with bare_server(finish="abort") as url, pytest.raises(OSError, match="finish_reason: abort"):
        remote(models, url, retries=1).solve("q")


@pytest.mark.parametrize("sends_every_token", [True, False], ids=["vllm", "llama.cpp"])
def test_a_character_of_several_tokens_stays_whole(models, sends_every_token):
    text, own = "12 ÷ 4 ≈ 3", load_tokenizer(models()[0])
    tokens, events, sent = own.encode(text, add_special_tokens=False), [], ""
    assert len(own.encode("≈", add_special_tokens=False)) > 1
    for end, token in enumerate(tokens, 1):
        new = "" if (so_far := own.decode(tokens[:end])).endswith("\ufffd") else so_far[len(sent) :]
        sent += new
        if new or sends_every_token:
            events.append({"text": new, "token_ids": [token], "logprobs": {"token_logprobs": [-1]}})
    events.append({"text": "", "finish_reason": "stop"})
    stream = "".join(f"data: {json.dumps({'choices': [one]})}\n\n" for one in events).encode()
    with bare_server(lambda body: body["max_tokens"] > 1 and (200, stream)) as url:
        result = Solver(models()[0], backend="remote", urls=url).solve("q")
    assert result.solution == text
    assert result.tokens.sampled == len(tokens) + 1


@pytest.mark.parametrize("at_once", [2, 3, 4, 5])
def test_a_character_stays_whole_where_a_busy_server_joins_its_chunks(models, at_once):
    text, own = "你好🦒 12 ÷ 4 ≈ 3", load_tokenizer(models()[0])
    tokens, events, sent = own.encode(text, add_special_tokens=False), [], ""
    for start in range(0, len(tokens), at_once):
        ids = tokens[start : start + at_once]
        new = own.decode(tokens[: start + at_once]).rstrip("\ufffd")[len(sent) :]
        sent += new
        given = {"token_logprobs": [-1] * len(ids)}
        events.append({"text": new, "token_ids": ids, "logprobs": given})
    stream = stream_of([*events, {"text": "", "finish_reason": "stop"}])
    with bare_server(lambda body: body["max_tokens"] > 1 and (200, stream)) as url:
        result = Solver(models()[0], backend="remote", urls=url).solve("q")
    assert (result.solution, result.tokens.sampled) == (text, len(tokens) + 1)


def test_another_error_in_a_stream_is_not_taken_for_a_cut(models):
    failure = (200, b'data: {"error": {"message": "out of memory"}}\n\n')
    with bare_server(lambda body: body["max_tokens"] > 1 and failure) as url:
        solver = remote(models, url, retries=0)
        with pytest.raises(OSError, match="broke off"):
            solver.solve("q")


def test_a_retry_goes_to_the_next_server(models):
    with bare_server(lambda _: (503, b"")) as down, bare_server() as up:
        result = remote(models, [down, up], method="sample", n=64, retries=1).solve("q")
    assert [candidate.answer for candidate in result.candidates] == ["19"] * 64


def test_a_prompt_that_the_server_refuses_fails_no_other_request(models):
    with bare_server(lambda body: len(body["prompt"]) > 60 and (400, b"{}")) as url:
        solver = remote(models, url, method="sample", n=8)
        worker = Worker(solver.load(), 4, Limits())
        trees = [solver.tree(question) for question in ("q", "1 plus 2 " * 30, "r")]
        clients = [client_of(solver.search(tree), tree) for tree in trees]
        first, refused, last = [*map(worker.submit, clients)]
        assert refused.exception().status == 400 and first.exception() is last.exception() is None
        assert [len(found) for client in clients for found in client.outputs.values()] == [8, 8]
        worker.close()


def test_no_reply_is_sent_twice_after_a_step_fails(models, monkeypatch):
    solver, replies = Solver(models()[0]), []

    def counting():
        for number in itertools.count():
            replies.append((number, (yield Likelihood([([1], [1] * (number + 1))]))))

    def failing():
        raise ServerError("refused")

    engine, doomed = solver.engine, Job(solver.search(solver.tree("q")))
    monkeypatch.setattr(engine.policy, "step", failing)
    for job in (Job(counting()), doomed):
        engine.admit(job)
    with pytest.raises(ServerError):
        while True:
            engine.advance()
    engine.drop([doomed])
    engine.advance()
    assert all(len(logprobs) == number + 1 for number, (logprobs,) in replies)


def test_requests_are_bounded_and_shared_among_servers(models):
    lock, seen, busy, peak = threading.Lock(), [], [], []

    def counting(name):
        def trouble(_):
            with lock:
                seen.append(name), busy.append(name), peak.append(len(busy))
            time.sleep(0.02)
            busy.pop()

        return trouble

    with bare_server(counting("a")) as one, bare_server(counting("b")) as other:
        remote(models, [one, other], method="sample", n=20, concurrency=3).solve("q")
    assert 1 < max(peak) <= 3 and min(seen.count("a"), seen.count("b")) >= 10


def test_retry_after_is_respected_and_a_cut_stream_is_tried_again(models, monkeypatch):
    pauses, troubles = [], [None, (503, b"{}", ("Retry-After", "7")), (200, b""), (503, b"")]
    clock = type("Clock", (), {"sleep": staticmethod(pauses.append)})
    monkeypatch.setattr("branchwise.engine.policies.openai_client.time", clock)
    with bare_server(lambda _: troubles.pop(0) if troubles else None) as url:
        assert remote(models, url).solve("q").answer == "19"
    assert pauses == [7, 0.5, 1]


def test_silence_times_out_and_the_key_is_in_no_message_or_setting(models, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    with bare_server(lambda _: time.sleep(1)) as url, pytest.raises(OSError, match="timed out"):
        remote(models, url, timeout=0.3, retries=0).load()
    with bare_server(lambda _: (401, b'{"error": "not sesame"}')) as url:
        solver = remote(models, url, api_key_variable="OPENAI_API_KEY")
        with pytest.raises(OSError, match=r"status 401 \(not \[key\]\)") as refusal:
            solver.load()
    assert "sesame" not in f"{refusal.value} {solver.settings}" and not refusal.value.__cause__
    with pytest.raises(InputError, match="without a password") as refusal:
        remote(models, "http://me:sesame@127.0.0.1/v1")
    assert "sesame" not in str(refusal.value)


def randomised(model):
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    return model


@pytest.fixture
def adapters(models, tmp_path):
    base, policy, verifier = models()[0], tmp_path / "policy", tmp_path / "verifier"
    randomised(with_lora(load_model(base), Lora(rank=4), base, "CAUSAL_LM")).save_pretrained(policy)
    load_tokenizer(base).save_pretrained(policy)
    codec, task = Codec(StepFormat(), tokenizer()), describe(TaskSettings())
    randomised(new_verifier(policy, policy, codec, task, VerifierSettings(lora={}), 0)).save(
        verifier
    )
    return policy, verifier


@torch.inference_mode()
def test_adapters_on_one_base_share_its_weights_and_agree_with_merged_models(adapters):
    from branchwise.verifiers.model import Verifier

    solver = Solver(*adapters, **SMALL)
    one, other = (
        {w.data_ptr() for w in r.model.base_model.parameters()} for r in solver.engine.runners
    )
    assert len(one & other) == len([*load_model(adapters[0]).base_model.parameters()])
    policy, verifier = load_model(adapters[0]), Verifier.load(adapters[1])
    for node in trees(solver)[0].nodes[1:]:
        ids, size = torch.tensor([node.tokens()]), len(node.step.tokens)
        expected = policy(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-size:]
        assert node.step.logprob == pytest.approx(expected.sum().item(), abs=1e-3)
        assert node.value == pytest.approx(verifier(ids)[0][0, -1].item(), abs=1e-3)


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"dtype": "auto"}, {"device_map": "auto"}], ids=str
)
def test_big_model_settings_give_nearly_the_same_scores(models, settings):
    def root_value(**settings):
        solver = Solver(*models(), **settings, **SMALL)
        (done,) = solver.run([Problem("q")], lambda _, tree: tree.score([tree.root]))
        assert trees(solver)[0].sampled
        return done.tree.root.value

    assert root_value(**settings) == pytest.approx(root_value(), abs=0.03)


def test_vllms_child_does_not_run_an_unguarded_script_again(models, tmp_path, monkeypatch):
    (tmp_path / "stage.py").write_text("raise SystemExit('run again')")
    script = ModuleType("__main__")
    script.__file__ = str(tmp_path / "stage.py")
    monkeypatch.setitem(sys.modules, "__main__", script)
    fake_vllm.install(monkeypatch)
    solver = Solver(models()[0], backend="vllm", max_model_len=12)
    assert solver.solve("What is 1 plus 2? " * 4).status == "too_long"
    assert sys.modules["__main__"] is script


@pytest.mark.slow
def test_every_vllm_call_fits_the_pinned_releases_source(adapters, tmp_path, monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    *_, pin = project["optional-dependencies"]["vllm"]
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", tmp_path, pin)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))

    def names(file, kind, method=None):
        """A method's parameters, or a class's fields."""
        tree = ast.parse(wheel.read(f"vllm/{file}.py"))
        body = next(node for node in tree.body if getattr(node, "name", "") == kind).body
        if method:
            given = next(node for node in body if getattr(node, "name", "") == method).args
            return [one.arg for one in given.args[1:] + given.kwonlyargs]
        fields = (n for n in body if isinstance(n, ast.AnnAssign | ast.Assign))
        return [(getattr(n, "target", None) or n.targets[0]).id for n in fields]

    real = {
        "LLM": names("entrypoints/llm", "LLM", "__init__")
        + names("engine/arg_utils", "EngineArgs"),
        "SamplingParams": names("sampling_params", "SamplingParams"),
        "LoRARequest": names("lora/request", "LoRARequest"),
        "add_request": names("v1/engine/llm_engine", "LLMEngine", "add_request"),
        "abort_request": names("v1/engine/llm_engine", "LLMEngine", "abort_request"),
    }
    real["shutdown"] = names("v1/engine/core_client", "EngineCoreClient", "shutdown")
    assert b"self.engine_core = EngineCoreClient" in wheel.read("vllm/v1/engine/llm_engine.py")
    positional = {
        "LLM": ["model"],
        "LoRARequest": ["lora_name", "lora_int_id", "lora_path"],
        "add_request": ["request_id", "prompt", "params"],
        "abort_request": ["request_ids"],
    }
    fake_vllm.install(monkeypatch)
    fake_vllm.CALLS.clear()
    probe = make_probe(tmp_path / "probe", adapters[0])
    solver = Solver(adapters[0], probe, backend="vllm", **SMALL)
    trees(solver), trees(solver.variant(node="token"))
    solver.engine.policy.likelihoods([([5], [6], type("Meter", (), {"tokens": 0}))])
    solver.close()
    assert {name for name, _, _ in fake_vllm.CALLS} == real.keys()
    for name, args, kwargs in fake_vllm.CALLS:
        assert real[name][: len(args)] == positional.get(name, []) and {*kwargs} <= {*real[name]}
    read = {"request_id", "outputs", "prompt_logprobs", "num_cached_tokens", "finished"}
    assert read <= {*names("outputs", "RequestOutput", "__init__")}
    assert {"token_ids", "logprobs", "finish_reason"} <= {*names("outputs", "CompletionOutput")}
    example = "vllm/distributed/kv_transfer/kv_connector/v1/example_hidden_states_connector.py"
    ours = (ROOT / "src/branchwise/engine/policies/vllm_connector.py").read_text()
    for name in {*re.findall(r"self\._\w+|def \w+|Example\w+|PendingSave|extract_\w+", ours)}:
        assert name.encode() in wheel.read(example)
    assert names(example[5:-3], "PendingSave") == ["req_id", "filename", "token_ids", "block_ids"]
    assert b"class EngineDeadError" in wheel.read("vllm/v1/engine/exceptions.py")
    assert "DELTA" in names("sampling_params", "RequestOutputKind")
    assert names("v1/engine/llm_engine", "LLMEngine", "step") == []
