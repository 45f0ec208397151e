"""Workspaces of the first release, under today's code."""

import io
import json
import shutil
import subprocess
import sys
import tarfile

import pytest
from commands import ROOT, rows, run, stages_run
from ruamel.yaml import YAML

from branchwise import InputError
from branchwise.files import fingerprint
from branchwise.stages.runtime import StageRun
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params
from branchwise.workspace.template import check_current
from branchwise.workspace.upgrade import three_way, upgrade

FIRST_RELEASE = "5cca8f4"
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


def install(source, site):
    shutil.rmtree(site, ignore_errors=True)
    options = ["--no-deps", "--no-cache", "--compile-bytecode", "--python", sys.executable]
    run("uv", "pip", "install", *options, "--target", site, source)


@pytest.mark.slow
@pytest.mark.xdist_group("first release")
def test_a_finished_workspace_of_the_first_release_is_upgraded_and_nothing_is_retrained(tmp_path):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this clone lacks the history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "first", filter="data")
    install(tmp_path / "first", site := tmp_path / "site")
    workspace = tmp_path / "workspace"

    def do(*command, **options):
        return run(*command, cwd=workspace, PYTHONPATH=site, **options)

    run("python", "-m", "branchwise", "init", workspace, "--recipe", "smoke", PYTHONPATH=site)
    (workspace / "stages/own.py").write_text(OWN_SCRIPT)
    with (workspace / "stages/report.py").open("a") as script:
        script.write("print('mine')\n")
    pipeline = YAML().load(workspace / "dvc.yaml")
    pipeline["stages"]["own"], pipeline["stages"]["sft"]["meta"]["gpus"] = OWN_STAGE, 4
    YAML().dump(pipeline, workspace / "dvc.yaml")
    do("dvc", "repro")

    def solved():
        done = do("branchwise", "solve", "--input", "data/problems/test.jsonl", "--limit", 3)
        return [[one["solution"] for one in row["candidates"]] for row in rows(done.stdout)], done

    def stored():
        return [fingerprint(workspace / name) for name in ("models", "rounds", "data/problems")]

    answers, before = solved()[0], stored()
    install(ROOT, site)
    again, done = solved()
    assert again == answers and "branchwise upgrade" in done.stderr
    assert "| ensemble " in do("branchwise", "report").stdout
    assert stored() == before

    said = do("branchwise", "upgrade").stdout
    assert "would run: report." in said and "You had edited stages/report.py" in said
    assert "stages/own.py imports branchwise.pipeline" in said
    assert "mine" in next(workspace.glob("stages/report.py.yours-*")).read_text()
    stages = YAML().load(workspace / "dvc.yaml")["stages"]
    assert stages["own"] == OWN_STAGE and stages["sft"]["meta"]["gpus"] == 4
    assert stages_run(do("dvc", "repro")) == ["report"]
    again, done = solved()
    assert again == answers and "upgrade" not in done.stderr
    assert "| ensemble " in do("branchwise", "report").stdout
    assert stored()[1:] == before[1:] and "would run: nothing" in do("branchwise", "upgrade").stdout

    # A new round builds on the old ones' tables.
    change_params(workspace, {"rounds.r3": {"after": "rounds/r2"}})
    added = stages_run(do("dvc", "repro", "reverify@r3"))
    assert added == ["collect@r3", "distil@r3", "reverify@r3"]
