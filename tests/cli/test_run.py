"""`branchwise run`, over real DVC. The tutorial's test runs a whole pipeline with it."""

import signal

import pytest
from commands import running, until
from workspaces import write_problems

from branchwise.workspace.create import init

STAGE = """
import pathlib, sys, time
from branchwise.progress import notice
print("chatter")
notice("warning: mind this"), notice("it went well")
if sys.argv[1] == "mistaken":
    print("error: row 3 is empty", file=sys.stderr), sys.exit(2)
if sys.argv[1] == "endless":
    pathlib.Path("begun").touch(), time.sleep(600)
assert sys.argv[1] != "broken"
"""


def with_stages(folder, *names):
    init(folder, "smoke")
    (folder / "own.py").write_text(STAGE)
    stages = "".join(f"  {name}: {{cmd: python own.py {name}}}\n" for name in names)
    (folder / "dvc.yaml").write_text(f"stages:\n{stages}")


@pytest.mark.parametrize(
    ("stage", "status", "cause"), [("mistaken", 2, "error: row 3"), ("broken", 1, "AssertionError")]
)
def test_a_failure_shows_its_cause_and_keeps_its_status(cli, tmp_path, stage, status, cause):
    with_stages(tmp_path, "fine", stage)
    warning, fine, *rest = cli("run", status=status).err.splitlines()
    assert warning == "warning: mind this" and fine.split()[0] == "fine"
    assert fine.endswith("it went well") and "1/2" in fine
    assert any(line.startswith(cause) for line in rest) and "run.log" in rest[-1]
    assert len(rest) == 2 or stage == "broken"


def test_ctrl_c_says_how_to_go_on(tmp_path):
    with_stages(tmp_path, "endless")
    with running("branchwise", "run", cwd=tmp_path, log=tmp_path / "log") as command:
        until((tmp_path / "begun").exists)
        command.send_signal(signal.SIGINT)
        assert command.wait(60) == 130
    assert (tmp_path / "log").read_text().endswith("The same command continues from here.\n")


def test_other_options_than_a_workspaces_own_are_refused(cli, models, tmp_path, monkeypatch):
    monkeypatch.setattr("branchwise.cli.run._reproduce", lambda *_: 7)
    write_problems(file := tmp_path / "in.csv", lambda _: 1, 30)
    command = ["run", "w", "--model", models()[0], "--data", file, "--hours", 2]
    assert "name a folder" in cli("run", status=2).err
    assert "give --model and --data" in cli("run", "w", status=2).err
    cli(*command, status=7), cli(*command, status=7), cli("run", "w", "--hours", 2, status=7)
    assert "whatever the --recipe" in cli("run", "w", "--recipe", "smoke", status=7).err
    assert "another `hours`" in cli(*command[:-1], 3, status=2).err
    write_problems(file, lambda _: 2, 30)
    assert "has other problems" in cli(*command, status=2).err
