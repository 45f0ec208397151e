"""Stages that are forked from one process with their imports done."""

import shutil

import psutil
import pytest
from commands import run, running, until
from ruamel.yaml import YAML

from branchwise.runtime.preloading import OWNER
from branchwise.runtime.process import visible_devices
from branchwise.workspace.create import init

STAGE = """
import os, pathlib, psutil, sys, time
from branchwise.runtime.preloading import preloaded

imported = []
name = preloaded(sys.argv[1], imported.append)
print(name, sys.argv[1], os.environ["DVC_STAGE"], *imported)
imported.append("leaked")
pathlib.Path("pids").write_text(f"{os.getpid()} {psutil.Process().parent().ppid()}")
time.sleep(600 * (name == "endless"))
sys.exit(7 * (name == "failing"))
"""
OWNED_BY_DVC = {"CUDA_VISIBLE_DEVICES": "", OWNER: None}


@pytest.fixture
def project(tmp_path):
    run("dvc", "init", "--no-scm", cwd=tmp_path, DVC_NO_ANALYTICS=1)
    run("dvc", "config", "core.check_update", "false", cwd=tmp_path, DVC_NO_ANALYTICS=1)
    (tmp_path / "stage.py").write_text(STAGE)
    names = ("a", "b", "failing", "endless")
    stages = {name: {"cmd": f"python stage.py {name} > {name}.txt"} for name in names}
    YAML().dump({"stages": stages}, tmp_path / "dvc.yaml")
    return tmp_path


def have_ended(pids):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return until(lambda: all(is_gone(int(pid)) for pid in pids.split()))


def test_stages_share_imports_and_nothing_else_and_the_server_ends_with_dvc(project):
    failed = run("dvc", "repro", "a", "b", "failing", cwd=project, status=255, **OWNED_BY_DVC)
    assert "exited with 7" in failed.stderr
    assert [(project / f"{n}.txt").read_text() for n in "ab"] == ["a a a a\n", "b b b a b\n"]
    assert have_ended((project / "pids").read_text())


def test_it_is_off_when_asked(project):
    run("dvc", "repro", "a", cwd=project, BRANCHWISE_PRELOAD=0)
    assert (project / "a.txt").read_text() == "a a a\n"


def test_stages_run_by_themselves_once_an_import_has_started_cuda(project):
    started = "from branchwise.runtime import preloading\npreloading.has_started_cuda = lambda: 1"
    (project / "stage.py").write_text(started + STAGE)
    run("dvc", "repro", "a", "b", cwd=project, **OWNED_BY_DVC)
    assert [(project / f"{n}.txt").read_text() for n in "ab"] == ["a a a\n", "b b b\n"]


ON_A_GPU = """
import os, sys
from branchwise.runtime.preloading import preloaded

def preload(name):
    import branchwise.engine.build, torch
    from trl import SFTTrainer
    if name == "b":
        torch.zeros(1).cuda()

process = os.getpid()
preloaded(sys.argv[1], preload)
import torch
print(process == os.getpid(), torch.ones(1).cuda().item())
"""


@pytest.mark.skipif(not visible_devices(), reason="needs a GPU")
def test_a_forked_stage_can_use_a_gpu_unless_an_import_has(project):
    (project / "stage.py").write_text(ON_A_GPU)
    run("dvc", "repro", "a", "b", cwd=project)
    assert [(project / f"{n}.txt").read_text() for n in "ab"] == ["False 1.0\n", "True 1.0\n"]


def test_a_stage_ends_when_its_command_is_killed(project):
    with running("dvc", "repro", "endless", cwd=project, **OWNED_BY_DVC) as dvc:
        pids = until((project / "pids").read_text)
        below = psutil.Process(dvc.pid).children(recursive=True)
        assert int(pids.split()[1]) not in [process.pid for process in below]  # the server
        below[-1].kill()
        assert have_ended(pids)


def test_an_owners_server_runs_stages_at_once_in_their_own_folders_until_it_ends(project):
    other = shutil.copytree(project, project / "other", ignore=lambda *_: ["other"])
    with running("sleep", 600) as owner:
        shared = {"CUDA_VISIBLE_DEVICES": "", OWNER: owner.pid}
        with running("dvc", "repro", "endless", cwd=project, **shared):
            until((project / "pids").read_text)
            run("dvc", "repro", "a", cwd=other, **shared)
        assert (other / "a.txt").read_text() == "a a a endless a\n"
        assert have_ended((project / "pids").read_text().split()[0])
        server = (other / "pids").read_text()
        run("dvc", "repro", "b", cwd=other, **shared, READ_ON_IMPORT=1)
        assert (other / "b.txt").read_text() == "b b b b\n"
    assert have_ended(server)


def test_what_a_user_adds_to_a_stages_script_runs(tmp_path):
    init(tmp_path, "smoke")
    with (tmp_path / "stages/inputs.py").open("a") as script:
        script.write("print('mine')\n")
    assert "mine" in run("dvc", "repro", "inputs", cwd=tmp_path).stdout
