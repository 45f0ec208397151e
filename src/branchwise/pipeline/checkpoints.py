"""The checkpoints whose DVC pointers have changed since a git revision."""

import json
import os
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.models.cards import CARD
from branchwise.pipeline import layout


def kind_of(checkpoint: str | Path) -> str:
    card = Path(checkpoint, CARD)
    is_verifier = card.is_file() and json.loads(card.read_bytes()).get("kind") != "policy"
    return "verifier" if is_verifier else "policy"


def changed_since(root: Path, revision: str, scratch: Path) -> list[tuple[Path, Path]]:
    """Each one's old version, fetched into `scratch`, and its new one."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    def pointers(repo: Any) -> dict[str, str]:
        outs = repo.index.outs
        return {repo.fs.relpath(out.fs_path, repo.root_dir): out.hash_info.value for out in outs}

    changed: list[tuple[Path, Path]] = []
    try:
        with Repo(str(root)) as repo:
            now = pointers(repo)
            with repo.switch(revision):
                then = pointers(repo)
        for path in sorted(now.keys() & then.keys()):
            if then[path] not in (None, now[path]) and _is_model(root / path, root):
                old = scratch / str(len(changed))
                Repo.get(os.fspath(root.resolve()), path, os.fspath(old), rev=revision)
                changed.append((old, root / path))
    except DvcException as error:
        raise InputError(f"cannot read the checkpoints of {revision}: {error}") from None
    return changed


def _is_model(folder: Path, root: Path) -> bool:
    if not folder.exists():
        raise InputError(f"{folder} has changed and is not here: run `dvc pull`")
    if folder == root / layout.BASE or folder.parent in (
        root / layout.EMBEDDERS,
        root / layout.REWARDS,
    ):
        return False
    return any((folder / name).is_file() for name in (CARD, "config.json", "adapter_config.json"))
