"""An installed branchwise, away from the checkout, makes a workspace that runs."""

import os
import shutil
import sys

import pytest
from commands import ROOT, run

pytestmark = pytest.mark.slow


def wheel(source):
    run("uv", "build", "--wheel", "--python", sys.executable, source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", "--all", cwd=source)
    run("git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "All", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run("uv", "venv", "--python", sys.executable, folder)
    return folder


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_smoke_recipe_runs(package, environment, tmp_path):
    source = tmp_path / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    options = [*(links or ["--torch-backend=auto"]), "--constraint", ROOT / "constraints.txt"]
    options += ["--compile-bytecode", "--reinstall-package", "branchwise"]
    run("uv", "pip", "install", "--python", environment, *options, package(source))
    shutil.rmtree(source)

    run("branchwise", "init", "w", "--recipe", "smoke", cwd=tmp_path, bin=environment / "bin")
    assert (tmp_path / "w/src/branchwise").resolve().is_relative_to(environment)
    done = run("dvc", "repro", cwd=tmp_path / "w", bin=environment / "bin")
    assert "| ensemble " in done.stdout
