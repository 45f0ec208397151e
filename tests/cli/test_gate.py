"""`branchwise compare`, and the workflow that runs it."""

import json
import shutil

import pytest
import torch
from commands import ROOT, commit, program, run
from safetensors.torch import load_file, save_file
from workspaces import with_models

from branchwise.files import write_json, write_jsonl
from branchwise.models.cards import CARD
from branchwise.models.loading import adapter_chain
from branchwise.workspace.changed_models import changed_since
from branchwise.workspace.create import init
from branchwise.workspace.params import read_yaml


def results(path, right, tokens, questions=range(100)):
    rows = (
        {"question": str(n), "correct": n < right, "tokens": {"sampled": tokens}} for n in questions
    )
    write_jsonl(path, rows)
    return path


@pytest.mark.parametrize(
    ("right", "tokens", "options", "status"),
    [
        (48, 110, [], 0),
        (47, 100, [], 1),
        (90, 111, [], 1),
        (40, 150, ["--accuracy-margin", 0.1, "--token-margin", 0.5], 0),
    ],
)
def test_a_change_beyond_a_margin_fails(cli, tmp_path, right, tokens, options, status):
    old, new = results(tmp_path / "a.jsonl", 50, 100), results(tmp_path / "b.jsonl", right, tokens)
    printed = cli("compare", old, new, *options, status=status).out
    assert f"{right - 50:+.2f}" in printed and ("regression" in printed) == bool(status)


def test_results_on_other_problems_or_without_answers_are_refused(cli, tmp_path):
    old, new = results(tmp_path / "a.jsonl", 1, 1), results(tmp_path / "b.jsonl", 1, 1, range(99))
    assert "only one side has 1 of the problems" in cli("compare", old, new, status=2).err
    new.write_text(new.read_text().replace("true", "null"))
    assert "b.jsonl, line 1: expected a row" in cli("compare", old, new, status=2).err


def damage(policy):
    weights = load_file(policy / "model.safetensors")
    weights["lm_head.weight"] = torch.roll(weights["lm_head.weight"], 1, 0)
    save_file(weights, policy / "model.safetensors")


def test_the_gate_passes_a_checkpoint_against_itself_and_fails_a_damaged_one(cli, taught, tmp_path):
    with_models(tmp_path, *taught)
    assert "**Passed** on 24" in cli("compare", "models/policy", "models/policy").out
    assert "**Passed**" in cli("compare", *["models/verifiers/value"] * 2).out
    damage(shutil.copytree(taught[0], tmp_path / "new"))
    assert "**Failed**" in cli("compare", "models/policy", "new", status=1).out


@pytest.mark.slow
def test_the_workflows_commands_gate_a_changed_pointer_in_a_fresh_clone(taught, tmp_path):
    origin = with_models(tmp_path / "origin", *taught)
    (origin / "dvc.yaml").write_text("stages: {}\n")
    run("dvc", "remote", "add", "--default", "store", tmp_path / "store", cwd=origin)

    def publish():
        run("dvc", "add", "models/policy", "models/verifiers/value", "data/problems", cwd=origin)
        run("dvc", "push", cwd=origin)
        return commit(origin)

    def workflow(base, status):
        clone, summary = tmp_path / f"clone-{status}", tmp_path / f"summary-{status}"
        run("git", "clone", origin, clone)
        steps = read_yaml(clone / ".github/workflows/gate.yml")["jobs"]["compare"]["steps"]
        script = "\n".join(s["run"] for s in steps if "run" in s and s["name"] != "Install")
        variables = {"BASE": base, "GITHUB_STEP_SUMMARY": summary}
        run("bash", "-eo", "pipefail", "-c", script, cwd=clone, status=status, **variables)
        return summary.read_text()

    first = publish()
    (origin / "models/policy/notes.txt").write_text("the same weights")
    second = publish()
    assert workflow(first, 0).count("**Passed**") == 1
    damage(origin / "models/policy")
    publish()
    assert "**Failed**" in workflow(second, 1)


def test_a_changed_adapter_is_fetched_with_its_old_base_and_a_rounds_verifiers_count(tmp_path):
    init(tmp_path, "custom")
    (tmp_path / "dvc.yaml").write_text("stages: {}\n")
    verifiers = "rounds/r1/models/verifiers"

    def publish(version):
        write_json(tmp_path / "models/base/config.json", {"version": version})
        adapter = {"base_model_name_or_path": "models/base", "version": version}
        write_json(tmp_path / "models/policy/adapter_config.json", adapter)
        write_json(tmp_path / verifiers / "value" / CARD, {"version": version})
        run("dvc", "add", "models/base", "models/policy", verifiers, cwd=tmp_path)
        return commit(tmp_path)

    first, _ = publish(1), publish(2)
    policy, verifier = changed_since(tmp_path, first, tmp_path / ".progress/old")
    assert verifier[1] == tmp_path / verifiers / "value"
    assert json.loads((adapter_chain(policy[0])[0] / "config.json").read_text()) == {"version": 1}


def test_actionlint_accepts_the_workflows():
    run(program("actionlint"), *(ROOT / ".github/workflows").glob("*.yml"))


@pytest.mark.parametrize(("right", "count"), [(3, 6), (0, 100)])
def test_the_gate_passes_nothing_without_evidence(cli, tmp_path, right, count):
    same = results(tmp_path / "a.jsonl", right, 100, range(count))
    printed = cli("compare", same, same, status=1).out
    assert "**Too few to tell**" in printed
    assert "+0.00 to +0.00" not in next(line for line in printed.splitlines() if "accuracy" in line)
