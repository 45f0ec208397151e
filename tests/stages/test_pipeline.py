"""The pipeline under real DVC."""

import json
import re
import shlex
import shutil

import pytest
from commands import commit, rows, run, stages_run, stale
from installing import git_url, installed_smoke
from sentence_transformers import SentenceTransformer
from tiny import QUESTIONS

from branchwise.files import fingerprint, read_jsonl, write_json, write_jsonl
from branchwise.search.declaration import METHODS
from branchwise.tables import load_table, write_table
from branchwise.workspace import layout
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import evaluations

ANY_LABELS = {"alike_labels": "warn"}  # a random model may get nothing right


@pytest.fixture
def copy(smoke, tmp_path):
    return shutil.copytree(smoke, tmp_path / "copy", symlinks=True)


def test_the_metrics_have_the_documented_fields(smoke):
    metrics = json.loads((smoke / "reports/metrics.json").read_text())
    assert list(metrics)[:3] == ["greedy", "beam", "ensemble"]
    assert [metrics[f"{name}/search"]["round"] for name in ("r1", "r2", "ppo")] == [1, 2, 0]
    crossed = metrics["r2/old-policy"]
    assert (
        crossed["policy"] == "rounds/r1/models/policy" and "rounds/r2/" in crossed["verifiers"][0]
    )
    for found in (found for name, found in metrics.items() if "validation" not in name):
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


def test_no_validation_or_test_problem_reaches_a_rounds_training_data(smoke):
    splits = {path.stem: read_jsonl(path) for path in smoke.glob("data/problems/*.jsonl")}
    held_out = {row["question"] for name in ("validation", "test") for row in splits[name]}
    for number in (1, 2):
        table = load_table(smoke / f"rounds/r{number}/data/labels.parquet")
        assert {row["round"] for row in table} == {number}  # and no copy of earlier rounds
        assert held_out and not held_out & {row["question"] for row in table}


def test_a_held_out_problem_among_the_training_problems_stops_a_round(copy):
    with (copy / "data/problems/train.jsonl").open("a") as train:
        train.write((copy / "data/problems/test.jsonl").read_text())
    assert "held-out problem" in run("python", "stages/collect.py", "r1", cwd=copy, status=2).stderr


def test_adding_a_round_reruns_no_earlier_one(copy):
    change_params(copy, {"rounds.r3": {"after": "rounds/r2"}})
    assert {name.rpartition("@")[2] for name in stale(copy)} == {"r3", "report"}


def test_solve_uses_the_best_round_on_validation(copy, monkeypatch):
    from branchwise.cli.options import workspace_for
    from branchwise.cli.solvers import build_solver

    summary = copy / "reports/rounds/r1/runs/validation/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"accuracy": 1.0}))
    monkeypatch.chdir(copy)
    for asked, home in ((None, "rounds/r1/"), ("0", ""), ("r2", "rounds/r2/")):
        solver = build_solver(workspace_for(None), None, None, None, None, None, None, asked)
        assert solver.policy == f"{home}models/policy"
        assert solver.settings.verifier == (f"{home}models/verifiers/value",)


def test_a_model_names_what_made_it(smoke):
    record = json.loads((smoke / "reports/lineage/reverify@r2.json").read_text())
    assert (record["stage"], record["settings"]["seed"]) == ("reverify@r2", 0)
    assert record["models"][path := "rounds/r2/models/policy"] == fingerprint(smoke / path)
    assert record["code"] == json.loads((smoke / "inputs/reverify@r2.json").read_text())["code"]
    assert "rounds/r2/data/labels.parquet" in record["data"]
    assert record["artifacts"] == ["rounds/r2/models/verifiers"] and not [
        *smoke.rglob("lineage.json")
    ]
    assert "| reports/runs/beam " in (smoke / "reports/tables/lineage.md").read_text()


def test_push_and_pull_restore_a_run_without_training(copy, tmp_path):
    run("dvc", "remote", "add", "--default", "store", tmp_path / "store", cwd=copy)
    run("dvc", "push", cwd=copy)
    commit(copy)
    run("git", "clone", copy, clone := tmp_path / "clone")
    run("dvc", "pull", cwd=clone)
    assert not stale(clone)
    assert fingerprint(clone / "rounds") == fingerprint(copy / "rounds")


def test_the_outputs_are_ordinary_folders(smoke):
    assert SentenceTransformer(str(smoke / "models/embedders/steps")).encode("1 + 2 = 3").ndim == 1
    assert (smoke / "reports/data-docs/problems/index.html").exists()
    models = (path for path in smoke.glob("models/**/*") if path.is_file())
    assert not [path for path in models if bytes(smoke) in path.read_bytes()]
    assert not [path for suffix in ("pt", "bin", "pkl") for path in smoke.rglob(f"*.{suffix}")]


def test_a_second_run_reruns_nothing_and_a_search_setting_retrains_nothing(copy):
    assert stages_run(run("dvc", "repro", cwd=copy)) == []
    commit(copy)
    run("git", "config", "user.name", "a", cwd=copy)
    run("git", "config", "user.email", "a@b", cwd=copy)
    done = run("dvc", "exp", "run", "-S", "+searches.greedy.max_tokens=5", cwd=copy)
    assert stages_run(done) == ["choose@greedy", "search@greedy", "report"]
    difference = json.loads(run("dvc", "metrics", "diff", "--json", cwd=copy).stdout)
    assert difference["reports/metrics.json"]["greedy.tokens"]["new"] <= 5
    run("dvc", "plots", "show", cwd=copy)
    assert "Accuracy against sampled tokens" in (copy / "dvc_plots/index.html").read_text()


def test_a_report_leaves_out_the_runs_that_are_out_of_date(copy):
    change_params(copy, {"searches.ensemble.width": 2})
    printed = run("branchwise", "report", cwd=copy).stdout
    assert "Left out as out of date: 'ensemble' ran" in printed
    assert "| ensemble " not in printed and "| greedy " in printed


def test_a_sweep_is_refused_where_an_alias_would_swallow_it(copy):
    text = (copy / "params.yaml").read_text().replace("\nsearch: {", "\nsearch: &shared {")
    (copy / "params.yaml").write_text(f"{text}\nplugins: *shared\n")
    commit(copy)
    command = "dvc", "exp", "run", "-S", "plugins.width=2"
    assert "has YAML aliases" in run(*command, cwd=copy, status=255).stderr


def test_an_upgrade_grades_again_and_names_the_models_whose_labels_moved(copy):
    labels, results = copy / "data/labels.parquet", copy / "reports/runs/greedy/results.jsonl"
    right_labels, right_rows = load_table(labels), read_jsonl(results)
    # As if an earlier grader had judged one rollout and one answer otherwise.
    write_table(
        labels, [right_labels[0] | {"label": 1 - right_labels[0]["label"]}, *right_labels[1:]]
    )
    write_jsonl(
        results, [right_rows[0] | {"correct": not right_rows[0]["correct"]}, *right_rows[1:]]
    )
    run("dvc", "commit", "--force", cwd=copy)
    said = run("branchwise", "upgrade", cwd=copy).stdout
    assert load_table(labels) == right_labels and read_jsonl(results) == right_rows
    assert re.search("1 labels in data/labels.parquet have changed.*models/verifiers/value", said)
    assert "'greedy' is graded again, and 1 verdicts have changed" in said
    due = stale(copy)
    assert "verifier@value" in due and not due & {"sft", "rollouts", "label", "search@greedy"}


def test_solve_defaults_to_the_workspace(smoke):
    (expected, *_) = read_jsonl(smoke / "reports/runs/beam/results.jsonl")
    arguments = ["--input", "problems/test.jsonl", "--limit", 1, "--round", 0]
    (row,) = rows(run("branchwise", "solve", *arguments, cwd=smoke / "data").stdout)
    solutions = [[c["solution"] for c in one["candidates"]] for one in (row, expected)]
    assert (
        solutions[0] == solutions[1] and row["tokens"]["sampled"] == expected["tokens"]["sampled"]
    )


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_one_word_away_in_a_workspace(smoke, method, monkeypatch):
    from branchwise.cli.options import workspace_for
    from branchwise.cli.solvers import build_solver

    monkeypatch.chdir(smoke)
    solver = build_solver(workspace_for(None), None, None, None, method, None, ["budget=200"])
    assert solver.settings.method == method
    assert 0 < solver.solve("4 9 10 13").tokens.sampled <= 200


@pytest.mark.slow
def test_the_newest_libraries_that_an_install_from_a_git_url_allows_run_every_stage(
    tmp_path_factory,
):
    workspace = installed_smoke(git_url, tmp_path_factory, pinned=False)
    assert "grpo/greedy" in json.loads((workspace / "reports/metrics.json").read_text())


@pytest.fixture
def own_data(tmp_path, models):
    init(tmp_path / "own", "custom")
    lines = [f"What is {n} plus 1?;{n % 3 + 1}\n" for n in range(20)]
    (tmp_path / "own/data/raw/problems.csv").write_text("Quiz\n\nProblem;Answer\n" + "".join(lines))
    change_params(tmp_path / "own", {"base.model": str(models()[0]), "checks": ANY_LABELS})
    return tmp_path / "own"


@pytest.mark.slow
def test_a_csv_without_solutions_goes_to_a_results_table(own_data, monkeypatch):
    plugin = "def first(tree):\n    return (yield from tree.roll_out([tree.root] * 2))\n"
    (own_data / "plugins/mine.py").write_text(plugin)
    monkeypatch.syspath_prepend(own_data)
    change_params(own_data, {"searches.beam.method": "plugins.mine:first"})
    assert "SFT is skipped" in run("dvc", "repro", cwd=own_data).stderr
    assert re.search(r"\| beam +\| test", (own_data / "reports/results.md").read_text())


def test_a_test_problem_in_the_training_file_stops_the_pipeline(own_data):
    (own_data / "data/raw/test.csv").write_text("question,answer\nNew?,1\nwhat is 7  plus 1?,8\n")
    files = {"train": "data/raw/problems.csv", "test": "data/raw/test.csv"}
    change_params(own_data, {"data.files": files})
    done = run("dvc", "repro", cwd=own_data, status=255)
    assert stages_run(done)[-1] == "validate-problems"
    assert re.search(r"in two splits: \S*problems.csv, line 11 .*test.csv, line 3", done.stderr)


@pytest.mark.slow
def test_alignment_runs_from_preference_pairs_to_mean_rewards(tmp_path, models):
    init(tmp_path, "alignment-cpu")
    pairs = [
        {"instruction": q, "output": "19", "chosen": "yes", "rejected": "no"} for q in QUESTIONS
    ]
    write_json(tmp_path / "data/raw/alignment/instruction-data-with-preference.json", pairs)
    tiny = str(models()[0])
    changes = {"base.model": tiny, "reward_models.polite.model": tiny, "baselines.ppo.tokens": 300}
    sizes = {"data.test_size": 6, "data.validation_size": 4, "data.limit.train": 16}
    change_params(tmp_path, changes | sizes | {"searches.best-of-n.verifier": "classifier:polite"})
    run("dvc", "repro", cwd=tmp_path)
    metrics = json.loads((tmp_path / "reports/metrics.json").read_text())
    assert {"token-beam", "r1/search", "ppo/greedy"} <= metrics.keys()
    for found in metrics.values():
        assert found["accuracy"] is None and found["reward_low"] <= found["reward_high"]


def test_each_command_of_the_report_gives_the_accuracy_that_it_states(smoke, cli, tmp_path):
    def solutions(row):
        return [candidate["solution"] for candidate in row["candidates"]]

    shutil.copytree(smoke, tmp_path, symlinks=True, dirs_exist_ok=True)
    advice = re.findall(r"It solves ([\d.]+%).*\n  `branchwise (.*)`", cli("report").out)
    assert advice
    for stated, command in advice:
        assert f"correct ({stated})" in cli(*shlex.split(command)).err
    # On so few problems an accuracy tells little, so each run's solutions are compared too.
    for name, own in evaluations(Params.load(layout.PARAMS)).items():
        if own.settings.get("split", "test") == "test" and not own.settings.get("seeds"):
            found = rows(cli("solve", "--search", name, "--input", "data/problems/test.jsonl").out)
            stored = read_jsonl(own.folder / "results.jsonl")
            assert [*map(solutions, found)] == [*map(solutions, stored)], name
    assert "did you mean 'beam'" in cli("solve", "1 2 3 4", "--search", "baem", status=2).err
