"""A model's folder is data from a stranger, and a key goes only where its owner sends it."""

import json
import sys

import pytest
import tiny
from servers import serving

from branchwise import InputError, Problem, Solver
from branchwise.engine.policies.openai_client import Servers
from branchwise.engine.settings import EngineSettings
from branchwise.models.cards import CARD
from branchwise.tasks.registry import TaskSettings, describe

PLUGIN = "open('ran', 'w')\ndef reward(solution, gold): return 1\n"


@pytest.fixture
def planted(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "planted", raising=False)
    monkeypatch.setattr("branchwise.plugins._NAMED", set())
    return tmp_path / "ran"


@pytest.mark.parametrize(
    "search",
    [
        {"trust_remote_code": True},
        {"backend": "chat", "urls": "http://127.0.0.1:1/v1", "api_key_variable": "HOME"},
        {"backend": "planted:reward"},
        {"method": "planted:reward"},
        {"aggregate": "planted:reward"},
        {"outcome_verifier": "function:planted:reward"},
        {"embedder": "someone/else"},
        {"keep_draws": "elsewhere"},
    ],
)
def test_a_card_chooses_only_how_to_search(models, tmp_path, planted, search):
    card = tiny.make_verifier(tmp_path / "v", models()[0]) / CARD
    stored = json.loads(card.read_text())
    card.write_text(json.dumps(stored | {"search": search}))
    with pytest.raises(InputError, match="never what code runs"):
        Solver(models()[0], card.parent)
    assert not planted.exists()
    card.write_text(json.dumps(stored | {"search": {"method": "sample", "n": 3}}))
    assert Solver(models()[0], card.parent).settings.n == 3


@pytest.mark.parametrize("key", ["name", "grader"])
def test_a_cards_plug_in_runs_only_if_the_user_names_it(taught, tmp_path, planted, key):
    task = describe(TaskSettings()) | {key: "planted:reward"}
    verifier = tiny.make_verifier(tmp_path / "v", taught[0], task=task)
    assert Solver(taught[0], verifier, method="greedy").solve(tiny.QUESTIONS[0]).answer == "19"
    assert not planted.exists()
    named = Solver(taught[0], verifier, method="greedy", task={"grader": "planted:reward"})
    assert named.solve(Problem(tiny.QUESTIONS[0], "7")).correct


def test_openais_credentials_go_only_to_openai(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "sesame")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Proxy-Key: sesame")
    with serving(lambda *_: (200, b'{"data": []}'), heard := []) as url:
        Solver("m", backend="chat", urls=url).load()
        assert heard
        assert "sesame" not in str(heard)
        Solver("m", backend="chat", urls=url, api_key_variable="OPENAI_API_KEY").load()
        assert heard[-1].count("sesame") == heard[-1].count("Bearer sesame") == 1
    urls = [
        "https://api.openai.com/v1",
        "http://api.openai.com/v1",
        "https://api.openai.com.example/v1",
    ]
    servers = Servers(
        "m", EngineSettings(backend="chat", urls=urls, served_as="m")
    )  # sends nothing
    assert [client.api_key for client in servers._clients] == ["sesame", "none", "none"]
