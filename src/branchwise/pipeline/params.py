"""params.yaml, typed, and checked as a whole before any stage does any work."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator
from ruamel.yaml import YAML, YAMLError

from branchwise.engine.settings import PROMPTED
from branchwise.errors import InputError
from branchwise.labelling.settings import PairSettings, RolloutSettings, StepLabelSettings
from branchwise.pipeline import layout
from branchwise.settings import Pattern, Settings, unknown
from branchwise.solver.settings import SolverSettings
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.splits import DataSettings, Name
from branchwise.training.settings import (
    BaseSettings,
    EmbedderSettings,
    HeadSettings,
    SftSettings,
    VerifierSettings,
)


class SearchRun(SolverSettings):
    """An entry of `searches`: a solver, and what it is evaluated on."""

    split: str = "test"
    only: Pattern | None = None  # the questions to keep
    seeds: tuple[int, ...] | None = Field(None, min_length=1)  # None: the pipeline's seed
    versus: str | None = None  # the run to compare with; None: the first on the same problems
    save_trees: bool = False


class Params(Settings):
    seed: int = Field(0, ge=0)
    task: TaskSettings = TaskSettings()
    data: DataSettings = DataSettings()
    base: BaseSettings
    sft: SftSettings = SftSettings()
    rollouts: RolloutSettings = RolloutSettings()
    step_labels: dict[Name, StepLabelSettings] = {}
    verifiers: dict[Name, VerifierSettings] = {}
    heads: dict[Name, HeadSettings] = {}
    pairs: dict[Name, PairSettings] = {}
    embedders: dict[Name, EmbedderSettings] = {}
    search: dict[str, Any] = {}  # shared by all searches
    searches: dict[Name, dict[str, Any]] = Field(min_length=1)
    recommended: str  # the entry of `searches` that `solve` uses

    @classmethod
    def load(cls, path: Path = layout.PARAMS) -> Self:
        return cls.parse(read_yaml(path), where=str(path))

    def run(self, name: str) -> SearchRun:
        return SearchRun.parse({**self.search, **self.searches[name]}, f"searches.{name}")

    def solver_arguments(self, settings: Mapping[str, Any], root: Path = Path()) -> dict[str, Any]:
        """Keyword arguments of Solver, with this workspace's model names turned into folders."""
        parsed = SearchRun.parse(settings)
        values = parsed.model_dump(include=set(SolverSettings.model_fields), exclude_unset=True)

        def folder(name: str, home: Path) -> str:
            ours = name in (self.embedders if home == layout.EMBEDDERS else self._components)
            return str(root / home / name) if ours else name

        values["verifier"] = [folder(name, layout.VERIFIERS) for name in parsed.verifier]
        if parsed.outcome_verifier:
            values["outcome_verifier"] = folder(parsed.outcome_verifier, layout.VERIFIERS)
        if parsed.embedder:
            values["embedder"] = folder(parsed.embedder, layout.EMBEDDERS)
        return values

    @property
    def _components(self) -> dict[str, int]:
        """Every verifier that the pipeline trains, with the size of its posterior's index."""
        trained = {**self.verifiers, **self.heads}.items()
        return {name: one.uncertainty.components if one.uncertainty else 0 for name, one in trained}

    @model_validator(mode="after")
    def _check(self) -> Self:
        load_task(self.task)
        _refer("recommended", "search", self.recommended, self.searches)
        if both := self.verifiers.keys() & (self.heads.keys() | {PROMPTED}):
            raise ValueError(f"verifiers.{min(both)}: that name is taken")
        for name, verifier in self.verifiers.items():
            _refer(f"verifiers.{name}", "step_labels entry", verifier.step_labels, self.step_labels)
        for name, head in self.heads.items():
            _refer(f"heads.{name}", "verifier", head.verifier, self.verifiers)
        for name, embedder in self.embedders.items():
            _refer(f"embedders.{name}", "pairs entry", embedder.pairs, self.pairs)

        samplers = {"rollouts": self.rollouts} | {
            f"step_labels.{name}": entry for name, entry in self.step_labels.items()
        }
        for key, sampler in samplers.items():
            SolverSettings.parse(sampler.sampling, f"{key}.sampling")
            if fixed := sampler.sampling.keys() & {"method", "n", "verifier"}:
                raise ValueError(f"{key}.sampling: {min(fixed)} cannot be set here")
        for name, pairs in self.pairs.items():
            key = f"pairs.{name}.search"
            self._check_solver(key, SolverSettings.parse(pairs.search, key))
        SearchRun.parse(self.search, "search")
        for name in self.searches:
            run = self.run(name)
            _refer(f"searches.{name}", "split", run.split, self.data.splits)
            _refer(f"searches.{name}.versus", "search", run.versus, self.searches)
            self._check_solver(f"searches.{name}", run)
        return self

    def _check_solver(self, key: str, settings: SolverSettings) -> None:
        for verifier in settings.trained_verifiers:
            _refer(key, "verifier", verifier, self._components)
        if settings.embedder and "/" not in settings.embedder:
            _refer(key, "embedder", settings.embedder, self.embedders)
        try:
            settings.check(self._components)
        except InputError as error:
            raise ValueError(f"{key}: {error}") from None


def _refer(key: str, kind: str, name: str | None, known: Any) -> None:
    if name is not None and name not in known:
        raise ValueError(f"{key}: {unknown(kind, name, known)}")


def read_yaml(path: Path, keep_comments: bool = False) -> Any:
    try:
        content = YAML(typ="rt" if keep_comments else "safe").load(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, Mapping):
        raise InputError(f"{path}: expected settings, as `key: value` lines")
    return content
