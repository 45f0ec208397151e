"""Bundles: what they hold, what they may not do, and their promotion."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM
from workspaces import with_models

from branchwise import InputError, Problem, Solver, train_policy, train_verifier
from branchwise.cli.options import workspace_for
from branchwise.cli.solvers import build_solver
from branchwise.files import read_jsonl, write_json
from branchwise.models.cards import PolicyCard
from branchwise.models.loading import load_model
from branchwise.solver.shelf import Shelf
from branchwise.tasks.store import save_problems
from branchwise.workspace import layout
from branchwise.workspace.editing import change_params

REVISION = "1" * 40


def on_the_hub(folder, name, cache):
    """Into the Hub's cache, as a download would leave it."""
    home = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, home / "snapshots" / REVISION)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(REVISION)


@pytest.fixture
def workspace(cli, taught, tmp_path, monkeypatch):
    """With an adapter on its base, a probe, and a calibrated vote."""
    monkeypatch.chdir(with_models(tmp_path / "w", *taught))
    layout.POLICY.rename(layout.BASE)
    rows = [
        {"question": q, "gold": "7", "solution": "The answer is 7."} for q in tiny.QUESTIONS[:8]
    ]
    train_policy(
        layout.BASE, rows, layout.POLICY, lora={}, steps=2, learning_rate=0.01, precision="float32"
    )
    shutil.rmtree(layout.VERIFIERS / "value")
    tiny.make_probe(layout.VERIFIERS / "value", layout.POLICY)
    vote = {"method": "sample", "n": 3, "verifier": "value", "normalise": "odds"}
    change_params(Path(), {"searches.beam": vote | {"calibration": [0, 1, 2]}, "task": {}})
    return tmp_path / "w"


def rows_of(solver):
    return [result.row() for result in solver.solve_many(tiny.QUESTIONS[:10])]


def test_a_bundle_answers_as_its_workspace_did(workspace, cli, tmp_path, monkeypatch):
    expected = rows_of(build_solver(workspace_for(None)))
    assert "no figures" in cli("bundle", "../b").err
    assert "not empty" in cli("bundle", "../b", status=2).err
    merged = load_model(layout.POLICY).state_dict()
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(workspace)
    assert rows_of(Solver.from_bundle("b")) == expected and expected[0]["confidence"]
    assert "confidence" in cli("solve", "--bundle=b", tiny.QUESTIONS[0]).err
    assert "greedy" in cli("solve", "--bundle=b", "--method=greedy", tiny.QUESTIONS[0]).err
    assert "--policy does not go" in cli("solve", "--bundle=b", "--policy=x", "q", status=2).err
    assert not any(str(tmp_path).encode() in f.read_bytes() for f in Path("b").rglob("*.*"))

    cli("export", "b", "plain")
    exported = AutoModelForCausalLM.from_pretrained("plain").state_dict()
    assert all(torch.equal(exported[name], weight) for name, weight in merged.items())
    assert not Path("plain/adapter_config.json").exists()

    next(Path("b").rglob("head.safetensors")).write_bytes(b"")
    assert "is damaged" in cli("solve", "--bundle=b", "q", status=2).err
    assert "no such bundle" in cli("solve", "--bundle=c", "q", status=2).err
    assert "not a bundle" in cli("solve", "--bundle=plain", "q", status=2).err


def test_a_base_from_the_hub_is_named_and_a_bundle_loads_from_there(
    workspace, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    on_the_hub(layout.BASE, "someone/tiny", tmp_path / "hub")
    PolicyCard.find(layout.BASE).model_copy(update={"identity": "someone/tiny"}).save(layout.BASE)
    write_json(
        layout.lineage_of("base"), {"format_version": 1, "models": {"someone/tiny": REVISION}}
    )
    cli("bundle", "b")
    assert not [*Path("b").rglob("model.safetensors")]
    assert f"someone/tiny@{REVISION}" in Path("b/README.md").read_text()
    on_the_hub("b", "someone/bundle", tmp_path / "hub")
    assert rows_of(Solver.from_bundle("someone/bundle")) == rows_of(
        build_solver(workspace_for(None))
    )


def test_a_reward_function_travels_and_runs_only_if_trusted(workspace, cli, tmp_path, monkeypatch):
    Path("judge.py").write_text("def same(gold, answer):\n    return gold == answer\n")
    change_params(Path(), {"task.grader": "judge:same"})
    monkeypatch.setattr(sys, "path", [*(before := sys.path)])
    expected = rows_of(build_solver(workspace_for(None)))
    cli("bundle", "../b")
    monkeypatch.chdir(tmp_path)
    sys.path[:] = before
    del sys.modules["judge"]
    assert rows_of(Solver.from_bundle("b")) == expected and "judge" not in sys.modules
    graded = Problem(tiny.QUESTIONS[0], expected[0]["answer"])
    with pytest.raises(InputError, match="trust it"):
        Solver.from_bundle("b").solve(graded)
    assert Solver.from_bundle("b", trust=True).solve(graded).correct
    del sys.modules["judge"]


def test_a_strangers_bundle_runs_no_code_and_names_no_host_or_file(workspace, cli):
    cli("bundle", "b")
    stored = json.loads(Path("b/bundle.json").read_text())
    Path("trap.py").write_text("raise SystemExit('it ran')")
    risky = [{"method": "trap:x"}, {"aggregate": "trap:x"}, {"verifier": ["function:trap:x"]}]
    risky += [{"backend": "trap:x"}, {"backend": "chat", "urls": ["http://127.0.0.1:1"]}]
    risky += [{"trust_remote_code": True}, {"keep_draws": "x"}, {"verifier": ["../models/base"]}]
    changes = [{"settings": stored["settings"] | one} for one in risky]
    changes += [{"task": stored["task"] | {key: "trap:x"}} for key in ("name", "grader")]
    changes += [{"policy": "/tmp"}, {"contents": {"../models": ""}}]
    for change in changes:
        write_json(Path("b/bundle.json"), stored | change)
        with pytest.raises(InputError, match=r"add --trust|which is not in it|should match"):
            Solver.from_bundle("b")


def test_only_a_clearly_better_bundle_is_promoted_and_one_command_goes_back(workspace, cli):
    def bundled(name, most_tokens):
        change_params(
            Path(), {"search.max_tokens": most_tokens, "searches.beam": {"method": "greedy"}}
        )
        cli("bundle", name)
        return Solver.from_bundle(name).bundle.id

    shutil.rmtree(layout.POLICY)
    shutil.copytree(layout.BASE, layout.POLICY)
    mute, twin, good, shelf = (
        bundled("mute", 1),
        bundled("twin", 13),
        bundled("good", 12),
        Shelf(layout.BUNDLES),
    )
    assert "no earlier bundle" in cli("promote", "--back", status=2).err
    assert "neither solves any" in cli("promote", "mute", status=1).out
    cli("promote", "mute", "--force")
    assert "has not passed" in cli("promote", status=1).out  # for its tokens
    assert f"is better than {mute}" in cli("promote", "--token-margin=99").out
    assert "already" in cli("promote", "good").out
    assert "not clearly better" in cli("promote", "twin", status=1).out
    assert "regression" in cli("promote", "mute", status=1).out
    assert "regression" in cli("compare", "good", "mute", status=1).out
    assert (
        Solver.from_bundle(layout.BUNDLES).bundle.id == good and not (shelf.folder / twin).exists()
    )
    cli("promote", "--back")
    assert shelf.promoted().name == mute and "withdrawn" in cli("promote", status=1).out
    save_problems(layout.VALIDATION, [("", Problem(q, "19")) for q in tiny.QUESTIONS[:5]])
    assert "Too few" in cli("promote", "twin", "--token-margin=99", status=1).out


def test_learn_keeps_the_last_word_on_each_solution(workspace, cli):
    Path("a.csv").write_text("question,solution,correct\nq,x,true\nr,y,false\n")
    Path("b.csv").write_text("question,solution,correct,gold\nq,x,false,3\n")
    assert "Added nothing" in cli("learn", "a.csv", "--least=3").out
    assert "Added 2" in cli("learn", "a.csv").out and "Added nothing" in cli("learn", "a.csv").out
    cli("learn", "b.csv")
    Path("c.csv").write_text("question,solution,correct\ns,z,true\nt,z,perhaps\n")
    assert "c.csv, line 3" in cli("learn", "c.csv", status=2).err
    kept = [(row["question"], row["correct"], row["gold"]) for row in read_jsonl(layout.FEEDBACK)]
    assert kept == [("r", False, None), ("q", False, "3")]


def test_a_verifier_learns_from_a_column_of_verdicts(taught, tmp_path):
    rows = [
        {"question": question, "solution": f"It is {n}.", "correct": ("no", "yes", "")[n]}
        for question in tiny.QUESTIONS[:20]
        for n in range(3)
    ]
    solver = Solver(taught[0], train_verifier(taught[0], rows, tmp_path / "probe"))
    wrong, right = solver.score(tiny.QUESTIONS[30], ["It is 0.", "It is 1."])
    assert wrong < 0.5 < right
