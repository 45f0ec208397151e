"""`branchwise serve`, as a real process, through the official client."""

import json
import re
import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from commands import get, run, running, until
from llamacpp import free_port
from openai.types.responses import Response
from served import raw_request
from tiny import QUESTIONS, tokenizer
from workspaces import with_models

from branchwise import Solver
from branchwise.engine.scheduler import Job
from branchwise.workspace.editing import change_params

SMALL = {"max_tokens": 24, "step_tokens": 6, "beam": 2}
KEY, BATCH, QUEUE = "sesame", 24, 10
LISTED = {"candidates": True}
ENDLESS = {"method": "sample", "budget": 10**8}


@pytest.fixture(scope="module")
def url(models, tmp_path_factory):
    workspace, port = with_models(tmp_path_factory.mktemp("serve"), *models()), free_port()
    searches = {
        "beam": {"method": "beam", "verifier": "value"},
        "vote": {"method": "sample", "n": 3},
        "judged": {"method": "beam", "verifier": "prompted"},
    }
    change_params(workspace, {"search": SMALL, "searches": searches, "task": {}})
    command = ["branchwise", "serve", "--port", port, f"--set=batch={BATCH}"]
    command += ["--max-queue", QUEUE, "--max-budget", 10**8, "--max-bytes", 20_000]
    with running(*command, cwd=workspace, BRANCHWISE_API_KEY=KEY):
        until(lambda: get(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


def call(url, path, body=None, key=KEY):
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(url + path, data, headers)) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def gauge(url, name):
    return float(re.search(rf"^branchwise_{name} (.*)", call(url, "/metrics")[1], re.MULTILINE)[1])


def test_chat_and_completions_give_what_solve_does_streamed_or_not(client, models):
    solver = Solver(*models(), method="dfs", seed=4, budget=300, width=5, **SMALL)
    expected = next(result for result in solver.solve_many(QUESTIONS[:20]) if result.solution)
    asked = {"model": "branchwise", "seed": 4}
    asked["extra_body"] = {"method": "dfs", "budget": 300, "search": {"width": 5}}
    turns = [{"role": "user", "content": expected.question}]

    chat = client.chat.completions.create(messages=turns, **asked)
    plain = client.completions.create(prompt=expected.question, **asked)
    assert chat.choices[0].message.content == plain.choices[0].text == expected.solution
    assert chat.usage.completion_tokens == expected.tokens.sampled
    assert chat.usage.prompt_tokens == len(solver.tree(expected.question).root.tokens())
    assert chat.search["answer"] == expected.answer

    asked |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=turns, **asked)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.solution
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("stop", chat.usage)
    *chunks, _ = client.completions.create(prompt=expected.question, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.solution

    asked = {"model": "branchwise", "input": expected.question}
    asked["extra_body"] = {"method": "dfs", "budget": 300, "search": {"width": 5}, "seed": 4}
    response = client.responses.create(**asked)
    assert (response.output_text, response.status) == (expected.solution, "completed")
    assert (
        Response.model_validate(response.to_dict()).usage.output_tokens == expected.tokens.sampled
    )
    with client.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == expected.solution


def test_named_searches_are_models_if_their_verifiers_are_loaded(client, models):
    assert [model.id for model in client.models.list()] == ["branchwise", "beam", "vote"]
    assert client.models.retrieve("vote").method == "sample"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/judged")
    reply = client.completions.create(model="vote", prompt="q", seed=2, extra_body=LISTED)
    expected = Solver(models()[0], method="sample", n=3, seed=2, **SMALL).solve("q")
    assert reply.search["candidates"] == expected.row()["candidates"]


def test_lists_of_prompts_token_ids_and_n(client):
    def texts(prompt, seed=5, **more):
        reply = client.completions.create(model="vote", prompt=prompt, seed=seed, **more)
        assert [choice.index for choice in reply.choices] == [*range(len(reply.choices))]
        return [choice.text for choice in reply.choices]

    two, ids = QUESTIONS[:2], [tokenizer().encode(question) for question in QUESTIONS[:2]]
    alone = [texts(question, seed)[0] for question in two for seed in (5, 6)]
    assert len({*alone}) == 4 and texts(two, n=2) == texts(ids, n=2) == alone
    assert texts(ids[0]) == alone[:1]
    streamed = [""] * 4
    for chunk in client.completions.create(model="vote", prompt=two, seed=5, n=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone
    assert len(texts(QUESTIONS[: BATCH + QUEUE + 1], max_tokens=2)) == BATCH + QUEUE + 1


def test_a_request_is_told_its_seed_and_temperature_0_is_a_repeatable_search(client):
    def ask(**more):
        return client.completions.create(model="vote", prompt="q", extra_body=LISTED, **more).search

    first, second = ask(), ask()
    assert first["seed"] != second["seed"] and first["candidates"] != second["candidates"]
    assert ask(seed=first["seed"])["candidates"] == first["candidates"] and not first["notes"]
    cold = ask(temperature=0)
    assert ask(temperature=0)["candidates"] == cold["candidates"]
    assert len({candidate["solution"] for candidate in cold["candidates"]}) == 3
    assert cold["temperature"] == 1 and "repeatable search, at temperature 1" in cold["notes"][0]


def test_a_setting_that_the_method_ignores_is_noted(client):
    extra = {"method": "greedy", "search": {"width": 2}}
    reply = client.completions.create(model="beam", prompt="q", temperature=0, extra_body=extra)
    assert reply.search["notes"] == ["method=greedy ignores width"]


@pytest.mark.parametrize("method", ["beam", "mcts", "sample", "greedy"])
@pytest.mark.parametrize("limit", [{"max_tokens": 2}, {"budget": 2}])
def test_a_search_that_is_cut_returns_its_best_text(client, method, limit):
    asked = {"model": "branchwise", "prompt": QUESTIONS[:6], "seed": 1}
    choices = client.completions.create(**asked, extra_body={"method": method} | limit).choices
    cut = [choice for choice in choices if choice.finish_reason == "length"]
    assert method == "greedy" or sum(bool(choice.text) for choice in cut) >= min(len(cut), 3)
    assert all(choice.search["status"] in ("budget", "unfinished") for choice in cut)


def test_fields_that_change_nothing_are_taken(url):
    plain = {"model": "vote", "seed": 0, "messages": [{"role": "user", "content": "q"}]}
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}}
    neutral |= {"store": False, "metadata": {"a": "b"}, "logit_bias": {}, "top_logprobs": None}
    neutral |= {"top_k": -1, "frequency_penalty": 0.0, "stop": None, "stream_options": None}
    turn = {"role": "user", "content": [{"type": "text", "text": "q"}], "refusal": None}
    neutral["messages"] = [{"role": "system", "content": ""}, turn]
    one, other = (call(url, "/v1/chat/completions", body) for body in (plain, plain | neutral))
    assert other[0] == 200
    assert (
        len({json.loads(text)["choices"][0]["message"]["content"] for _, text in (one, other)}) == 1
    )


def test_with_32_clients_none_is_lost_and_the_answers_are_those_of_solve(client, models):
    def ask(question):
        return client.completions.create(model="branchwise", prompt=question, seed=1)

    with ThreadPoolExecutor(32) as threads:
        replies = [*threads.map(ask, QUESTIONS)]
    expected = Solver(*models(), seed=1, **SMALL).solve_many(QUESTIONS)
    found = [(reply.search["answer"], reply.usage.completion_tokens) for reply in replies]
    assert (
        sum(a == (b.answer, b.tokens.sampled) for a, b in zip(found, expected, strict=True)) >= 98
    )


def test_steps_are_scored_as_in_search(url, models):
    solver = Solver(*models(), **SMALL)
    status, text = call(url, "/v1/score", {"question": "q", "steps": ["it is 19.", "yes"]})
    codec, verifier = solver.engine.policy.codec, solver.engine.verifier
    node = solver.tree("q").root
    node.step = node.step._replace(tokens=node.step.tokens + codec.steps(["it is 19.\n"], False)[0])
    (expected,) = verifier.score([(node, Job(None).verifier_meter)])
    first, _ = json.loads(text)["data"]
    assert status == 200 and first["score"] == pytest.approx(expected.mean, abs=1e-4)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"model": "models/policy"}, 404, "has only 'branchwise', 'beam'"),
        ({"method": "os:system"}, 400, "unknown method 'os:system'"),
        ({"search": {"verifier": "/tmp"}}, 400, "unknown setting 'verifier'"),
        ({"search": {"merge": "embedding"}}, 400, "needs an embedder"),
        ({"budget": 10**9}, 400, "the largest budget"),
        ({"tools": [{"type": "function"}]}, 400, "tools: this server cannot"),
        ({"echo": True}, 400, "echo: this server cannot"),
        ({"logprobs": 1}, 400, "logprobs: this server cannot"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty: this server cannot"),
        ({"temprature": 1}, 400, "did you mean 'temperature'"),
        ({"\ud800": 1}, 400, "unknown setting"),
        ({"search": {"\ud800": 1}}, 400, "unknown setting"),
        ({"model": "\ud800"}, 400, "model"),
        ({"prompt": [10**6]}, 400, "has no token 1000000"),
        ({"prompt": ["q"] * 65, "n": 2}, 400, "prompts times n is at most 128"),
        ({"prompt": " "}, 400, "is empty"),
        ({"prompt": "\ud800"}, 400, "prompt"),
        ({"prompt": "a " * 999}, 400, "do not fit the context"),
        ({"prompt": "a" * 20_000}, 413, "over 20000 bytes"),
    ],
)
def test_a_bad_request_gets_openais_error_shape(url, body, status, message):
    found, text = call(url, "/v1/completions", {"model": "branchwise", "prompt": "q"} | body)
    error = json.loads(text)["error"]
    assert found == status and message in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


def test_the_key_guards_all_but_health_and_is_needed_beyond_loopback(url, cli, models):
    statuses = [call(url, path, key="wrong")[0] for path in ("/v1/models", "/metrics", "/health")]
    assert statuses == [401, 401, 200]
    error = cli("serve", "--policy", models()[0], "--host", "192.0.2.1", status=2).err
    assert "set BRANCHWISE_API_KEY" in error


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_the_work_of_clients_that_left_is_dropped(url, client, stream):
    request = raw_request({"model": "branchwise", "prompt": "q", "stream": stream} | ENDLESS, KEY)
    with ExitStack() as clients:
        for _ in range(BATCH + QUEUE):
            connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
            clients.enter_context(connection).sendall(request)
        until(lambda: (gauge(url, "running"), gauge(url, "waiting")) == (BATCH, QUEUE))
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="branchwise", prompt="q")
    until(lambda: gauge(url, "running") == gauge(url, "waiting") == 0)
    assert client.completions.create(model="branchwise", prompt="q").usage.completion_tokens


@pytest.mark.slow
def test_sigterm_ends_it_while_a_body_is_half_sent_and_a_search_runs(models, tmp_path):
    command = ["branchwise", "serve", "--policy", models()[0], "--port", port := free_port()]
    with running(*command, "--max-budget", 10**8, cwd=tmp_path) as server, ExitStack() as clients:
        until(lambda: get(f"http://127.0.0.1:{port}/health"))
        whole = raw_request({"model": "branchwise", "prompt": "q"} | ENDLESS)
        for sent in (whole[:-9], whole):
            clients.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(sent)
        until(lambda: gauge(f"http://127.0.0.1:{port}", "running"))
        server.terminate()
        assert server.wait(25) in (0, -signal.SIGTERM)  # sooner than the limit on a body


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(models, tmp_path):
    (policy, verifier), port = models(), free_port()
    command = ["branchwise", "serve", "--policy", policy, "--verifier", verifier, "--port", port]
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def map_body(context, body):  # or nearly all would end at the model's name\n"
        "    named = isinstance(body, dict) and 'model' in body\n"
        "    return body | {'model': 'branchwise'} if named else body\n"
    )
    with running(*command, "--max-budget", 40, cwd=tmp_path):
        until(lambda: get(f"http://127.0.0.1:{port}/health"))
        options = ["--checks", "not_a_server_error", "--max-examples", 100, "--seed", 0]
        schema, hooks = f"http://127.0.0.1:{port}/openapi.json", tmp_path / "hooks.py"
        run("schemathesis", "run", schema, *options, cwd=tmp_path, SCHEMATHESIS_HOOKS=hooks)
        assert "branchwise_searches_total{" in get(f"http://127.0.0.1:{port}/metrics")
        foreign = urllib.request.Request(schema, headers={"host": "evil.example"})
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(foreign)
