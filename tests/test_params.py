"""Recipes and settings, which are checked before any model loads."""

import ast
import re

import pytest
from commands import ROOT
from dvc.repo import Repo

from branchwise import InputError
from branchwise.pipeline.fetching import BENCHMARK_FILES
from branchwise.pipeline.params import Params, read_yaml
from branchwise.pipeline.workspace import init, recipe_params, recipes


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    init(folder := tmp_path_factory.mktemp("workspace"), "smoke")
    return folder


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_is_valid_and_gives_dvc_a_graph(recipe, workspace):
    from ruamel.yaml import YAML

    YAML().dump(recipe_params(recipe), workspace / "params.yaml")
    params = Params.load(workspace / "params.yaml")
    known = {f"data/raw/{name}" for name in [*BENCHMARK_FILES, "problems.csv"]}
    assert {*params.data.files.values()} <= known
    with Repo(str(workspace)) as repo:
        stages = {stage.name for stage in repo.index.graph}
    assert {f"search@{name}" for name in params.searches} <= stages


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sft": {"epoch": 1}}, "sft: unknown setting 'epoch'; did you mean 'epochs'?"),
        ({"search": {"widht": 1}}, "search: unknown setting 'widht'"),
        ({"search": {"split": "tset"}}, "unknown split 'tset'; did you mean 'test'?"),
        ({"searches": {"beam": {"verifier": "valu"}}}, "did you mean 'value'?"),
        ({"searches": {"beam": {}}}, "searches.beam: method=beam needs a verifier"),
        ({"searches": {"beam": {"verifier": "value", "select": "ucb"}}}, "with uncertainty"),
        ({"searches": {"beam; ls": {}}}, "String should match pattern"),
        ({"verifiers": {"value": {"kind": "process"}}}, "process and step_labels go together"),
        ({"rounds": {"r2": {"after": "rounds/r1"}}}, "unknown earlier round 'rounds/r1'"),
        ({"rounds": {"beam": {"after": "."}}}, "'beam' names more than one"),
        ({"task": {"name": "alignment"}}, "reward.model and a task without answers"),
        ({"iteration": {"distil": {"epochs": 0}}}, "iteration.distil: set epochs or steps"),
        (
            {"search": {"backend": "remote", "urls": "http://127.0.0.1:1"}},
            "a server would not have",
        ),
        (
            {
                "rollouts": {"sampling": {"backend": "remote", "urls": "http://127.0.0.1:1"}},
                "sft": {},
            },
            "rollouts.sampling: a server",
        ),
        (
            {
                "step_labels": {"cut": {"sampling": {"budget": 9}}},
                "verifiers": {},
                "heads": {},
                "rounds": {},
                "baselines": {},
            },
            "budget cannot be set here",
        ),
        ({"base": {}}, "set either model, or config"),
        ({"task": {"prompt": "Solve it"}}, "prompt must contain {question}"),
    ],
)
def test_a_mistake_in_params_is_named(change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Params.parse(recipe_params("smoke") | change)


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("branchwise."):
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            paths = [ROOT / "src" / f"{name.replace('.', '/')}.py" for name in names]
            yield from filter(lambda path: path.exists(), paths)


PLUMBING = (
    r"/(errors|files|progress|settings|shards|tasks/store"
    r"|pipeline/(layout|rounds|stage|tracking))\.py$"
)


@pytest.mark.parametrize(("name", "stage"), read_yaml(ROOT / "dvc.yaml")["stages"].items())
def test_a_stage_depends_on_the_code_that_it_calls(name, stage):
    stage = stage.get("do", stage)
    script = stage["cmd"].split()[1]
    assert script in stage["deps"]
    assert all((ROOT / dep).exists() for dep in stage["deps"] if dep.startswith("src/"))
    for path in imported_by(ROOT / script):
        declared = any(path.is_relative_to(ROOT / dep) for dep in stage["deps"])
        assert declared or re.search(PLUMBING, str(path)), path
