"""The names that libraries do not promise. A release that drops one fails here, and by name."""

import inspect

import pytest
import torch
from commands import run
from transformers import Trainer

from branchwise.engine.cpu import linear
from branchwise.workspace import dvc_internals
from branchwise.workspace.create import init


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_torch_has_the_operators_and_models_run_without_them(monkeypatch):
    assert linear.has_onednn()
    monkeypatch.setattr(linear, "OPERATORS", {"mkldnn": ("gone",)})
    assert not linear.has_onednn.__wrapped__()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a CUDA build has it")
def test_torch_can_clear_the_workspaces_of_cublas():
    assert callable(torch._C._cuda_clearCublasWorkspaces)


def test_the_trainer_calls_what_the_loop_overrides():
    source = inspect.getsource(Trainer)
    assert "self._get_train_sampler" in source and "self.create_optimizer(" in source


def test_dvc_answers_all_that_it_is_asked(tmp_path):
    init(tmp_path, "smoke")
    (tmp_path / "dvc.yaml").write_text("stages: {a: {cmd: cp x y, deps: [x], outs: [y]}}")
    for name in "xy":
        (tmp_path / name).write_text("1")
    assert dvc_internals.read_stages(tmp_path)["a"].outs == ["y"]
    assert dvc_internals.running_stage(tmp_path, "", "", "a").deps == ["x"]
    assert dvc_internals.as_they_ran(tmp_path, ()) == set()
    dvc_internals.commit(tmp_path, ["a"])
    assert (
        dvc_internals.as_they_ran(tmp_path, ()) == {"a"} and dvc_internals.pointers(tmp_path)["y"]
    )
    (tmp_path / "x").write_text("22")
    assert not dvc_internals.as_they_ran(tmp_path, ()) and dvc_internals.as_they_ran(
        tmp_path, ("x",)
    )
    assert dvc_internals.default_remote(tmp_path) is None
    run("dvc", "remote", "add", "-d", "store", tmp_path / "store", cwd=tmp_path)
    assert dvc_internals.default_remote(tmp_path)[1] == str(tmp_path / "store")
