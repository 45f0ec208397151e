"""A pipeline run in Weights & Biases: its settings, training curves, results and lineage.

It is sent by a process of its own, with a time limit, so that no outage can fail a stage.
"""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from branchwise.files import Row
from branchwise.progress import notice
from branchwise.reports import tables
from branchwise.solver.bundle import MANIFEST
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import run_of


def track(params: Params, bundle: Path | None = None) -> None:
    """The run in the working directory, or else a `bundle` of it that has been promoted."""
    if params.tracking.mode == "disabled" or not importlib.util.find_spec("wandb"):
        return
    # A queued experiment runs in a folder that DVC then deletes.
    home = {"WANDB_DIR": os.environ.get("DVC_ROOT", ".")}
    try:
        subprocess.run(
            [sys.executable, "-c", f"import {__name__} as t; t.send()", str(bundle or "")],
            env=home | os.environ | {"WANDB_SILENT": "true"},
            stdin=subprocess.DEVNULL,  # so it cannot ask for a key
            capture_output=True,
            timeout=params.tracking.timeout,
            check=True,
        )
    except subprocess.SubprocessError:
        retry = "" if bundle else "; `dvc repro -fs report` retries"
        notice(f"warning: Weights & Biases did not take the run{retry}")


def _curves() -> Iterator[tuple[str, list[Row]]]:
    for file in sorted(layout.CURVES.glob("*.json")):
        yield file.stem, json.loads(file.read_bytes())
    for home in (layout.ROUND_REPORTS, layout.BASELINE_REPORTS):
        for file in sorted(home.glob("*/*.json")):
            work = json.loads(file.read_bytes())
            for name, curve in work.get("curves", {file.stem: work.get("curve")}).items():
                yield f"{file.parent.name}/{name}", curve or []


def send() -> None:
    params = Params.load()
    os.environ["WANDB_MODE"] = params.tracking.mode or os.environ.get("WANDB_MODE", "offline")
    import wandb

    bundle = json.loads(Path(sys.argv[1], MANIFEST).read_bytes()) if sys.argv[1] else None
    run_id = bundle["lineage"].get("run") if bundle else run_of(Path())
    group = os.environ.get("WANDB_RUN_GROUP") or run_id
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True)
    about: Row = {
        "project": params.tracking.project,
        "entity": params.tracking.entity,
        "group": group,
    }
    if bundle:
        config = {"bundle": bundle["id"], "run": run_id, "data": bundle["lineage"].get("data")}
        with wandb.init(name="promotion", config=config, settings=settings, **about) as run:
            artifact = wandb.Artifact(f"bundle-{bundle['id']}", "model", metadata=config)
            artifact.add_file(str(Path(sys.argv[1], MANIFEST)), skip_cache=True, policy="immutable")
            run.log_artifact(artifact)
        return
    metrics = json.loads(layout.METRICS.read_bytes())
    config = params.model_dump(mode="json") | {"run": run_id}
    with wandb.init(name="pipeline", config=config, settings=settings, **about) as run:
        for name, curve in _curves():
            run.define_metric(f"{name}/*", step_metric=f"{name}/step")
            for point in curve:
                run.log({f"{name}/{key}": value for key, value in point.items()})
        header, *rows = tables.results(metrics)
        run.log({"results": wandb.Table(columns=[*header], data=[*rows])})
        for name, figures in metrics.items():
            run.summary.update({f"{name}/{k}": v for k, v in figures.items() if type(v) is float})
        for record in sorted(layout.LINEAGE.glob("*.json")):
            run.log_artifact(_artifact(wandb, record))


def _artifact(wandb: Any, record: Path) -> Any:
    """Only the record goes up. The weights stay in DVC."""
    kind = "results" if record.stem.startswith(("search", "evaluate")) else "model"
    name = record.stem.replace("@", "-")
    artifact = wandb.Artifact(name, kind, metadata=json.loads(record.read_bytes()))
    artifact.add_file(str(record), skip_cache=True, policy="immutable")
    return artifact
