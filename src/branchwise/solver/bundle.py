"""A bundle: all that answering needs, in one folder that may come from a stranger."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import StringConstraints, model_validator

from branchwise.engine.model_settings import FUNCTION, needs_no_model, reward_format
from branchwise.errors import InputError
from branchwise.files import Row, fingerprint, read_versioned
from branchwise.models.revisions import is_hub_id, means_the_hub
from branchwise.search.settings import SearchSettings
from branchwise.search.tree_settings import SAMPLING_KEYS
from branchwise.settings import Settings
from branchwise.solver.shelf import Shelf

FORMAT_VERSION = 1
MANIFEST, CODE = "bundle.json", "code"
MODEL_KEYS = ("verifier", "outcome_verifier", "embedder")
# Those of the engine that run no code, write no file and name no host.
SAFE_KEYS = {"dtype", "batch", "cache", "cache_mb", "free_rows", "max_model_len", "concurrency"}
SAFE_KEYS |= {"confidence_window", "reward_separator", *MODEL_KEYS, *SearchSettings.model_fields}
UNLOADED = "branchwise.tasks.grading.functions:UnloadedFunction"

Part = Annotated[str, StringConstraints(pattern=rf"^(?:{CODE}|models/\w[\w-]*)$")]


class Tier(Settings):
    policy: str
    task: dict[str, Any]
    settings: dict[str, Any]


class Bundle(Settings):
    format_version: int = FORMAT_VERSION
    policy: str
    task: dict[str, Any]
    grades_by_function: bool = False  # if so, answering needs none of the grader's code
    settings: dict[str, Any]
    tiers: dict[str, Tier] = {}  # if it escalates, and then `settings` has only the thresholds
    main_tier: str | None = None
    seed: int
    contents: dict[Part, str]  # the hash of each folder in it
    figures: dict[str, Any] = {}
    lineage: dict[str, Any] = {}

    @property
    def id(self) -> str:
        """Bundles that answer alike have the same."""
        unread = {
            "format_version",
            "figures",
            "lineage",
            *([] if self.tiers else ["tiers", "main_tier"]),
        }
        return fingerprint(self.model_dump(exclude=unread))[:12]

    def tier(self, name: str | None) -> Self:
        """As a bundle of its own."""
        return self.model_copy(update=self.tiers[name].model_dump()) if name else self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.main_tier not in (self.tiers or [None]):
            raise ValueError("main_tier has to be one of the tiers")
        return self

    @classmethod
    def open(cls, name: str) -> tuple[Self, Path]:
        """With its folder on this machine. Of a shelf, it is the one that is promoted."""
        folder = _folder_of(name)
        folder = Shelf(folder).promoted() or folder
        if not (path := folder / MANIFEST).is_file():
            raise InputError(f"{folder} is not a bundle, as it has no {MANIFEST}")
        stored = read_versioned(path, FORMAT_VERSION)
        bundle = cls.parse({key: stored[key] for key in stored.keys() - {"id"}}, str(path))
        for part, wanted in bundle.contents.items():
            if fingerprint(folder / part) != wanted:
                raise InputError(f"the bundle {folder} is damaged: {part} is not as it was written")
        return bundle, folder

    def arguments(self, folder: Path, trust: bool, changes: Mapping[str, Any]) -> Row:
        """Of a Solver. What the caller `changes` needs no trust."""
        changes = dict(changes)
        asked = dict(changes.pop("task", None) or {})
        task = {key: value for key, value in self.task.items() if key not in asked}
        if asked.get("thinking") and not self.task.get("thinking"):
            task.pop("shots", None)
        settings = {key: value for key, value in self.settings.items() if key not in changes}
        if changes.get("method", self.settings.get("method")) != self.settings.get("method"):
            of_method = SearchSettings.model_fields.keys() - SAMPLING_KEYS
            settings = {key: value for key, value in settings.items() if key not in of_method}
        if self.grades_by_function and not trust and task.pop("grader", None):
            asked["grader"] = UNLOADED
        if risks := [*_risks(task, settings)]:
            if not trust:
                raise InputError(
                    f"the bundle {folder} sets {risks[0]:.80}, with which it could run code or "
                    "call a server; if you trust it, add --trust, or trust=True in Python"
                )
            sys.path.append(str((folder / CODE).resolve()))

        def placed(name: Any) -> Any:
            if isinstance(name, list):
                return [*map(placed, name)]
            form, model = reward_format(str(name)) or ("", str(name))
            if model in self.contents:
                return f"{form}:" * bool(form) + str(folder / model)
            if name and not (trust or needs_no_model(model) or is_hub_id(model)):
                raise InputError(f"the bundle {folder} names {model!r:.80}, which is not in it")
            return name

        settings |= {key: placed(settings[key]) for key in MODEL_KEYS if key in settings}
        own = {"policy": placed(self.policy), "task": task | asked, "seed": self.seed}
        return settings | own | changes


def _risks(task: Row, settings: Row) -> Iterator[str]:
    """Judged before any is parsed, as that imports the plug-ins."""
    for key, value in settings.items():
        is_plugin = key in ("method", "aggregate") and ":" in str(value)
        is_plugin |= key in MODEL_KEYS and FUNCTION in str(value)
        if is_plugin or (key not in SAFE_KEYS and value and (key, value) != ("backend", "torch")):
            yield f"{key}={value}"
    yield from (f"task.{k}={task[k]}" for k in ("name", "grader") if ":" in str(task.get(k)))


def _folder_of(name: str) -> Path:
    """The Hub is asked only for `owner/name`, where `owner` is no folder."""
    path = Path(name)
    if path.is_dir():
        return path
    if not (path.parent.name and means_the_hub(name)):
        raise InputError(f"{name}: no such bundle folder")
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(str(snapshot_download(repository, revision=revision or None)))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the bundle {name}: {cause}") from None
