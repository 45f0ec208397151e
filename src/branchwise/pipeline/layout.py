"""Where things are in a workspace. dvc.yaml names the same paths."""

from pathlib import Path

PARAMS = Path("params.yaml")
PLUGINS = Path("plugins")
PROGRESS = Path(".progress")

RAW = Path("data/raw")
SOURCES = Path("data/sources")
PROBLEMS = Path("data/problems")
TRAIN = PROBLEMS / "train.jsonl"
VALIDATION = PROBLEMS / "validation.jsonl"
PRACTICE = Path("data/practice.jsonl")
TASK = Path("data/task.json")
CHECKS = Path("data/checks")
ROLLOUTS = Path("data/rollouts.parquet")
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
CANDIDATES = Path("checkpoints")  # the user's own, for the gate
LINEAGE = "lineage.json"  # in each model's folder, and each run's

CURVES = Path("reports/curves")
DATA_DOCS = Path("reports/data-docs")
DIAGNOSTICS = Path("reports/diagnostics")
RUNS = Path("reports/runs")
ROUND_REPORTS = Path("reports/rounds")
BASELINE_REPORTS = Path("reports/baselines")
METRICS = Path("reports/metrics.json")
RESULTS = Path("reports/results.md")
GATES = Path("reports/gates")
TUNING = Path("reports/tuning")
PAGE = Path("reports/report.html")
TABLES = Path("reports/tables")
PLOTS = Path("reports/plots")

# Stages depend on these whole, so they have to exist even when nothing fills them.
ALWAYS_THERE = (
    *(PLUGINS, RAW, SOURCES, STEP_LABELS, VERIFIERS, EMBEDDERS, REWARDS),
    *(DIAGNOSTICS, ROUND_REPORTS, BASELINE_REPORTS),
)
