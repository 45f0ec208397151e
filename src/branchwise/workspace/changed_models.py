"""The checkpoints whose DVC pointers have changed since a git revision."""

import json
from pathlib import Path

from branchwise.errors import InputError
from branchwise.files import write_text
from branchwise.models.cards import CARD
from branchwise.solver.bundle import MANIFEST
from branchwise.workspace import dvc_internals, layout

ADAPTER = "adapter_config.json"


def kind_of(checkpoint: str | Path) -> str:
    if Path(checkpoint, MANIFEST).is_file():
        return "bundle"
    card = Path(checkpoint, CARD)
    is_verifier = card.is_file() and json.loads(card.read_bytes()).get("kind") != "policy"
    return "verifier" if is_verifier else "policy"


def changed_since(root: Path, revision: str, scratch: Path) -> list[tuple[Path, Path]]:
    """Each one's old version, fetched into `scratch`, and its new one."""

    def fetch(path: str) -> None:
        """With the base of each adapter, as it was then."""
        if not (old := scratch / path).exists():
            dvc_internals.fetch(root, path, revision, old)
            for config in old.rglob(ADAPTER):
                if (base := json.loads(config.read_bytes())["base_model_name_or_path"]) in then:
                    fetch(base)

    write_text(scratch / "dvc.yaml", "stages: {}\n")  # adapters look for their base from here
    changed: list[tuple[Path, Path]] = []
    now, then = dvc_internals.pointers(root), dvc_internals.pointers(root, revision)
    for path in sorted(now.keys() & then.keys()):
        if then[path] not in (None, now[path]) and (models := _models_in(root / path, root)):
            fetch(path)
            pairs = ((scratch / new.relative_to(root), new) for new in models)
            changed += [(old, new) for old, new in pairs if old.is_dir()]
    return changed


def _models_in(folder: Path, root: Path) -> list[Path]:
    """The folder itself, or those in it, as a round's verifiers are one output."""
    if not folder.exists():
        raise InputError(f"{folder} has changed and is not here: run `dvc pull`")
    if folder == root / layout.BASE or folder.parent in (
        root / layout.EMBEDDERS,
        root / layout.REWARDS,
    ):
        return []
    marks = (CARD, "config.json", ADAPTER)
    within = sorted(folder.glob("*")) if folder.name == layout.VERIFIERS.name else [folder]
    return [one for one in within if any((one / name).is_file() for name in marks)]
