"""params.yaml, typed, and checked as a whole before any stage does any work."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator
from ruamel.yaml import YAML, YAMLError

from branchwise.engine.settings import CLASSIFIER, PROMPTED, EngineSettings
from branchwise.errors import InputError
from branchwise.labelling.settings import (
    PairSettings,
    RewardSettings,
    RolloutSettings,
    StepLabelSettings,
)
from branchwise.pipeline import layout
from branchwise.pipeline.operating import Compute, FlowSettings, GateSettings, TrackingSettings
from branchwise.pipeline.rounds import Home, IterationSettings, Round, overridden
from branchwise.settings import Pattern, Settings, unknown
from branchwise.solver.settings import SolverSettings
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.splits import DataSettings, Name
from branchwise.training.settings import (
    BaselineSettings,
    BaseSettings,
    EmbedderSettings,
    HeadSettings,
    RewardModelSettings,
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
    ENGINE_KEYS: ClassVar = set(EngineSettings.model_fields)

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
    reward: RewardSettings = RewardSettings()
    reward_models: dict[Name, RewardModelSettings] = {}
    iteration: IterationSettings = IterationSettings()
    rounds: dict[Name, Round] = {}
    baselines: dict[Name, BaselineSettings] = {}
    search: dict[str, Any] = {}  # shared by all searches
    searches: dict[Name, dict[str, Any]] = Field(min_length=1)
    recommended: str  # the entry of `searches` that `solve` uses
    compute: Compute = Compute()
    flows: FlowSettings = FlowSettings()
    gate: GateSettings = GateSettings()
    tracking: TrackingSettings = TrackingSettings()

    @classmethod
    def load(cls, path: Path = layout.PARAMS) -> Self:
        return cls.parse(read_yaml(path), where=str(path))

    def search_settings(self, name: str) -> dict[str, Any]:
        """What is set for an entry of `searches`, and its method."""
        return self.search | self.searches[name] | {"method": self.run(name).method}

    def run(self, name: str) -> SearchRun:
        return SearchRun.parse({**self.search, **self.searches[name]}, f"searches.{name}")

    def home(self, round: str | None) -> Home:
        return Home(layout.ROUNDS / round) if round else Home()

    def lineage(self, round: str | None) -> list[str]:
        """The rounds that lead to this one, and itself."""
        return [*self.lineage(Path(self.rounds[round].after).name), round] if round else []

    @property
    def last_chain(self) -> list[str]:
        return self.lineage(next(reversed(self.rounds), None))

    def round_number(self, round: str | None) -> int:
        return len(self.lineage(round))

    @property
    def collecting_search(self) -> dict[str, Any]:
        """By default TS-LLM's: several games of MCTS-α, which makes them differ by root noise."""
        given = self.iteration.collect.search
        games = {"n": 4} if given.get("method", "mcts-alpha") == "mcts-alpha" else {}
        return {"method": "mcts-alpha", "verifier": [*self.verifiers][:1]} | games | given

    def reward_in(self, root: Path = Path()) -> RewardSettings:
        """With the name of an entry of `reward_models` turned into its folder."""
        if (name := self.reward.model) not in self.reward_models:
            return self.reward
        return self.reward.model_copy(update={"model": str(root / layout.REWARDS / str(name))})

    def solver_arguments(
        self, settings: Mapping[str, Any], root: Path = Path(), verifiers: Path = layout.VERIFIERS
    ) -> dict[str, Any]:
        """Keyword arguments of Solver, with this workspace's model names turned into folders."""
        parsed = SearchRun.parse(settings)
        values = parsed.model_dump(include=set(SolverSettings.model_fields), exclude_unset=True)

        folders = {name: str(root / verifiers / name) for name in self._components} | {
            f"{CLASSIFIER}:{name}": f"{CLASSIFIER}:{root / layout.REWARDS / name}"
            for name in self.reward_models
        }
        values["verifier"] = [folders.get(name, name) for name in parsed.verifier]
        if parsed.outcome_verifier in folders:
            values["outcome_verifier"] = folders[parsed.outcome_verifier]
        if parsed.embedder in self.embedders:
            values["embedder"] = str(root / layout.EMBEDDERS / str(parsed.embedder))
        return values

    @property
    def _components(self) -> dict[str, int]:
        """Every verifier that the pipeline trains, with the size of its posterior's index."""
        trained = {**self.verifiers, **self.heads}.items()
        return {name: one.uncertainty.components if one.uncertainty else 0 for name, one in trained}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if load_task(self.task).checkable == bool(self.reward.model):
            raise ValueError("reward.model and a task without answers (alignment) go together")
        if self.reward.model and any(not entry.file for entry in self.step_labels.values()):
            raise ValueError("step_labels from rollouts need a task with answers")
        _refer("recommended", "search", self.recommended, self.searches)
        _refer("gate.split", "split", self.gate.split, self.data.splits)
        self._check_iteration()
        if both := self.verifiers.keys() & (self.heads.keys() | {PROMPTED}):
            raise ValueError(f"verifiers.{min(both)}: that name is taken")
        for name, verifier in self.verifiers.items():
            _refer(f"verifiers.{name}", "step_labels entry", verifier.step_labels, self.step_labels)
        for name, head in self.heads.items():
            _refer(f"heads.{name}", "verifier", head.verifier, self.verifiers)
        for name, embedder in self.embedders.items():
            _refer(f"embedders.{name}", "pairs entry", embedder.pairs, self.pairs)

        samplers: dict[str, Any] = {"rollouts": self.rollouts}
        samplers |= {f"step_labels.{name}": entry for name, entry in self.step_labels.items()}
        samplers |= {f"baselines.{name}": entry for name, entry in self.baselines.items()}
        for key, sampler in samplers.items():
            SolverSettings.parse(sampler.sampling, f"{key}.sampling")
            # A step whose rollouts a budget had cut off would be labelled wrong.
            unpaid = {"budget"} if key.startswith("step_labels") else set()
            if fixed := sampler.sampling.keys() & {"method", "n", "verifier", *unpaid}:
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
        self._check_remote()
        return self

    def _check_remote(self) -> None:
        """A server has one policy, and would pass it off as each of several."""
        several = {
            "iteration.collect.search": self.rounds and self.collecting_search,
            f"searches.{self.recommended}": (self.rounds or self.baselines)
            and self.search_settings(self.recommended),
            "rollouts.sampling": self.sft.checkpoints > 1 and self.rollouts.sampling,
        }
        for key, settings in several.items():
            if settings and settings.get("backend") == "remote":
                raise ValueError(
                    f"{key}: a server would not have each policy that this is run with"
                )

    def _check_iteration(self) -> None:
        names = [*self.searches, *self.rounds, *self.baselines]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"'{twice[0]}' names more than one search, round or baseline")
        earlier = ["."]
        for name, entry in self.rounds.items():
            _refer(f"rounds.{name}.after", "earlier round", entry.after, earlier)
            earlier.append(self.home(name).root.as_posix())
        for name, baseline in self.baselines.items():
            _refer(f"baselines.{name}.critic", "verifier", baseline.critic, self._components)
            if (
                baseline.method != "rejection"
                and baseline.sampling.get("backend", "torch") != "torch"
            ):
                raise ValueError(
                    f"baselines.{name}: {baseline.method} samples on the torch back end"
                )
        distilling = overridden(self.sft, self.iteration.distil)
        distils = self.rounds or any(one.method == "rejection" for one in self.baselines.values())
        if distils and not (distilling.epochs or distilling.steps):
            raise ValueError("iteration.distil: set epochs or steps, as sft has none")
        if self.rounds:
            key = "iteration.collect.search"
            self._check_solver(key, SolverSettings.parse(self.collecting_search, key))
            for verifier in self.verifiers.values():
                overridden(verifier, self.iteration.reverify)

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
