"""Installing branchwise away from the checkout, from a wheel or a git URL."""

import os
import shutil
import sys

from commands import ROOT, run


def wheel(source):
    run("uv", "build", "--wheel", "--python", sys.executable, source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", "--all", cwd=source)
    run("git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "All", cwd=source)
    return f"git+{source.as_uri()}"


def install(package, environment, source):
    """`package` makes what is installed from a copy of the checkout, which is then deleted."""
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    if not environment.exists():
        run("uv", "venv", "--python", sys.executable, environment)
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    options = [*(links or ["--torch-backend=auto"]), "--constraint", ROOT / "constraints.txt"]
    options += ["--reinstall-package", "branchwise"]
    run("uv", "pip", "install", "--python", environment, *options, package(source))
    shutil.rmtree(source)
