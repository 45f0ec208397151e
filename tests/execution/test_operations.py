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
from branchwise.execution.leases import FOLDER_VARIABLE, Cancelled, lease
from branchwise.execution.machine import Machine
from branchwise.files import write_json
from branchwise.journal import Journal
from branchwise.runtime.shards import SHARD_VARIABLE, ShardDone
from branchwise.stages.report.tracking import track
from branchwise.workspace import layout
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params
from branchwise.workspace.settings import FlowSettings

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
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("victim", ["stage", "flow"])
def test_when_a_stage_or_its_flow_is_killed_the_stage_ends_and_its_device_is_free(tmp_path, victim):
    flow = (
        "import sys, pathlib; from branchwise.execution.machine import *; "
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


def test_a_cancelled_run_returns_only_when_a_stage_that_is_slow_to_die_is_gone(tmp_path):
    large = "import os; os.close(1); os.close(2); memory = b'x' * (1 << 30); "
    machine = Machine(tmp_path, ONE_DEVICE)
    with ThreadPoolExecutor() as threads:
        ended = threads.submit(machine.run, [sys.executable, "-c", large + SLEEPER], print, 1)
        stage = int(until((tmp_path / "pid").read_text))
        machine.cancelled.set()
        assert isinstance(ended.exception(), Cancelled) and gone(stage)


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


def a_weight_of(model):
    return next(w for n, w in load_file(model / "model.safetensors").items() if "up_proj" in n)


@pytest.mark.slow
def test_fsdp_on_two_processes_trains_what_one_does_in_bfloat16(workspace):
    own = {"steps": 4, "precision": "bfloat16", "learning_rate": 1e-3, "checkpoints": 2}
    rejection = {"method": "rejection", "tokens": 400}
    change_params(workspace, {"sft": own, "verifiers.value": own, "baselines": {"r": rejection}})
    for script in ("base", "sft", "rollouts", "label"):
        run("python", f"stages/{script}.py", cwd=workspace)
    run("python", "stages/verifier.py", "value", cwd=workspace)

    def weights():
        folders = ["base", "policy", "verifiers/value/backbone"]
        return [a_weight_of(workspace / "models" / folder) for folder in folders]

    base, *alone = weights()
    change_params(workspace, {"compute": {"trainers": 2, "fsdp": True}})
    for stage in (["sft.py"], ["verifier.py", "value"], ["baseline.py", "r"]):
        run("python", f"stages/{stage[0]}", *stage[1:], cwd=workspace)
    for sharded, whole in zip(weights()[1:], alone, strict=True):
        assert 0 < (sharded - whole).norm() < 0.3 * (whole - base).norm()
    assert (workspace / "models/baselines/r/model.safetensors").exists()


@pytest.mark.slow
def test_a_baseline_can_go_on_from_the_policy_with_a_few_problems(workspace):
    sampling = {"max_tokens": 12, "finish_at_limit": True}
    control = {"method": "unfiltered", "tokens": 300, "most_problems": 3, "sampling": sampling}
    distil = {"start": "policy", "steps": 2, "learning_rate": 1e-6}
    changes = {"sft": {"steps": 4, "learning_rate": 1e-3}, "iteration.distil": distil}
    change_params(workspace, changes | {"baselines": {"few": control}})
    for stage in (["base.py"], ["sft.py"], ["rollouts.py"], ["label.py"], ["baseline.py", "few"]):
        run("python", f"stages/{stage[0]}", *stage[1:], cwd=workspace)
    trained = json.loads((workspace / "reports/baselines/few/training.json").read_text())
    assert trained["found_problems"] == 3
    folders = ["base", "policy", "baselines/few"]
    base, policy, few = (a_weight_of(workspace / "models" / folder) for folder in folders)
    assert 0 < (few - policy).norm() < 0.1 * (policy - base).norm()


@pytest.mark.slow
def test_training_that_is_killed_resumes_and_a_full_disk_spoils_nothing(workspace):
    change_params(workspace, {"base.steps": 150})
    eager = "import branchwise.training.loop as loop; loop.SECONDS_BETWEEN_CHECKPOINTS = -1; "
    code = f"{eager}import branchwise.stages as s; s.run('base')"
    with running("python", "-c", code, cwd=workspace):
        until(lambda: [*workspace.glob(".progress/base/*/checkpoint-*/complete")])
    assert "resuming after step" in run("python", "stages/base.py", cwd=workspace).stderr

    def stored():
        files = (path for name in ("data", "models") for path in (workspace / name).rglob("*"))
        return {path: path.read_bytes() for path in files if path.is_file()}

    before, apart = stored(), {"cwd": workspace, "status": 1, "BRANCHWISE_PRELOAD": 0}
    change_params(workspace, {"seed": 1, "base.steps": 2})
    for script, message in (("prepare", "File too large"), ("base", "on a full disk")):
        limited = f"ulimit -f 8; python stages/{script}.py"  # no file may grow past 8 kB
        assert message in run("bash", "-c", limited, **apart).stderr
    filling_later = (
        "import resource, branchwise.stages.base as base, branchwise.stages as s; "
        "train = base.pretrain; base.pretrain = lambda *given: "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192)) or train(*given); s.run('base')"
    )
    assert "File too large" in run("python", "-c", filling_later, **apart).stderr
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
        (home := tmp_path / "of-a-queued-experiment").mkdir()
        monkeypatch.setenv("DVC_ROOT", str(home))
        track(change_params(tmp_path, {}))
        assert not asked and [*home.glob("wandb/offline-run-*/*.wandb")]
        track(change_params(tmp_path, {"tracking": {"mode": "online", "timeout": 12}}))
    assert asked and "did not take the run" in capsys.readouterr().err
