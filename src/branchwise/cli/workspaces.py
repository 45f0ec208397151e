"""`branchwise init` and `fetch`."""

import shlex
from pathlib import Path

from branchwise.cli.options import required_workspace
from branchwise.pipeline import layout, workspace
from branchwise.pipeline.fetching import BENCHMARK_FILES, fetch
from branchwise.pipeline.params import Params
from branchwise.progress import notice


def run_init(folder: Path, recipe: str | None) -> None:
    if not workspace.init(folder, recipe):
        print(f"{folder} is a workspace already; it now uses this installation of branchwise.")
        return
    files = Params.load(folder / layout.PARAMS).data.files.values()
    steps = [f"cd {shlex.quote(str(folder))}"]
    if any(_benchmark(path) for path in files):
        steps.append("branchwise fetch")
    steps += [f"# put your problems in {path}" for path in files if not _benchmark(path)]
    print("\n  ".join(["Made the workspace. Next:", *steps, "dvc repro"]))


def run_fetch(source: Path | None) -> None:
    root, params = required_workspace()
    names = [name for path in params.data.files.values() if (name := _benchmark(path))]
    for name in names:
        notice(f"{layout.RAW / name}: {fetch(name, root / layout.RAW / name, source)}")
    if not names:
        notice("data.files names no benchmark file under data/raw, so there is nothing to fetch")


def _benchmark(path: str) -> str | None:
    name = Path(path).as_posix().removeprefix(f"{layout.RAW.as_posix()}/")
    return name if name in BENCHMARK_FILES and Path(path).is_relative_to(layout.RAW) else None
