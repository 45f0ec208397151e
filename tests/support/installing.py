"""Installing branchwise away from the checkout, from a wheel or a git URL."""

import os
import shutil
import sys
from importlib.metadata import version

from commands import ROOT, commit, run

TORCH = version("torch").partition("+")[0]


def wheel(source):
    run("uv", "build", "--wheel", "--python", sys.executable, source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    run("git", "init", cwd=source)
    commit(source)
    return f"git+{source.as_uri()}"


def install(package, environment, source, pinned=True):
    """`package` makes what is installed from a copy of the checkout, which is then deleted."""
    listed = run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines()
    for name in (name for name in listed if (ROOT / name).exists()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    if not environment.exists():
        run("uv", "venv", "--python", sys.executable, environment)
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    options = links or ["--torch-backend=auto"]
    # Another torch would be gigabytes to download.
    options += ["--constraint", ROOT / "constraints.txt"] if pinned else [f"torch=={TORCH}"]
    options += ["--reinstall-package", "branchwise"]
    run("uv", "pip", "install", "--python", environment, *options, package(source))
    shutil.rmtree(source)


def installed_smoke(package, tmp_path_factory, pinned=True):
    """A workspace of the smoke recipe, run by an installation of its own."""
    folder = tmp_path_factory.mktemp("smoke")
    environment = tmp_path_factory.getbasetemp() / ("env" if pinned else "newest")
    install(package, environment, folder / "source", pinned)
    workspace, bin = folder / "a workspace", environment / "bin"
    run("branchwise", "init", workspace, "--recipe", "smoke", bin=bin)
    where = run("python", "-c", "import branchwise; print(branchwise.__file__)", bin=bin).stdout
    assert where.startswith(str(environment))
    assert "huggingface.co" not in run("dvc", "repro", cwd=workspace, bin=bin).stderr
    return workspace
