"""Making a workspace from a recipe, and finding the one that a command runs in."""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import branchwise
from branchwise.errors import InputError
from branchwise.pipeline import layout
from branchwise.pipeline.editing import set_key, write_params
from branchwise.pipeline.params import Params, read_yaml
from branchwise.settings import unknown

PACKAGE = Path(branchwise.__file__).parent
# A wheel carries the pipeline inside the package; a checkout has it at its root.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]
# dvc.yaml depends on library code through this path, so an upgrade reruns what it affects.
CODE_LINK = Path("src/branchwise")
DEFAULT_RECIPE = "default"
GATE = ".github/workflows/gate.yml"
# DVC adds to .gitignore files as stages end, which must not look like a change of inputs.
DVCIGNORE = "__pycache__\n.*.draft\n.gitignore\n"

GITIGNORE = """\
__pycache__/
/.progress/
/.prefect/
/dvc_plots/
/wandb/
/src/branchwise
/data/raw/*
!/data/raw/.gitkeep
"""


def recipes() -> list[str]:
    return [DEFAULT_RECIPE, *sorted(path.stem for path in (TEMPLATE / "recipes").glob("*.yaml"))]


def recipe_params(recipe: str) -> Any:
    """params.yaml, with the recipe's sections in place of its own. `a.b` replaces only that key."""
    if recipe == DEFAULT_RECIPE:
        return read_yaml(TEMPLATE / layout.PARAMS, keep_comments=True)
    path = Path(recipe) if recipe.endswith((".yaml", ".yml")) else None
    if path is None and recipe not in recipes():
        raise InputError(unknown("recipe", recipe, recipes()))
    overlay = read_yaml(path or TEMPLATE / "recipes" / f"{recipe}.yaml", keep_comments=True)
    inherited: Mapping[str, Any] = recipe_params(overlay.pop("extends", DEFAULT_RECIPE))
    for section, content in inherited.items():
        overlay.setdefault(section, content)
    for dotted in [key for key in overlay if "." in str(key)]:
        set_key(overlay, dotted, overlay.pop(dotted))
    return overlay


def init(folder: Path, recipe: str | None) -> bool:
    """Make a workspace. On an existing one, only restore its link; returns False then."""
    if _is_workspace(folder) and recipe is None:
        _link_code(folder)
        return False
    if folder.is_file():
        raise InputError(f"{folder} is a file")
    for name in ("dvc.yaml", layout.PARAMS, "stages", "flows", GATE, CODE_LINK):
        if (folder / name).exists():
            raise InputError(f"{folder / name} already exists; choose another folder")
    if not shutil.which("git"):
        raise InputError("git is not installed, and a workspace needs it")
    params = recipe_params(recipe or DEFAULT_RECIPE)
    Params.parse(params, where=f"recipe {recipe}")

    for code in ("stages", "flows"):
        shutil.copytree(
            TEMPLATE / code, folder / code, ignore=shutil.ignore_patterns("__pycache__")
        )
    (folder / GATE).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(TEMPLATE / GATE, folder / GATE)
    shutil.copy(TEMPLATE / "dvc.yaml", folder)
    write_params(folder, params)
    for kept in layout.ALWAYS_THERE:
        (folder / kept).mkdir(parents=True, exist_ok=True)
        (folder / kept / ".gitkeep").touch()
    _link_code(folder)
    _set_up_git_and_dvc(folder)
    return True


def _link_code(folder: Path) -> None:
    link = folder / CODE_LINK
    if link.is_symlink():
        link.unlink()
    if not link.exists():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(PACKAGE, target_is_directory=True)


def _set_up_git_and_dvc(folder: Path) -> None:
    def run(*command: str) -> None:
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    is_new = not (folder / ".git").exists()
    run("git", "-c", "init.defaultBranch=main", "init")
    if not (folder / ".dvc").exists():
        run(sys.executable, "-m", "dvc", "init", "--quiet")
        (folder / ".dvc/config").write_text(
            "[core]\n    analytics = false\n    check_update = false\n"
        )
    for name, lines in ((".gitignore", GITIGNORE), (".dvcignore", DVCIGNORE)):
        with (folder / name).open("a", encoding="utf-8") as file:
            file.write("\n" * bool(file.tell()) + lines)
    if is_new:
        # Experiments and metric diffs need a commit to start from. The user's own files stay out.
        ours = [
            "dvc.yaml",
            "params.yaml",
            "stages",
            "flows",
            GATE,
            ".dvc",
            ".dvcignore",
            ".gitignore",
        ]
        run("git", "add", *ours, *(str(kept / ".gitkeep") for kept in layout.ALWAYS_THERE))
        author = ["-c", "user.name=branchwise", "-c", "user.email=branchwise@localhost"]
        run("git", *author, "-c", "commit.gpgsign=false", "commit", "-m", "Start a workspace")


def find_workspace() -> Path | None:
    """The workspace around the working directory, as a relative path."""
    for levels, folder in enumerate([Path.cwd(), *Path.cwd().parents]):
        if _is_workspace(folder):
            return Path(*[".."] * levels)
    return None


def _is_workspace(folder: Path) -> bool:
    return all(
        (folder / name).is_file() for name in (layout.PARAMS, "dvc.yaml", "stages/search.py")
    )
