"""The pipeline under real DVC."""

import json
import re
import shutil

import pytest
from commands import ROOT, rows, run
from installing import git_url, install, wheel
from ruamel.yaml import YAML
from sentence_transformers import SentenceTransformer

from branchwise.files import load_table, read_jsonl
from branchwise.pipeline.workspace import init
from branchwise.search.run import METHODS


def edit_params(workspace, **sections):
    params = YAML().load(workspace / "params.yaml")
    for name, changes in sections.items():
        params[name].update(changes)
    YAML().dump(params, workspace / "params.yaml")


def stages_run(done):
    return re.findall(r"Running stage '(.*)'", done.stdout)


def run_smoke(package, tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("smoke"), tmp_path_factory.getbasetemp() / "env"
    install(package, environment, folder / "source")
    workspace, bin = folder / "a workspace", environment / "bin"
    run("branchwise", "init", workspace, "--recipe", "smoke", bin=bin)
    assert (workspace / "src/branchwise").resolve().is_relative_to(environment)
    assert "huggingface.co" not in run("dvc", "repro", cwd=workspace, bin=bin).stderr
    return workspace


@pytest.fixture(scope="module", params=[pytest.param(wheel, marks=pytest.mark.slow)])
def smoke(request, tmp_path_factory):
    return run_smoke(request.param, tmp_path_factory)


@pytest.fixture
def copy(smoke, tmp_path):
    return shutil.copytree(smoke, tmp_path / "copy", symlinks=True)


def test_the_metrics_have_the_documented_fields(smoke):
    metrics = json.loads((smoke / "reports/metrics.json").read_text())
    assert list(metrics) == ["greedy", "beam", "ensemble"]
    for found in metrics.values():
        assert {"method", "settings", "policy", "verifiers", "round", "seconds"} <= found.keys()
        assert (found["split"], found["problems"]) == ("test", 8) and found["tokens"] > 0
        assert found["accuracy_low"] <= found["accuracy"] <= found["accuracy_high"]
        assert found["accuracy"] <= found["coverage"]
    assert "| ensemble " in run("branchwise", "report", cwd=smoke).stdout


def test_no_held_out_problem_is_trained_on(smoke):
    train = {row["question"] for row in read_jsonl(smoke / "data/problems/train.jsonl")}
    for table in ["data/labels.parquet", "data/step-labels/*.parquet", "data/pairs/*.parquet"]:
        found = [row for path in smoke.glob(table) for row in load_table(path)]
        assert found and {r["question"] for r in found if r.get("split") != "validation"} <= train


def test_the_outputs_are_ordinary_folders(smoke):
    assert SentenceTransformer(str(smoke / "models/embedders/steps")).encode("1 + 2 = 3").ndim == 1
    assert (smoke / "reports/data-docs/problems/index.html").exists()
    assert not [path for suffix in ("pt", "bin", "pkl") for path in smoke.rglob(f"*.{suffix}")]


def test_a_second_run_reruns_nothing_and_a_search_setting_retrains_nothing(copy):
    assert stages_run(run("dvc", "repro", cwd=copy)) == []
    run("git", "add", "--all", cwd=copy)
    run("git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "Ran", cwd=copy)
    run("git", "config", "user.name", "a", cwd=copy)
    run("git", "config", "user.email", "a@b", cwd=copy)
    done = run("dvc", "exp", "run", "-S", "+searches.greedy.max_tokens=5", cwd=copy)
    assert stages_run(done) == ["search@greedy", "report"]
    difference = json.loads(run("dvc", "metrics", "diff", "--json", cwd=copy).stdout)
    assert difference["reports/metrics.json"]["greedy.tokens"]["new"] <= 5
    run("dvc", "plots", "show", cwd=copy)
    assert "Accuracy against sampled tokens" in (copy / "dvc_plots/index.html").read_text()


def test_a_change_of_code_reruns_only_the_stages_that_use_it(copy):
    (copy / "src/branchwise").unlink()
    shutil.copytree(ROOT / "src/branchwise", copy / "src/branchwise")
    for file, stale in {"reports/results.py": "report", "training/sft.py": "sft"}.items():
        with (copy / "src/branchwise" / file).open("a") as code:
            code.write("# changed\n")
        changed = json.loads(run("dvc", "status", "--json", cwd=copy).stdout)
        assert stale in changed and "base" not in changed and "search@beam" not in changed


def test_solve_defaults_to_the_workspace(smoke):
    (expected, *_) = read_jsonl(smoke / "reports/runs/beam/results.jsonl")
    arguments = ["--input", "problems/test.jsonl", "--limit", 1]
    (row,) = rows(run("branchwise", "solve", *arguments, cwd=smoke / "data").stdout)
    solutions = [[c["solution"] for c in one["candidates"]] for one in (row, expected)]
    assert (
        solutions[0] == solutions[1] and row["tokens"]["sampled"] == expected["tokens"]["sampled"]
    )


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_one_word_away_in_a_workspace(smoke, method, monkeypatch):
    from branchwise.cli.options import workspace_for
    from branchwise.cli.solve import build_solver

    monkeypatch.chdir(smoke)
    solver = build_solver(workspace_for(None), None, None, None, method, None, ["budget=200"])
    assert solver.settings.method == method
    assert 0 < solver.solve("4 9 10 13").tokens.sampled <= 200


@pytest.mark.slow
def test_an_install_from_a_git_url_gives_the_same_results(smoke, tmp_path_factory):
    again = run_smoke(git_url, tmp_path_factory)
    for file in ("data/labels.parquet", "reports/runs/ensemble/results.jsonl"):
        assert (again / file).read_bytes() == (smoke / file).read_bytes()


@pytest.fixture
def own_data(tmp_path, models):
    init(tmp_path / "own", "custom")
    lines = [f"What is {n} plus 1?;{n % 3 + 1}\n" for n in range(20)]
    (tmp_path / "own/data/raw/problems.csv").write_text("Quiz\n\nProblem;Answer\n" + "".join(lines))
    edit_params(tmp_path / "own", base={"model": str(models()[0])})
    return tmp_path / "own"


@pytest.mark.slow
def test_a_csv_without_solutions_goes_to_a_results_table(own_data):
    edit_params(own_data, searches={"beam": {"method": "plugins.mine:first", "verifier": "value"}})
    plugin = "def first(tree):\n    return (yield from tree.roll_out([tree.root] * 2))\n"
    (own_data / "plugins/mine.py").write_text(plugin)
    assert "SFT is skipped" in run("dvc", "repro", cwd=own_data).stderr
    assert re.search(r"\| beam +\| test", (own_data / "reports/results.md").read_text())


def test_a_test_problem_in_the_training_file_stops_the_pipeline(own_data):
    (own_data / "data/raw/test.csv").write_text("question,answer\nNew?,1\nwhat is 7  plus 1?,8\n")
    files = {"train": "data/raw/problems.csv", "test": "data/raw/test.csv"}
    edit_params(own_data, data={"files": files})
    done = run("dvc", "repro", cwd=own_data, status=255)
    assert stages_run(done)[-1] == "validate-problems"
    assert re.search(r"in two splits: \S*problems.csv, line 11 .*test.csv, line 3", done.stderr)
