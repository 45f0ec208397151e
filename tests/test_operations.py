"""Devices, processes, shards and faults, without Prefect."""

import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from commands import run, running, until
from safetensors.torch import load_file
from servers import serving

from branchwise import InputError
from branchwise.files import write_json
from branchwise.journal import Journal
from branchwise.operations.leases import FOLDER_VARIABLE, Cancelled, lease
from branchwise.operations.local import Machine
from branchwise.pipeline import layout
from branchwise.pipeline.editing import change_params
from branchwise.pipeline.operating import FlowSettings
from branchwise.pipeline.tracking import track
from branchwise.pipeline.workspace import init
from branchwise.shards import SHARD_VARIABLE, ShardDone

SLEEPER = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
ONE_DEVICE = FlowSettings(devices=["a"])


@pytest.fixture(autouse=True)
def leases(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "leases"))


def is_free():
    (impatient := threading.Event()).set()
    try:
        with lease(ONE_DEVICE, 1, impatient):
            return True
    except Cancelled:
        return False


def gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("victim", ["stage", "flow"])
def test_when_a_stage_or_its_flow_is_killed_the_stage_ends_and_its_device_is_free(tmp_path, victim):
    flow = (
        "import sys, pathlib; from branchwise.operations.local import *; "
        "Machine(pathlib.Path(), FlowSettings(devices=['a'])).run(sys.argv[1:], print, 1)"
    )
    with running(
        sys.executable, "-c", flow, sys.executable, "-c", SLEEPER, cwd=tmp_path
    ) as process:
        stage = int(until((tmp_path / "pid").read_text))
        assert psutil.Process(stage).environ()["CUDA_VISIBLE_DEVICES"] == "a" and not is_free()
        os.kill(stage if victim == "stage" else process.pid, signal.SIGKILL)
        until(is_free)
        until(lambda: gone(stage))


def test_cancelling_ends_what_runs_and_what_waits(tmp_path):
    machine = Machine(tmp_path, ONE_DEVICE)
    with ThreadPoolExecutor() as threads:
        runs = [
            threads.submit(machine.run, [sys.executable, "-c", SLEEPER], print, 1) for _ in "ab"
        ]
        stage = int(until((tmp_path / "pid").read_text))
        machine.cancelled.set()
    assert all(isinstance(one.exception(), Cancelled) for one in runs) and gone(stage)
    with pytest.raises(InputError, match="needs 2 GPUs, and this machine has 1"):
        machine.run(["true"], print, 2)


def test_shards_divide_the_work_and_the_stage_does_what_they_left(tmp_path, monkeypatch):
    for shard, done in (("0/2", 3), ("1/2", 1)):  # the second is killed early
        monkeypatch.setenv(SHARD_VARIABLE, shard)
        journal = Journal(tmp_path / "j", "job")
        for index in journal.todo(6)[:done]:
            journal.add(index, {"item": index})
        with pytest.raises(ShardDone):
            list(journal)
    with journal.path.open("a") as file:
        file.write('3 {"item"')
    monkeypatch.delenv(SHARD_VARIABLE)
    journal = Journal(tmp_path / "j", "job")
    assert journal.todo(6) == [3, 5] and [row["item"] for row in journal] == [0, 1, 2, 4]


@pytest.fixture
def workspace(tmp_path):
    """Its training has whole batches only, which two processes divide exactly."""
    init(folder := tmp_path / "workspace", "smoke")
    steady = {"steps": 12, "precision": "float32", "optimiser": "adamw", "learning_rate": 1e-3}
    changes = {f"base.{key}": value for key, value in steady.items()}
    changes |= {"sft": {"epochs": 0}, "rounds": {}, "baselines": {}}
    change_params(folder, changes | {"verifiers.value.precision": "float32"})
    run("python", "stages/prepare.py", cwd=folder)
    return folder


@pytest.mark.slow
def test_two_processes_train_what_one_does(workspace):
    files = ["base/model", "verifiers/value/head", "verifiers/value/backbone/model"]

    def weights():
        return [load_file(workspace / f"models/{file}.safetensors") for file in files]

    change_params(workspace, {"verifiers.value.steps": 4})
    for script in ("base", "sft", "rollouts", "label"):
        run("python", f"stages/{script}.py", cwd=workspace)
    run("python", "stages/verifier.py", "value", cwd=workspace)
    alone = weights()
    change_params(workspace, {"compute": {"trainers": 2}})
    assert run("python", "stages/base.py", cwd=workspace).stderr.count("12/12") == 2
    run("python", "stages/verifier.py", "value", cwd=workspace)
    torch.testing.assert_close(weights(), alone, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_training_that_is_killed_resumes_and_a_full_disk_spoils_nothing(workspace):
    change_params(workspace, {"base.steps": 150})
    eager = "import branchwise.training.loop as loop; loop.SECONDS_BETWEEN_CHECKPOINTS = -1; "
    with running("python", "-c", f"{eager}import stages.base", cwd=workspace):
        until(lambda: [*workspace.glob(".progress/base/*/checkpoint-*/complete")])
    assert "resuming after step" in run("python", "stages/base.py", cwd=workspace).stderr

    def stored():
        files = (path for name in ("data", "models") for path in (workspace / name).rglob("*"))
        return {path: path.read_bytes() for path in files if path.is_file()}

    before = stored()
    change_params(workspace, {"seed": 1, "base.steps": 2})
    for script in ("prepare", "base"):  # no file may grow past 8 kB
        failed = run(
            "bash", "-c", f"ulimit -f 8; python stages/{script}.py", cwd=workspace, status=1
        )
        assert "File too large" in failed.stderr
    assert stored() == before


@pytest.mark.slow
def test_an_outage_of_the_tracker_fails_nothing(tmp_path, monkeypatch, capsys):
    init(tmp_path, "smoke")
    monkeypatch.chdir(tmp_path)
    write_json(layout.METRICS, {})
    asked = []
    with serving(lambda path, _: asked.append(path) or (500, json.dumps({}).encode())) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        track(change_params(tmp_path, {}))
        assert not asked and [*tmp_path.glob("wandb/offline-run-*/*.wandb")]
        track(change_params(tmp_path, {"tracking": {"mode": "online", "timeout": 12}}))
    assert asked and "did not take the run" in capsys.readouterr().err
