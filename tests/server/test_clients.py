"""Real clients and evaluation harnesses, as they come, against a running `branchwise serve`."""

import json
import re
import sys

import pytest
from commands import ROOT, get, run, running, until
from llamacpp import free_port

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("clients")]

QUESTION, SOLUTION = "What is 2 plus 17?", "The answer is 19."
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": 1, "OPENAI_API_KEY": "unused"}


@pytest.fixture(scope="module")
def url(taught, tmp_path_factory):
    command = ["branchwise", "serve", "--policy", taught[0], "--verifier", taught[1]]
    command += ["--method=sample", "--set=n=8", "--set=temperature=0.3", "--set=aggregate=majority"]
    # lm-eval takes the model's name for that of its tokenizer.
    with running(
        *command,
        "--name",
        taught[0],
        "--port",
        port := free_port(),
        cwd=tmp_path_factory.mktemp("serve"),
    ):
        until(lambda: get(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    run("uv", "venv", "--python", sys.executable, folder := tmp_path_factory.mktemp("clients"))
    run(
        "uv",
        "pip",
        "install",
        "--python",
        folder,
        "--requirements",
        ROOT / "tests/server/clients.txt",
    )
    return folder


@pytest.fixture
def client(environment, url, tmp_path):
    """Runs a client's command, and checks that the server searched for it."""

    def sampled():
        return float(re.search(r"\nbranchwise_sampled_tokens_total (.*)", get(f"{url}/metrics"))[1])

    def client(*command):
        before, bin = sampled(), environment / "bin"
        variables = OFFLINE | {"OPENAI_BASE_URL": f"{url}/v1", "HOME": tmp_path}
        printed = run(*command, cwd=tmp_path, bin=bin, **variables).stdout
        assert sampled() - before >= 8 * 5
        return printed

    return client


def test_langchain(client, taught):
    script = f"""
from langchain_openai import ChatOpenAI, OpenAI
model = {str(taught[0])!r}
print(*OpenAI(model=model).batch([{QUESTION!r}] * 2), sep="\\n")
print(ChatOpenAI(model=model).invoke({QUESTION!r}).text)
print("".join(chunk.text for chunk in ChatOpenAI(model=model).stream({QUESTION!r})))
print(ChatOpenAI(model=model, use_responses_api=True).invoke({QUESTION!r}).text)
"""
    assert client("python", "-c", script).splitlines() == [SOLUTION] * 5


def test_litellm(client, taught):
    script = f"""
import litellm
model, messages = "openai/{taught[0]}", [{{"role": "user", "content": {QUESTION!r}}}]
print(litellm.completion(model, messages).choices[0].message.content)
chunks = litellm.completion(model, messages, stream=True)
print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
print(litellm.responses({QUESTION!r}, model).output_text)
"""
    assert client("python", "-c", script).count(SOLUTION) == 3  # among its own notices


def test_inspect(client, taught, tmp_path):
    (tmp_path / "sums.py").write_text(f"""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

@task
def sums():
    return Task([Sample({QUESTION!r}, target={SOLUTION!r})], scorer=includes())
""")
    printed = client("inspect", "eval", "sums.py", f"--model=openai/{taught[0]}", "--display=plain")
    assert re.search(r"accuracy +1\.0", printed), printed


@pytest.mark.parametrize(
    ("kind", "route", "flags"),
    [
        ("local-completions", "completions", []),
        ("local-chat-completions", "chat/completions", ["--apply_chat_template"]),
    ],
)
def test_lm_eval(client, url, taught, tmp_path, kind, route, flags):
    (tmp_path / "sums.jsonl").write_text(json.dumps({"question": QUESTION, "answer": SOLUTION}))
    task = {"task": "sums", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": "sums.jsonl"}, "output_type": "generate_until"}
    task |= {"doc_to_text": "question", "doc_to_target": "answer"}
    task["metric_list"] = [{"metric": "exact_match"}]
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    arguments = f"--model_args=model={taught[0]},base_url={url}/v1/{route}"
    printed = client("lm-eval", f"--model={kind}", arguments, "--tasks=sums.yaml", *flags)
    assert re.search(r"exact_match\|↑ *\| *1\|", printed), printed
