"""Each recipe that follows a paper runs to its report, shrunk to a tiny model."""

import json
from pathlib import Path

import pytest
import tiny
from transformers import AutoModelForSequenceClassification

from branchwise.files import write_jsonl
from branchwise.workspace import layout
from branchwise.workspace.create import recipe_params, recipes
from branchwise.workspace.dvc_internals import read_stages
from branchwise.workspace.editing import write_yaml
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import evaluations

PAPERS = [name for name, file in recipes().items() if file.parent.name == "papers"]
MOST = dict.fromkeys(["n", "beam", "width", "root_width", "simulations", "samples"], 2)
MOST |= {"validation_samples": 2, "completions": 1, "per_problem": 2, "batch_size": 4}
MOST |= {"accumulation": 1, "checkpoints": 1, "tokens": 200, "budget": 60, "replay": 4}
MOST |= {"practice": 8, "head_width": 8, "steps": 2, "problems": 4, "max_tokens": 9, "puzzles": 12}
MOST |= {"validation_size": 3, "test_size": 6, "most_problems": 4}
OF_A_GPU = ("backend", "dtype", "gradient_checkpointing", "fsdp", "seeds")
SHORT = {"max_tokens": 9, "step_tokens": 3, "finish_at_limit": True}
SOLUTION = "It is 19.\nThe answer is 19."


def shrunk(settings):
    """The same stages and runs, with every size at its least."""
    if not isinstance(settings, dict):
        return settings
    own = {key: shrunk(value) for key, value in settings.items() if key not in OF_A_GPU}
    sizes = {key: min(own[key], MOST[key]) for key in MOST if isinstance(own.get(key), int)}
    return own | sizes


def rows_for(task, start):
    if task == "game24":
        return [{"question": f"{start} {n} 4 6"} for n in range(start, start + 9)]
    gold, solution = (
        ("True", "So it is.\nThe answer is True.") if task == "prontoqa" else ("19", SOLUTION)
    )
    questions = tiny.QUESTIONS[20 * start :][: 12 if start == 1 else 2]
    return [{"question": q, "answer": gold, "solution": solution} for q in questions]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*PAPERS, "countdown"])
def test_a_recipe_runs_every_stage_and_reports_every_run(
    recipe, models, cli, monkeypatch, tmp_path
):
    cli("init", "w", "--recipe", recipe)
    monkeypatch.chdir("w")
    params, policy = shrunk(json.loads(json.dumps(recipe_params(recipe)))), str(models()[0])
    data, task = params["data"], params["task"]["name"]
    splits = [*data["files"], *data.pop("hub", ())]
    data |= {"files": {s: f"data/raw/{s}.jsonl" for s in splits}, "columns": {}, "augment": False}
    for number, split in enumerate(splits, 1):
        write_jsonl(Path(data["files"][split]), rows_for(task, number))
    params |= {"base": {"model": policy}, "checks": {"alike_labels": "warn"}, "compute": {}}
    for sampling in (params["search"], params["rollouts"].setdefault("sampling", {})):
        sampling |= SHORT
    params["search"] |= {"rounds": 3, "min_rounds": 1}
    for entry in [*params["pairs"].values(), params["iteration"]["collect"]]:
        entry["search"] = entry.get("search", {}) | SHORT
    for entry in [*params["step_labels"].values(), *params.get("baselines", {}).values()]:
        entry["sampling"] = entry.get("sampling", {}) | SHORT
    for entry in params["pairs"].values():
        entry |= {"same_below": 0.001, "different_above": 0.001, "problems": 6}
        entry["search"]["finish_at_limit"] = False
    for entry in params["verifiers"].values():
        entry.pop("layers", None)  # the tiny model has two
    for entry in params["embedders"].values():
        entry |= {"model": policy, "steps": 2}
    if params["reward"]:
        params["reward"]["model"] = str(tmp_path / "reward")
        judge = AutoModelForSequenceClassification.from_pretrained(
            policy, num_labels=1, pad_token_id=0
        )
        judge.save_pretrained(tmp_path / "reward")
        tiny.tokenizer().save_pretrained(tmp_path / "reward")
    write_yaml(layout.PARAMS, params)

    for name, stage in read_stages(Path()).items():
        chooses_nothing = (
            stage.script == "choose" and "choose" not in params["searches"][stage.entry]
        )
        if not (chooses_nothing or stage.script in ("inputs", "validate")):
            monkeypatch.setenv("DVC_STAGE", name)
            cli("stage", stage.script, stage.entry)
    assert json.loads(layout.METRICS.read_text()).keys() == evaluations(Params.load()).keys()
