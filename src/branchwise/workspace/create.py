"""Making a workspace from a recipe, and finding the one that a command runs in."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.files import PINNED, write_bytes
from branchwise.settings import unknown
from branchwise.sources import code_hashes, source_file
from branchwise.tasks.records import suffixes_of
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import DVC
from branchwise.workspace.editing import set_key, without_aliases, write_yaml
from branchwise.workspace.layout import TEMPLATE
from branchwise.workspace.params import Params, read_yaml
from branchwise.workspace.template import GATE, template_files, write_record

DEFAULT_RECIPE = "default"
OWN_RECIPE = "adapt"  # for a model and problems that the user names
CODE_RECIPE = "code"  # the same, for problems with tests
# DVC adds to .gitignore files as stages end, which must not look like a change of inputs.
DVCIGNORE = "__pycache__\n.*.draft\n.gitignore\n"

GITIGNORE = """\
__pycache__/
/.progress/
/.prefect/
/dvc_plots/
/reports/solved.jsonl
/wandb/
"""
OUTPUTS = "# The pipeline's outputs, which DVC versions"
LINKS = "# Links to the weights of a model on the Hub"
RECIPES = TEMPLATE / "recipes"


def recipes() -> dict[str, Path]:
    """By name. Those to start from come first, and then the papers' and the experiments'."""
    files = [*sorted(RECIPES.glob("*.yaml")), *sorted(RECIPES.glob("*/*.yaml"))]
    return {DEFAULT_RECIPE: TEMPLATE / layout.PARAMS} | {file.stem: file for file in files}


def recipe_params(recipe: str) -> Any:
    """params.yaml, with the recipe's sections in place of its own. `a.b` replaces only that key."""
    if recipe == DEFAULT_RECIPE:
        return read_yaml(TEMPLATE / layout.PARAMS, keep_comments=True)
    path = Path(recipe) if recipe.endswith((".yaml", ".yml")) else None
    if path is None and recipe not in recipes():
        raise InputError(unknown("recipe", recipe, recipes()))
    overlay = read_yaml(path or recipes()[recipe], keep_comments=True)
    parent = str(overlay.pop("extends", DEFAULT_RECIPE))
    if path and (path.parent / parent).is_file():
        parent = str(path.parent / parent)
    inherited: Mapping[str, Any] = recipe_params(parent)
    for section, content in inherited.items():
        overlay.setdefault(section, content)
    for dotted in [key for key in overlay if "." in str(key)]:
        set_key(overlay, dotted, overlay.pop(dotted))
    return overlay


def init(
    folder: Path, recipe: str | None, changes: Mapping[str, Any] = {}, data: Path | None = None
) -> bool:
    """Make a workspace. On an existing one, only restore its empty folders; returns False then.

    `changes` to the recipe have dotted keys, and a copy of `data` becomes the training file.
    """
    if is_workspace(folder) and recipe is None and not changes:
        make_folders(folder)
        return False
    if folder.is_file():
        raise InputError(f"{folder} is a file")
    for name in ("dvc.yaml", layout.PARAMS, "stages", "flows", GATE, layout.RECORD):
        if (folder / name).exists():
            raise InputError(f"{folder / name} already exists; choose another folder")
    if not shutil.which("git"):
        raise InputError("git is not installed, and a workspace needs it")
    params = without_aliases(recipe_params(recipe or DEFAULT_RECIPE))
    copy = layout.RAW / f"problems{''.join(suffixes_of(data))}" if data else None
    if copy:
        if data and (folder / copy).exists() and not data.samefile(folder / copy):
            raise InputError(f"{folder / copy} already exists; choose another folder")
        changes = {**changes, "data.files.train": copy.as_posix()}
    for dotted, value in changes.items():
        set_key(params, dotted, value)
    if "data" in params:
        params["data"].setdefault("seed", params.get("seed", 0))
    home = Path(recipe).parent if recipe and Path(recipe).is_file() else Path()
    sys.path.append(str(home.resolve()))  # a recipe's plug-ins lie beside it
    parsed = Params.parse(params, where=f"recipe {recipe}")
    plugins = {**plugin_files(params, Path()), **plugin_files(params, home)}

    for name in [*template_files(), str(layout.PIPELINE)]:
        write_bytes(folder / name, (TEMPLATE / name).read_bytes())
    for name, source in plugins.items():
        if not (folder / name).exists():
            write_bytes(folder / name, source.read_bytes())
    write_yaml(folder / layout.PARAMS, params)
    write_record(folder)
    make_folders(folder)
    if data and copy and not (folder / copy).exists():
        shutil.copyfile(data, folder / copy)
    _set_up_git_and_dvc(folder, parsed, [*plugins])
    return True


def make_folders(root: Path) -> None:
    for kept in layout.ALWAYS_THERE:
        # What DVC tracks is left for `dvc pull` to bring.
        if not (root / kept.with_suffix(".dvc")).exists():
            (root / kept).mkdir(parents=True, exist_ok=True)
            (root / kept / ".gitkeep").touch()


def ignore_outputs(root: Path) -> None:
    """Keep them out of git, and pinned weights out of DVC.

    DVC does the first only where a stage ran, and queued ones run elsewhere.
    """
    stages = [
        one.get("do", one) for one in read_yaml(TEMPLATE / layout.PIPELINE)["stages"].values()
    ]
    listed = (out for stage in stages for out in stage.get("outs", ()))
    flagged: Any = (out.items() if isinstance(out, dict) else [(out, {})] for out in listed)
    outs = [path for ((path, flags),) in flagged if flags.get("cache", True)]
    patterns = sorted({f"/{out.replace('${key}', '*')}" for out in outs})
    _append_once(root / ".gitignore", OUTPUTS, [*patterns, "!.gitkeep", "!*.dvc"])
    _append_once(root / ".dvcignore", LINKS, [f"{PINNED}*.safetensors"])


def _append_once(path: Path, heading: str, lines: list[str]) -> None:
    with path.open("a+", encoding="utf-8") as file:
        file.seek(0)
        if heading not in file.read():
            file.write("\n".join(["", heading, *lines, ""]))


def track_raw_files(root: Path, params: Params) -> None:
    """Hand data/raw to DVC if the workspace reads any file, so that experiments and clones get it.

    From then on, `dvc repro` notes each change to the folder, and `dvc push` sends it.
    """
    entries: list[Any] = [
        params.rollouts,
        *params.step_labels.values(),
        *params.reward_models.values(),
    ]
    reads_files = params.data.files or any(entry.file for entry in entries)
    if not reads_files or (root / layout.RAW.with_suffix(".dvc")).exists():
        return
    placeholder = str(layout.RAW / ".gitkeep")
    if _run(root, "git", "ls-files", str(layout.RAW)).split() in ([], [placeholder]):
        _run(root, "git", "rm", "--cached", "--force", "--ignore-unmatch", placeholder)
        _run(root, *DVC, "add", "--quiet", str(layout.RAW))


def plugin_files(settings: Any, home: Path) -> dict[str, Path]:
    """By their place in a workspace: the files in `home` that the settings' plug-ins reach."""
    named = re.findall(r'"(?:function:)?([A-Za-z_][\w.]*):\w+"', json.dumps(settings, default=str))
    modules = code_hashes([name for name in named if source_file(name, home)], home)
    files = [file for module in modules if (file := source_file(module, home))]
    files += [one for file in files for one in file.parent.glob("__init__.py")]
    return {file.relative_to(home).as_posix(): file for file in files}


def _run(root: Path, *command: str) -> str:
    return subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout


def _set_up_git_and_dvc(folder: Path, params: Params, plugins: list[str]) -> None:
    is_new = not (folder / ".git").exists()
    _run(folder, "git", "-c", "init.defaultBranch=main", "init")
    if not (folder / ".dvc").exists():
        _run(folder, *DVC, "init", "--quiet")
        (folder / ".dvc/config").write_text(
            "[core]\n    analytics = false\n    check_update = false\n"
        )
    for name, lines in ((".gitignore", GITIGNORE), (".dvcignore", DVCIGNORE)):
        with (folder / name).open("a", encoding="utf-8") as file:
            file.write("\n" * bool(file.tell()) + lines)
    ignore_outputs(folder)
    track_raw_files(folder, params)
    if is_new:
        # Experiments and metric diffs need a commit to start from. The user's own files stay out.
        ours = [layout.PIPELINE, layout.PARAMS, layout.RECORD, ".dvc", ".dvcignore", ".gitignore"]
        ours += [*template_files(), *plugins, *(kept / ".gitkeep" for kept in layout.ALWAYS_THERE)]
        if (folder / (pointer := layout.RAW.with_suffix(".dvc"))).exists():
            ours.remove(layout.RAW / ".gitkeep")
            ours += [pointer, pointer.with_name(".gitignore")]
        _run(folder, "git", "add", *map(str, ours))
        author = ["-c", "user.name=branchwise", "-c", "user.email=branchwise@localhost"]
        _run(
            folder,
            "git",
            *author,
            "-c",
            "commit.gpgsign=false",
            "commit",
            "-m",
            "Start a workspace",
        )


def find_workspace() -> Path | None:
    """The workspace around the working directory, as a relative path."""
    for levels, folder in enumerate([Path.cwd(), *Path.cwd().parents]):
        if is_workspace(folder):
            return Path(*[".."] * levels)
    return None


def is_workspace(folder: Path) -> bool:
    return all(
        (folder / name).is_file() for name in (layout.PARAMS, "dvc.yaml", "stages/search.py")
    )
