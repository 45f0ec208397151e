"""Workspaces of earlier releases, under today's code.

Each archive is the recipe `smoke`, run to its end by that release, with the rows that its `solve`
gave. The data docs and model cards, which libraries write, are emptied.
"""

import json
import tarfile
from pathlib import Path

import pytest
from commands import rows, run, stages_run
from ruamel.yaml import YAML

from branchwise import InputError
from branchwise.files import fingerprint, read_jsonl
from branchwise.migrations.template import three_way
from branchwise.migrations.upgrade import upgrade
from branchwise.stages.runtime import StageRun
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params
from branchwise.workspace.template import check_current

OWN_SCRIPT = """\
from branchwise.pipeline.stage import stage
from branchwise.files import load_table, write_json
from branchwise.pipeline import layout

with stage() as params:
    write_json(layout.METRICS.with_name("own.json"), [params.seed, len(load_table(layout.LABELS))])
"""
OWN_STAGE = {
    "cmd": "python stages/own.py",
    "deps": ["stages/own.py", "data/labels.parquet"],
    "outs": ["reports/own.json"],
}


def test_a_merge_keeps_what_the_user_added_changed_and_removed():
    given = {"a": {"deps": ["x", "old"], "gpus": 1}, "b": 1, "c": 1, "d": 1}
    users = {"a": {"deps": ["x", "old", "mine"], "gpus": 4}, "b": 1, "d": 1, "own": 1}
    new = {"a": {"deps": ["new", "x"], "gpus": 1}, "b": 2, "c": 1, "added": 1}
    merged = {"a": {"deps": ["new", "x", "mine"], "gpus": 4}, "b": 2, "added": 1, "own": 1}
    assert three_way(given, users, new) == merged == three_way(given, merged, new)


def test_a_later_release_stops_the_pipeline_and_an_upgrade_carries_progress_over(
    tmp_path, monkeypatch
):
    init(tmp_path, "smoke")
    monkeypatch.chdir(tmp_path)
    record = json.loads((tmp_path / "workspace.json").read_text())
    (tmp_path / "workspace.json").write_text(json.dumps(record | {"branchwise": "0.1.9"}))
    with pytest.raises(InputError, match=r"from branchwise 0\.1\.9.*branchwise upgrade"):
        check_current(tmp_path)
    of_other_code = StageRun("rollouts").identify().partition("-")[0] + "-earlier"
    (work := tmp_path / ".progress/rollouts" / of_other_code / "work").parent.mkdir(parents=True)
    work.touch()
    assert upgrade(tmp_path).notes == []
    check_current(tmp_path)
    with StageRun("rollouts").resumable() as scratch:
        assert [path.name for path in scratch.iterdir()] == ["work"]


def unpacked(release, folder):
    with tarfile.open(Path(__file__).with_name(f"workspace-{release}.tar.xz")) as files:
        files.extractall(folder, filter="data")
    run("git", "init", cwd=folder)
    return lambda *command: run(*command, cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_finished_workspace_is_upgraded_and_nothing_is_trained_again(tmp_path, release):
    do = unpacked(release, tmp_path)

    def solutions(found):
        return [[one["solution"] for one in row["candidates"]] for row in found]

    def solve():
        done = do("branchwise", "solve", "--input", "data/problems/test.jsonl", "--limit", 3)
        assert solutions(rows(done.stdout)) == solutions(read_jsonl(tmp_path / "solved.jsonl"))
        return done.stderr

    def stored():
        made = [*tmp_path.rglob("*.safetensors"), *tmp_path.glob("data/problems/*")]
        return fingerprint(*sorted(made), tmp_path / "data/labels.parquet")

    before = stored()
    assert "branchwise upgrade" in solve() and "| ensemble " in do("branchwise", "report").stdout
    assert "would run: report." in do("branchwise", "upgrade").stdout
    assert stages_run(do("dvc", "repro")) == ["report"]
    assert (
        "upgrade" not in solve() and "| ensemble " in (tmp_path / "reports/results.md").read_text()
    )
    assert stored() == before and "would run: nothing" in do("branchwise", "upgrade").stdout

    if release == "0.1":  # a new round builds on the old ones' tables
        change_params(tmp_path, {"rounds.r3": {"after": "rounds/r2"}})
        added = stages_run(do("dvc", "repro", "reverify@r3"))
        assert added == ["collect@r3", "distil@r3", "reverify@r3"]
    else:  # the choice stands, and a new search replays the pool
        assert json.loads((tmp_path / "reports/choices/vote.json").read_text())["chosen"] == "plain"
        change_params(tmp_path, {"searches.new": {"method": "sample", "n": 3}})
        assert stages_run(do("dvc", "repro", "search@new")) == ["choose@new", "search@new"]
        summary = json.loads((tmp_path / "reports/runs/new/summary.json").read_text())
        assert summary["replayed_tokens"] == summary["tokens"] > 0


def test_the_users_edits_survive_an_upgrade(tmp_path):
    unpacked("0.1", tmp_path)
    (tmp_path / "stages/own.py").write_text(OWN_SCRIPT)
    with (tmp_path / "stages/report.py").open("a") as script:
        script.write("print('mine')\n")
    pipeline = YAML().load(tmp_path / "dvc.yaml")
    pipeline["stages"]["own"], pipeline["stages"]["sft"]["meta"]["gpus"] = OWN_STAGE, 4
    YAML().dump(pipeline, tmp_path / "dvc.yaml")

    done = upgrade(tmp_path)
    said = " ".join(done.notes)
    assert {*done.rerun} == {"own", "report"} and "You had edited stages/report.py" in said
    assert "stages/own.py imports branchwise.pipeline" in said
    assert "mine" in next(tmp_path.glob("stages/report.py.yours-*")).read_text()
    stages = YAML().load(tmp_path / "dvc.yaml")["stages"]
    assert stages["own"] == OWN_STAGE and stages["sft"]["meta"]["gpus"] == 4


def test_an_interrupted_upgrade_loses_neither_results_nor_progress(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    unpacked("0.2", tmp_path)
    monkeypatch.chdir(tmp_path)
    (work := StageRun("label").scratch() / "work").parent.mkdir(parents=True)
    work.touch()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("branchwise.workspace.dvc_internals.commit", interrupted)
        upgrade(tmp_path)
    assert upgrade(tmp_path).rerun == ["report"]
    with StageRun("label").resumable() as scratch:
        assert scratch != work.parent and (scratch / "work").exists()
