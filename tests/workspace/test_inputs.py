"""What a stage depends on, and so what reruns."""

import json
import os
import shutil
import stat

import pytest
import tiny
from commands import ROOT, commit, run, running, stages_run, until

from branchwise import InputError
from branchwise.files import fingerprint, read_jsonl
from branchwise.journal import Journal
from branchwise.models.revisions import hub_revision, located
from branchwise.sources import code_hashes
from branchwise.stages.runtime import StageRun
from branchwise.workspace.create import init
from branchwise.workspace.dvc_internals import read_stages
from branchwise.workspace.editing import change_params, write_yaml
from branchwise.workspace.inputs import unseen_inputs, write_inputs
from branchwise.workspace.params import read_yaml

LIBRARY = '''\
"""A library."""
from . import helpers
from .helpers import LIMIT as MOST


def used(x):
    """It is used."""
    from mine.late import extra

    return helpers.double(x) + MOST + extra()  # a comment


def unused():
    return helpers.triple(1)
'''
HELPERS = "LIMIT = 3\n\ndef double(x):\n    return 2 * x\n\ndef triple(x):\n    return 3 * x\n"
LATE = "from pathlib import Path\n\ndef extra():\n    return Path(__file__).with_name('a.txt')\n"


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("main.py", "# a comment", "# another", False),
        ("main.py", "It is used.", "Reworded.", False),
        ("main.py", "double(x)", "double(\n        x,\n    )", False),
        ("main.py", "triple(1)", "triple(2)", False),
        ("helpers.py", "3 * x", "4 * x", False),
        ("main.py", "+ MOST", "- MOST", True),
        ("main.py", "LIMIT as MOST", "triple as MOST", True),
        ("helpers.py", "2 * x", "4 * x", True),
        ("helpers.py", "LIMIT = 3", "LIMIT = 3.0", True),
        ("helpers.py", "LIMIT = 3", "LIMIT = 3\nLIMIT += 1", True),
        ("late.py", "def extra():", "def extra(more=0):", True),
        ("a.txt", "text", "other", True),
    ],
)
def test_code_is_hashed_as_far_as_it_is_reached(tmp_path, file, old, new, changes):
    (package := tmp_path / "mine").mkdir()
    files = {"main.py": LIBRARY, "helpers.py": HELPERS, "late.py": LATE, "a.txt": "text"}
    for name, text in files.items():
        (package / name).write_text(text)
    before, whole = (code_hashes(["mine.main:used"], tmp_path, whole=w) for w in (False, True))
    assert [*before] == ["mine.helpers", "mine.late", "mine.main"] and old in files[file]
    (package / file).write_text(files[file].replace(old, new) + "\n")
    assert (code_hashes(["mine.main:used"], tmp_path, whole=False) != before) == changes
    # A user's modules count whole, as a registry can reach what no name does.
    assert (code_hashes(["mine.main:used"], tmp_path) != whole) == (changes or old[0] in "t3")


@pytest.fixture(scope="module")
def smoke_stages(tmp_path_factory):
    init(folder := tmp_path_factory.mktemp("inputs"), "smoke")
    return folder, read_stages(folder)


def users_of(module, root, stages, params):
    return {n for n, one in stages.items() if module in unseen_inputs(one, params, root)["code"]}


def test_every_stage_has_its_inputs_noted(smoke_stages):
    root, stages = smoke_stages
    written = write_inputs(stages.values(), change_params(root, {}), root)
    assert {path.stem for path in written} == stages.keys() - {"inputs"}
    for path in written:
        assert (
            f"branchwise.stages.{stages[path.stem].script}" in json.loads(path.read_text())["code"]
        )


@pytest.mark.parametrize(
    ("module", "users"),
    [
        ("training.ppo", {"baseline"}),
        ("training.sft", {"sft", "distil", "baseline"}),
        ("search.methods.mcts_alpha", {"choose", "search", "collect"}),
        ("search.methods.dfs", set()),
        ("reports.viewer", {"report"}),
        ("server.app", set()),
    ],
)
def test_a_module_counts_only_where_it_is_used(smoke_stages, module, users):
    root, stages = smoke_stages
    found = users_of(f"branchwise.{module}", root, stages, change_params(root, {}))
    assert {name.partition("@")[0] for name in found} == users


def test_a_grader_and_its_libraries_decide_labels_and_not_rollouts(tmp_path, monkeypatch):
    init(tmp_path, "math")
    stages, params = (
        read_stages(tmp_path),
        change_params(tmp_path, {"base.model": str(tmp_path / "m")}),
    )
    found = {n: unseen_inputs(stages[n], params, tmp_path) for n in ("label", "rollouts", "sft")}
    assert found["label"]["libraries"]["math-verify"]
    assert not found["rollouts"]["libraries"] and not found["sft"]["libraries"]


def test_a_plugin_counts_only_where_it_is_named(tmp_path, monkeypatch):
    init(tmp_path, "smoke")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_method.py").write_text("def first(tree):\n    return []\n")
    (tmp_path / "own_grader.py").write_text("def graded(gold, answer):\n    return 1\n")
    changes = {"searches.own": {"method": "own_method:first"}, "task.grader": "own_grader:graded"}
    params, stages = change_params(tmp_path, changes), read_stages(tmp_path)
    assert users_of("own_method", tmp_path, stages, params) == {"choose@own", "search@own"}
    graders = users_of("own_grader", tmp_path, stages, params)
    assert "label" in graders and not graders & {"sft", "rollouts", "verifier@value"}


def test_a_model_that_is_out_of_reach_counts_as_unchanged(tmp_path, models):
    init(root := tmp_path / "workspace", "custom")
    model = shutil.copytree(models()[0], tmp_path / "model")
    params, base = change_params(root, {"base.model": str(model)}), read_stages(root)["base"]
    write_inputs([base], params, root)
    expected = {str(model): fingerprint(model)}
    shutil.rmtree(model)
    assert unseen_inputs(base, params, root)["models"] == expected


def test_a_hub_model_is_known_by_its_revision_and_can_be_pinned(tmp_path):
    home = tmp_path / "models--owner--name"
    for commit_hash in ("a" * 40, "b" * 40):
        (home / "snapshots" / commit_hash).mkdir(parents=True)
        (home / "snapshots" / commit_hash / "config.json").write_text("{}")
    (home / "refs").mkdir()
    (home / "refs/main").write_text("b" * 40)
    program = (
        f"from branchwise.models.revisions import *; pinned = 'owner/name@{'a' * 40}'; "
        "print(hub_revision('owner/name'), hub_revision(pinned), located(pinned), "
        "hub_revision('no/ne'))"
    )
    printed = run("python", "-c", program, HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path).stdout.split()
    assert printed == ["b" * 40, "a" * 40, str(home / "snapshots" / ("a" * 40)), "None"]
    assert located("owner/name") == "owner/name" and hub_revision("/a/folder") is None


def test_a_large_files_hash_is_remembered_until_it_changes(tmp_path):
    (file := tmp_path / "weights").write_bytes(bytes(9 << 20))
    first = fingerprint(file, memo=tmp_path / "memo")
    (remembered,) = (tmp_path / "memo").iterdir()
    assert first == fingerprint(file) == fingerprint(file, memo=tmp_path / "memo")
    remembered.write_bytes(b"x" * 32)
    assert fingerprint(file, memo=tmp_path / "memo") != first
    file.write_bytes(b"1" * (9 << 20))
    assert fingerprint(file, memo=tmp_path / "memo") == fingerprint(file) != first


def test_progress_from_other_settings_is_kept_and_a_smaller_batch_resumes(
    tmp_path, monkeypatch, capsys
):
    init(tmp_path, "smoke")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MemoryError), StageRun("rollouts").resumable() as first:
        (first / "work").touch()
        raise MemoryError
    change_params(tmp_path, {"rollouts.sampling": {}, "rollouts.samples": 5})
    with StageRun("rollouts").resumable() as other:
        assert other != first and f"{first} holds unfinished work" in capsys.readouterr().err
    assert not other.exists() and (first / "work").exists()
    keys = set()
    for batch in (64, 8):
        change_params(tmp_path, {"rollouts.sampling.batch": batch})
        keys.add(StageRun("rollouts").identify())
    assert len(keys) == 1
    with pytest.raises(InputError, match="no stage that runs verifier absent"):
        StageRun("verifier", "absent").identify()


def test_another_jobs_journal_is_set_aside(tmp_path):
    Journal(tmp_path / "j", "old").add(0, {})
    assert Journal(tmp_path / "j", "new").todo(2) == [0, 1]
    assert len([*tmp_path.iterdir()]) == 2


def test_weights_are_as_readable_as_other_files(tmp_path, taught):
    from branchwise.files import atomic

    umask = os.umask(0o027)
    try:
        with atomic(tmp_path / "policy") as draft:
            tiny.make_policy(draft)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "policy").iterdir()} == {
        0o640
    }


def test_the_splits_have_a_seed_of_their_own(tmp_path):
    init(tmp_path, "smoke")
    tests = []
    for changes in ({}, {"seed": 5}, {"data.seed": 5}):
        change_params(tmp_path, changes)
        run("python", "stages/prepare.py", cwd=tmp_path)
        tests.append(read_jsonl(tmp_path / "data/problems/test.jsonl"))
    assert tests[0] == tests[1] != tests[2]


def test_a_recipe_brings_its_plugins(tmp_path):
    (tmp_path / "recipes/plugins").mkdir(parents=True)
    (tmp_path / "recipes/parent.yaml").write_text("extends: smoke\nseed: 3\n")
    recipe = "extends: parent.yaml\nsearches.own: {method: 'plugins.own:first'}\n"
    (tmp_path / "recipes/mine.yaml").write_text(recipe)
    method = "from plugins.shared import NONE\n\ndef first(tree):\n    return NONE\n"
    for name, text in {"own": method, "shared": "NONE = []\n", "other": ""}.items():
        (tmp_path / f"recipes/plugins/{name}.py").write_text(text)
    run("branchwise", "init", "w", "--recipe", "recipes/mine.yaml", cwd=tmp_path)
    tracked = run("git", "ls-files", "plugins/*.py", cwd=tmp_path / "w").stdout.split()
    assert tracked == ["plugins/own.py", "plugins/shared.py"]
    assert read_yaml(tmp_path / "w/params.yaml")["seed"] == 3


def with_own_code(workspace, tmp_path):
    """A copy of branchwise that can be edited, and the variables under which stages run it."""
    code = shutil.copytree(ROOT / "src/branchwise", tmp_path / "site/branchwise")
    for name in ("dvc.yaml", "params.yaml"):
        (code / "template").mkdir(exist_ok=True)
        shutil.copy(ROOT / name, code / "template")
    return code, {"PYTHONPATH": code.parent}


def append(file, text):
    file.write_text(file.read_text() + text)


def test_a_new_method_a_comment_or_the_viewer_reruns_no_sampling_or_training(smoke, tmp_path):
    workspace = shutil.copytree(smoke, tmp_path / "copy")
    code, variables = with_own_code(workspace, tmp_path)
    method = (code / "search/methods/greedy.py").read_text().replace("def greedy", "def eager")
    (code / "search/methods/eager.py").write_text(method)
    for file in [*code.rglob("*.py"), *workspace.glob("stages/*.py")]:
        append(file, "# A comment.\n")
    (workspace / "plugins/unused.py").write_text("VALUE = 1\n")
    assert stages_run(run("dvc", "repro", cwd=workspace, **variables)) == []

    append(code / "reports/templates/viewer.js", "let edited;\n")
    content = read_yaml(workspace / "params.yaml")  # only that copy of the code knows the method
    content["searches"]["new"] = {"method": "eager"}
    write_yaml(workspace / "params.yaml", content)
    assert stages_run(run("dvc", "repro", cwd=workspace, **variables)) == [
        "choose@new",
        "search@new",
        "report",
    ]

    # New code that makes the same weights stops there, as lineage is no part of a model's hash.
    append(code / "training/tokenizer.py", 'END += ""\n')
    assert stages_run(run("dvc", "repro", "rollouts", cwd=workspace, **variables)) == ["base"]


@pytest.mark.slow
def test_new_weights_rerun_and_experiments_and_clones_reproduce(tmp_path, models):
    model = shutil.copytree(models()[0], tmp_path / "model")
    lines = [f"What is {n} plus 1?,{n % 3 + 1}\n" for n in range(20)]
    (data := tmp_path / "problems.csv").write_text("question,answer\n" + "".join(lines))
    short = {"max_tokens": 8}
    changes = {"base.model": str(model), "checks": {"alike_labels": "warn"}, "search": short}
    changes |= {"rollouts": {"samples": 2, "sampling": short}, "verifiers.value.steps": 2}
    init(own := tmp_path / "own", "custom", changes, data)
    run("dvc", "repro", cwd=own)
    shutil.rmtree(model)
    shutil.copytree(models("qwen2")[0], model)
    rerun = stages_run(run("dvc", "repro", cwd=own))
    assert {"base", "rollouts", "verifier@value"} <= {*rerun} and "prepare" not in rerun

    commit(own)
    run("git", "config", "user.name", "a", cwd=own)
    run("git", "config", "user.email", "a@b", cwd=own)
    run("dvc", "exp", "run", "--temp", "-n", "short", "-S", "search.max_tokens=4", cwd=own)
    run("dvc", "exp", "run", "--queue", "-S", "search.max_tokens=2,3", cwd=own)
    # A race in DVC's queue can keep its worker from ever ending, and so this command too.
    with running("dvc", "exp", "run", "--run-all", cwd=own, log=(log := tmp_path / "queue.log")):
        until(lambda: "Ran experiment(s)" in log.read_text(), 900, 1)
    (_, head) = json.loads(run("dvc", "exp", "show", "--json", cwd=own).stdout)
    tried = [
        one["revs"][0]["data"]["metrics"]["reports/metrics.json"] for one in head["experiments"]
    ]
    assert sorted(one["data"]["greedy"]["tokens"] for one in tried) == [2, 3, 4]

    run("dvc", "remote", "add", "--default", "store", tmp_path / "store", cwd=own)
    run("dvc", "push", cwd=own)
    commit(own)
    run("git", "clone", own, clone := tmp_path / "clone")
    run("dvc", "pull", "data/raw", cwd=clone)
    assert "label" in stages_run(run("dvc", "repro", "label", cwd=clone))
    assert fingerprint(clone / "data/labels.parquet") == fingerprint(own / "data/labels.parquet")
