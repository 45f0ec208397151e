"""Where things are in a workspace. dvc.yaml names the same paths."""

from pathlib import Path

PARAMS = Path("params.yaml")
PIPELINE, LOCK = Path("dvc.yaml"), Path("dvc.lock")
RECORD = Path("workspace.json")  # of the release that made it, and the files that it was given
INPUTS = Path("inputs")
PLUGINS = Path("plugins")
PROGRESS = Path(".progress")
DRAWS = PROGRESS / "draws"
HASHES = DRAWS / "hashes"
CARRIED_OVER = "carried-over"  # marks a folder of progress that an upgrade has kept

RAW = Path("data/raw")
FEEDBACK = RAW / "from-use.jsonl"
SOURCES = Path("data/sources")
PROBLEMS = Path("data/problems")
TRAIN = PROBLEMS / "train.jsonl"
VALIDATION = PROBLEMS / "validation.jsonl"
LEDGER = Path("data/splits.json")
VERDICTS = Path("data/verdicts.jsonl")
PRACTICE = Path("data/practice.jsonl")
TASK = Path("data/task.json")
CHECKS = Path("data/checks")
SAMPLES = Path("data/samples.json")
ROLLOUTS = Path("data/rollouts.parquet")
STATES = Path("data/states.parquet")
POOLS = Path("data/pools")
LABELS = Path("data/labels.parquet")
STEP_LABELS = Path("data/step-labels")
PAIRS = Path("data/pairs")

BASE = Path("models/base")
POLICY = Path("models/policy")
CHECKPOINTS = Path("models/checkpoints")
VERIFIERS = Path("models/verifiers")
EMBEDDERS = Path("models/embedders")
REWARDS = Path("models/rewards")
BASELINES = Path("models/baselines")
ROUNDS = Path("rounds")
RUNGS = Path("rungs")
BUNDLES = Path("bundles")
CANDIDATES = Path("checkpoints")  # the user's own, for the gate

LINEAGE = Path("reports/lineage")
CURVES = Path("reports/curves")
DATA_DOCS = Path("reports/data-docs")
DIAGNOSTICS = Path("reports/diagnostics")
CHOICES = Path("reports/choices")
RUNS = Path("reports/runs")
ROUND_REPORTS = Path("reports/rounds")
RUNG_REPORTS = Path("reports/rungs")
BASELINE_REPORTS = Path("reports/baselines")
TRIALS = Path("reports/trials")
METRICS = Path("reports/metrics.json")
VERSIONS = Path("reports/versions.json")
RESULTS = Path("reports/results.md")
GATES = Path("reports/gates")
TUNING = Path("reports/tuning")
PAGE = Path("reports/report.html")
TABLES = Path("reports/tables")
PLOTS = Path("reports/plots")

# Stages depend on these whole, so they have to exist even when nothing fills them.
ALWAYS_THERE = (
    *(PLUGINS, RAW, SOURCES, POOLS, STEP_LABELS, VERIFIERS, EMBEDDERS, REWARDS),
    *(TRIALS, DIAGNOSTICS, ROUND_REPORTS, BASELINE_REPORTS, RUNGS, RUNG_REPORTS),
)


def checkpoints(root: Path = Path()) -> list[Path]:
    """The policy's earlier states, the earliest first."""
    return sorted((root / CHECKPOINTS).glob("[0-9]*"), key=lambda folder: int(folder.name))


def choice_of(search: str) -> Path:
    return CHOICES / f"{search}.json"


def inputs_of(stage: str) -> Path:
    return INPUTS / f"{stage}.json"


def progress_of(stage: str) -> Path:
    return PROGRESS / stage.replace("@", "-")


def lineage_of(stage: str) -> Path:
    return LINEAGE / f"{stage}.json"


def is_output(model: str) -> bool:
    """Whether the pipeline makes that model itself."""
    homes = (BASE, POLICY, CHECKPOINTS, VERIFIERS, EMBEDDERS, REWARDS, BASELINES, ROUNDS, RUNGS)
    return any(Path(model).is_relative_to(home) for home in homes)


# What `init` copies. A wheel carries it inside the package; a checkout has it at its root.
_PACKAGE = Path(__file__).parents[1]
TEMPLATE = _PACKAGE / "template" if (_PACKAGE / "template").is_dir() else _PACKAGE.parents[1]
