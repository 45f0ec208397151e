"""Writing what `solve` uses in a workspace into a bundle."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Template

from branchwise.engine.model_settings import reward_format
from branchwise.errors import InputError
from branchwise.files import (
    Row,
    atomic,
    check_empty,
    fingerprint,
    read_versioned,
    write_bytes,
    write_json,
)
from branchwise.models.cards import PolicyCard
from branchwise.models.identity import weights_signature
from branchwise.models.loading import adapter_chain
from branchwise.solver import escalation
from branchwise.solver.bundle import CODE, MANIFEST, MODEL_KEYS, Bundle, Tier
from branchwise.solver.solver import Solver
from branchwise.tasks.grading.functions import FunctionGrader
from branchwise.tasks.registry import describe
from branchwise.workspace import layout
from branchwise.workspace.changed_models import ADAPTER
from branchwise.workspace.create import plugin_files
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import run_of

MODEL_CARD = Path(__file__).with_name("bundle_card.md.jinja")
OF_THIS_MACHINE = {"device", "device_map", "verifier_devices", "cache_mb", "keep_draws"}
FIGURES = re.compile(r"split|problems|tokens|(accuracy|reward)(_low|_high)?|versus_untouched")


def write_bundle(folder: Path, solver: Solver, params: Params, root: Path, run: Row) -> Bundle:
    """`run` has the metrics of this search, or is empty if it has not been measured as it is."""
    check_empty(folder)
    task = describe(params.task)
    with atomic(folder) as draft:
        draft.mkdir()
        packer = _Packer(draft, root)
        own = packer.tier(solver, task)
        if solver.tiers:
            own["settings"] = {k: v for k, v in own["settings"].items() if k in escalation.KEYS}
        named = [task["name"], task["grader"], *(n for p in solver.parts for n in p.settings.code)]
        tiers = {name: Tier(**packer.tier(one, task)) for name, one in solver.tiers.items()}
        for name, file in plugin_files(named, root).items():
            write_bytes(draft / CODE / name, file.read_bytes())
        parts = sorted([*draft.glob("models/*"), *draft.glob(CODE)])
        bundle = Bundle(
            **own,
            tiers=tiers,
            main_tier=solver.main_tier,
            grades_by_function=isinstance(solver.task.grader, FunctionGrader),
            seed=solver.seed,
            contents={part.relative_to(draft).as_posix(): fingerprint(part) for part in parts},
            figures={key: value for key, value in run.items() if FIGURES.fullmatch(key)},
            lineage=_lineage(root) if run else {},
        )
        write_json(draft / MANIFEST, {"id": bundle.id} | bundle.model_dump())
        card = Template(MODEL_CARD.read_text(), keep_trailing_newline=True, trim_blocks=True)
        (draft / "README.md").write_text(card.render(bundle=bundle, base=packer.pinned))
    return bundle


def _lineage(root: Path) -> Row:
    """Hashes alone, as a stage's settings may hold problems."""
    files = [*sorted((root / layout.PROBLEMS).glob("*.jsonl")), root / layout.VERDICTS]
    records = (read_versioned(file, 1) for file in sorted((root / layout.LINEAGE).glob("*.json")))
    return {
        "run": run_of(root),
        "data": {f.relative_to(root).as_posix(): fingerprint(f) for f in files if f.is_file()},
        "stages": {one["stage"]: {key: one[key] for key in ("data", "models")} for one in records},
    }


class _Packer:
    def __init__(self, draft: Path, root: Path) -> None:
        self._draft, self._base = draft, PolicyCard.find(root / layout.BASE)
        self.pinned = _pinned_base(root)

    def tier(self, solver: Solver, task: Row) -> Row:
        own = solver.settings.model_dump(mode="json", exclude_unset=True, exclude=OF_THIS_MACHINE)
        own |= {key: self.name_of(own[key]) for key in MODEL_KEYS if key in own}
        posed = task | solver.task.format.model_dump(mode="json")  # whole, so that no card fills in
        return {"policy": self.name_of(solver.policy), "task": posed, "settings": own}

    def name_of(self, model: Any) -> Any:
        """The name that a model has in the bundle. A folder is copied there, with any base."""
        if isinstance(model, list):
            return [*map(self.name_of, model)]
        form, name = reward_format(str(model)) or ("", str(model))
        if not (folder := Path(name)).is_dir():
            return model
        if self.pinned and self._is_base(folder):
            return self.pinned
        # An adapter looks for its base in the folders above it, so no other may have this name.
        place = f"models/{re.sub(r'[^A-Za-z0-9]', '_', folder.name)}-{fingerprint(folder)[:8]}"
        if not (copy := self._draft / place).exists():
            shutil.copytree(folder, copy, copy_function=shutil.copyfile)
            for config in folder.rglob(ADAPTER):
                base = {
                    "base_model_name_or_path": self.name_of(str(adapter_chain(config.parent)[-2]))
                }
                write_json(
                    copy / config.relative_to(folder), json.loads(config.read_bytes()) | base
                )
        return f"{form}:" * bool(form) + place

    def _is_base(self, folder: Path) -> bool:
        card = PolicyCard.find(folder) if (folder / "config.json").is_file() else None
        return bool(card and self._base and card.identity == self._base.identity)


def _pinned_base(root: Path) -> str | None:
    """The base model's name on the Hub with its revision, if that has the same weights."""
    card, record = PolicyCard.find(root / layout.BASE), root / layout.lineage_of("base")
    if not (card and record.is_file()):
        return None
    revision = read_versioned(record, 1)["models"].get(card.identity)
    if re.fullmatch(r"[0-9a-f]{40}", str(revision)):
        pinned = f"{card.identity.partition('@')[0]}@{revision}"
        with suppress(InputError, OSError):
            if weights_signature(pinned) == weights_signature(root / layout.BASE):
                return pinned
    return None
