"""`branchwise serve`, as a real process, through the official client."""

import json
import re
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from commands import get, run, running, until
from llamacpp import free_port
from tiny import QUESTIONS

from branchwise import Solver
from branchwise.engine.scheduler import Job
from branchwise.search.requests import Embed
from branchwise.server.worker import Worker

SMALL = {"max_tokens": 24, "step_tokens": 6, "beam": 2}
KEY, BATCH, QUEUE = "sesame", 24, 10
ENDLESS = {"method": "sample", "budget": 10**8}


@pytest.fixture(scope="module")
def url(models, tmp_path_factory):
    (policy, verifier), port = models(), free_port()
    command = ["branchwise", "serve", "--policy", policy, "--verifier", verifier, "--port", port]
    command += ["--max-queue", QUEUE, "--max-budget", 10**8, "--max-bytes", 20_000]
    command += [f"--set={key}={value}" for key, value in (SMALL | {"batch": BATCH}).items()]
    with running(*command, cwd=tmp_path_factory.mktemp("serve"), BRANCHWISE_API_KEY=KEY):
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
    assert [model.id for model in client.models.list()] == ["branchwise"]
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
        ({"model": "models/policy"}, 404, "has only 'branchwise'"),
        ({"method": "os:system"}, 400, "unknown method 'os:system'"),
        ({"search": {"verifier": "/tmp"}}, 400, "unknown setting 'verifier'"),
        ({"search": {"merge": "embedding"}}, 400, "needs an embedder"),
        ({"budget": 10**9}, 400, "the largest budget"),
        ({"tools": []}, 400, "unknown setting 'tools'"),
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
    body = json.dumps({"model": "branchwise", "prompt": "q", "stream": stream} | ENDLESS)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {KEY}\r\n"
    head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    with ExitStack() as clients:
        for _ in range(BATCH + QUEUE):
            connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
            clients.enter_context(connection).sendall((head + body).encode())
        until(lambda: (gauge(url, "running"), gauge(url, "waiting")) == (BATCH, QUEUE))
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="branchwise", prompt="q")
    until(lambda: gauge(url, "running") == gauge(url, "waiting") == 0)
    assert client.completions.create(model="branchwise", prompt="q").usage.completion_tokens


def test_a_failure_of_the_engine_costs_its_batch_and_not_the_server(models):
    def broken():
        yield Embed(["no embedder is loaded"])

    solver = Solver(*models(), **SMALL)
    worker = Worker(solver.load(), 2, 0)
    assert "needs an embedder" in str(worker.submit(Job(broken())).exception())
    assert worker.submit(Job(solver.search(tree := solver.tree("q")))).exception() is None
    worker.close()
    assert tree.sampled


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
