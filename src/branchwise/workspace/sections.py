"""The sections of params.yaml, typed, and what follows from them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from branchwise.data.settings import (
    PairSettings,
    PoolSettings,
    RewardSettings,
    RolloutSettings,
    StepLabelSettings,
)
from branchwise.engine.model_settings import CLASSIFIER
from branchwise.engine.settings import EngineSettings
from branchwise.errors import InputError
from branchwise.search.declaration import declared
from branchwise.search.tree_settings import SAMPLING_KEYS
from branchwise.settings import Pattern, Settings, unknown
from branchwise.solver import escalation
from branchwise.solver.goals import Goal
from branchwise.solver.settings import SolverSettings
from branchwise.solver.thinking import without_reply_limits
from branchwise.tasks.registry import TaskSettings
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
from branchwise.workspace import layout
from branchwise.workspace.rounds import Home, IterationSettings, Mode, Round
from branchwise.workspace.rungs import AdaptingSettings, Rung
from branchwise.workspace.settings import Compute, FlowSettings, GateSettings, TrackingSettings


class SearchRun(SolverSettings, Goal):
    """An entry of `searches`: a solver, and what it is evaluated on."""

    policy: str | None = None
    """Another model to run it with: a Hub id, a folder, or `models/base` for the workspace's model
    before any training."""
    thinking: bool | None = None
    """Whether the model thinks in this search. Unset, it is as under `task`."""
    escalate: tuple[Name, ...] | dict[Name, dict[str, Any]] = ()
    """Other entries, or candidates of the same `choose`, from cheap to costly. A problem moves on
    to the next only while its answer is unsure."""
    price: float | None = Field(None, gt=0)
    """What a million sampled tokens of this search's model cost."""
    split: str = "test"
    """The problems to run on. Use `validation` while you choose settings."""
    only: Pattern | None = None
    """A regular expression that questions have to match."""
    seeds: tuple[int, ...] | None = Field(None, min_length=1)
    """The seeds to repeat the run with. Unset, it has the workspace's seed."""
    versus: str | None = None
    """The run that paired differences are taken from. Unset, it is the first run on the same
    problems."""
    calibrate: bool = False
    """Whether to run on validation too, and fit there the `confidence` of each answer."""
    save_trees: bool = False
    """Whether to store every search tree."""
    reward_candidates: bool = False
    """With a reward model, whether it scores every candidate, and not only the chosen one."""
    least_auroc: float | None = Field(None, gt=0, lt=1)
    """For a candidate of `choose`, the AUROC among siblings that its verifier must have. Below that
    it is not tried, as a tree search would have nothing to go by."""
    choose: dict[Name, dict[str, Any]] = {}
    """Named changes to this entry. Each is run on validation, and the cheapest that is not clearly
    worse than the best is run on `split`."""
    choose_within: PositiveInt | None = None
    """The most tokens per validation problem that the chosen one may sample on average. If all
    sample more, the cheapest is chosen."""

    @property
    def is_fitted(self) -> bool:
        """Whether validation decides its threshold."""
        return bool(self.wanted or (self.escalate and not self.escalate_below))


def main_tier(tiers: Mapping[str, Mapping[str, Any]]) -> str:
    """The last that runs on the workspace's own policy."""
    return ([name for name, own in tiers.items() if not own.get("policy")] or [*tiers])[-1]


def layered(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A search that is the first to think does not inherit limits that were made for a reply."""
    starts_thinking = own.get("thinking") and not shared.get("thinking")
    return {**(without_reply_limits(shared) if starts_thinking else shared), **own}


def candidates(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, the whole settings of each of a search's `choose`."""
    shared = {key: value for key, value in settings.items() if key != "choose"}
    return {name: layered(shared, own) for name, own in settings.get("choose", {}).items()}


class TrialSettings(Settings):
    problems: PositiveInt = 24
    """The number of training problems tried."""
    samples: PositiveInt = 2
    """The number of samples per problem and prompt."""
    greedy: bool = False
    """Whether prompts are compared by one greedy solution of each problem, in place of samples."""
    least: float = Field(0.05, ge=0, le=1)
    """The run stops if a smaller share of the samples is right."""
    most: float = Field(0.95, ge=0, le=1)
    """The run stops if a larger share of the samples is right."""


class CheckSettings(Settings):
    alike_labels: Literal["stop", "warn"] = "stop"
    """What to do if the rollouts are all right or all wrong."""


class Sections(Settings):
    ENGINE_KEYS: ClassVar = set(EngineSettings.model_fields)

    seed: int = Field(0, ge=0, lt=1 << 32)
    """The seed of training and of search."""
    task: TaskSettings = TaskSettings()
    """How problems are posed and graded."""
    trials: dict[Name, TrialSettings] = Field({}, max_length=1)
    """The trial that chooses a grader and a prompt. It has one entry, or none to skip it."""
    data: DataSettings = DataSettings()
    """Where the problems come from, and how they are split."""
    base: BaseSettings
    """The model to start from."""
    hours: float = Field(1, gt=0)
    """The time that a run with `rungs` may take, apart from its test. It only fills in the sizes
    that are unset."""
    adapting: AdaptingSettings = AdaptingSettings()
    """What the rungs have in common."""
    rungs: dict[Name, Rung] = {}
    """Named attempts to improve the model. Each is kept only if validation supports it."""
    sft: SftSettings = SftSettings()
    """Fine-tuning on worked solutions. It is skipped if there are none, or with `epochs: 0`."""
    rollouts: RolloutSettings = RolloutSettings()
    """The solutions that verifiers learn from."""
    checks: CheckSettings = CheckSettings()
    """Checks of the training data."""
    pools: dict[Name, PoolSettings] = {}
    """By split, samples that are drawn once and replayed by searches."""
    step_labels: dict[Name, StepLabelSettings] = {}
    """Named sets of labels for single steps."""
    verifiers: dict[Name, VerifierSettings] = {}
    """Named verifiers to train."""
    heads: dict[Name, HeadSettings] = {}
    """Named uncertainty heads, each on a trained verifier."""
    pairs: dict[Name, PairSettings] = {}
    """Named sets of sibling steps, labelled as the same or not."""
    embedders: dict[Name, EmbedderSettings] = {}
    """Named embedders to train."""
    reward: RewardSettings = RewardSettings()
    """The reward, for a task whose answers cannot be checked."""
    reward_models: dict[Name, RewardModelSettings] = {}
    """Named reward models to train."""
    iteration: IterationSettings = IterationSettings()
    """What each round does."""
    rounds: dict[Name, Round] = {}
    """Named rounds."""
    baselines: dict[Name, BaselineSettings] = {}
    """Named ways to train the policy without search."""
    search: dict[str, Any] = {}
    """Search settings that all entries of `searches` share."""
    searches: dict[Name, dict[str, Any]] = Field(min_length=1)
    """Named searches. Each is a stage, and a row of the report."""
    recommended: str
    """The entry of `searches` that `solve`, `serve` and the rounds use."""
    plugins: dict[str, Any] = {}
    """Any settings for your own stages."""
    compute: Compute = Compute()
    """How stages use one machine. It changes results only by rounding, and reruns nothing."""
    flows: FlowSettings = FlowSettings()
    """The Prefect flows."""
    gate: GateSettings = GateSettings()
    """When `branchwise compare` fails."""
    tracking: TrackingSettings = TrackingSettings()
    """Logging to Weights & Biases."""

    def search_settings(self, name: str) -> dict[str, Any]:
        """What is set for an entry of `searches`, and its method."""
        return layered(self.search, self.searches[name]) | {"method": self.run(name).method}

    def run(self, name: str) -> SearchRun:
        return SearchRun.parse(layered(self.search, self.searches[name]), f"searches.{name}")

    def tiers(self, name: str, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """The whole settings of each that the entry `name`, or a candidate of it, escalates to."""
        named, siblings = settings.get("escalate", ()), candidates(self.search_settings(name))
        if isinstance(named, Mapping):
            tiers = {tier: layered(self.search, own) for tier, own in named.items()}
        else:
            for stray in {*named} - {*siblings, *self.searches}:
                known = [*siblings, *self.searches]
                raise InputError(f"searches.{name}.escalate: {unknown('search', stray, known)}")
            tiers = {tier: siblings.get(tier) or self.search_settings(tier) for tier in named}
        return {
            tier: {key: value for key, value in own.items() if key not in escalation.KEYS}
            | {"method": SearchRun.parse(own, f"searches.{name}.escalate.{tier}").method}
            for tier, own in tiers.items()
        }

    def plain_searches(self, name: str, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
        """All that may search for these settings of the entry `name`: its candidates and tiers."""
        rivals = candidates(settings).values() or [dict(settings)]
        tiers = [tier for own in rivals for tier in self.tiers(name, own).values() or [own]]
        return [one for tier in tiers for one in candidates(tier).values() or [tier]]

    def without_escalation(self, name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Its main tier alone, for other models or methods, which its thresholds do not fit."""
        if not (tiers := self.tiers(name, settings)):
            return dict(settings)
        kept = settings.keys() & {"split", "only", "seeds", "least_confidence"}
        return tiers[main_tier(tiers)] | {key: settings[key] for key in kept} | {"calibrate": True}

    def pool_settings(self, split: str) -> RolloutSettings:
        """A pool is sampled as the validation rollouts are, and keeps every sample."""
        own = {
            "file": None,
            "samples": 1,
            "keep": None,
            "branches": 0,
            "validation_samples": self.pools[split].samples,
        }
        return self.rollouts.model_copy(update=own)

    def home(self, round: str | None) -> Home:
        return Home(layout.ROUNDS / round) if round else Home()

    def home_before(self, round: str) -> Home:
        """Where the models are that this round starts from."""
        return Home(Path(self.rounds[round].after))

    def chain(self, round: str | None) -> list[str]:
        """The rounds that lead to this one, and itself."""
        return [*self.chain(Path(self.rounds[round].after).name), round] if round else []

    @property
    def split_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed

    @property
    def drawing(self) -> str:
        return self.data.drawing(self.split_seed)

    @property
    def last_chain(self) -> list[str]:
        return self.chain(next(reversed(self.rounds), None))

    def round_number(self, round: str | None) -> int:
        return len(self.chain(round))

    def reverify_mode(self, round: str) -> Mode:
        return self.rounds[round].mode or self.iteration.reverify.mode

    @property
    def collecting_search(self) -> dict[str, Any]:
        """By default TS-LLM's: several games of MCTS-α, which makes them differ by root noise."""
        given = self.iteration.collect.search
        games = {"n": 4} if given.get("method", "mcts-alpha") == "mcts-alpha" else {}
        return {"method": "mcts-alpha", "verifier": [*self.verifiers][:1]} | games | given

    @property
    def finding_search(self) -> dict[str, Any]:
        return {"method": "sample"} | self.rollouts.sampling | self.adapting.search

    @property
    def teaching_search(self) -> dict[str, Any]:
        """Where and how the policy runs says nothing of the teacher."""
        shared = {k: v for k, v in self.rollouts.sampling.items() if k in SAMPLING_KEYS}
        own = {key: value for key, value in self.adapting.teacher.items() if key != "policy"}
        return {"method": "sample", "n": 2, "wave": 1} | shared | own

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

        folders = {name: str(root / verifiers / name) for name in self.components} | {
            f"{CLASSIFIER}:{name}": f"{CLASSIFIER}:{root / layout.REWARDS / name}"
            for name in self.reward_models
        }
        values |= {} if parsed.thinking is None else {"thinking": parsed.thinking}
        values["verifier"] = [folders.get(name, name) for name in parsed.verifier]
        if parsed.outcome_verifier in folders:
            values["outcome_verifier"] = folders[parsed.outcome_verifier]
        if parsed.embedder in self.embedders:
            values["embedder"] = str(root / layout.EMBEDDERS / str(parsed.embedder))
        if self.reward.model and "reward_span" in (declared(parsed.method).reads or ()):
            low, high = self.reward.range  # which labels squeeze into the verifier's
            values.setdefault("reward_span", high - low)
        return values

    @property
    def components(self) -> dict[str, int]:
        """Every verifier that the pipeline trains, with the size of its posterior's index."""
        trained = {**self.verifiers, **self.heads}.items()
        return {name: one.uncertainty.components if one.uncertainty else 0 for name, one in trained}

    def is_probe(self, verifier: str | None) -> bool:
        name = self.heads[verifier].verifier if verifier in self.heads else verifier
        return name in self.verifiers and self.verifiers[name].is_probe

    def learns_forced(self, verifier: str) -> bool:
        """Whether it is made for `thinking_exit: probe`."""
        own = self.verifiers.get(verifier)
        labels = self.step_labels.get(own.step_labels or "") if own else None
        return bool(labels and labels.rule == "forced")

    @property
    def recommends_probe(self) -> bool:
        """If so, the recommended search cannot be run with another policy."""
        settings = self.search_settings(self.recommended)
        runs = map(SearchRun.parse, self.plain_searches(self.recommended, settings))
        return any(self.is_probe(name) for run in runs for name in run.trained_verifiers)
