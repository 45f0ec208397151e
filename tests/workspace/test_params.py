"""Recipes and settings, which are checked before any model loads."""

import re

import pytest
from dvc.repo import Repo

from branchwise import InputError
from branchwise.solver.choosing import Showing, choose
from branchwise.tasks.download import BENCHMARK_FILES
from branchwise.workspace.create import init, recipe_params, recipes
from branchwise.workspace.editing import write_yaml
from branchwise.workspace.params import Params, read_yaml


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    init(folder := tmp_path_factory.mktemp("workspace"), "smoke")
    return folder


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_is_valid_and_gives_dvc_a_graph(recipe, workspace):
    from ruamel.yaml import YAML

    YAML().dump(recipe_params(recipe), workspace / "params.yaml")
    params = Params.load(workspace / "params.yaml")
    made = ["problems.csv", "gsm-plus/validation.jsonl", "gsm-plus/test.jsonl"]
    known = {f"data/raw/{name}" for name in [*BENCHMARK_FILES, *made]}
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
        ({"pools": {"train": {}}}, "unknown held-out split 'train'"),
        ({"trials": {"first": {}}}, "trials need a pretrained base.model"),
        ({"searches": {"beam": {"choose": {"a": {}}}}}, "choose.a: method=beam needs a verifier"),
        ({"searches": {"beam": {"choose": {"a": {"split": "test"}}}}}, "unknown setting 'split'"),
        ({"verifiers": {"value": {"ranking": 1}}}, "needs loss: cross-entropy"),
        ({"verifiers": {"value": {"backbone": "policy"}}}, "a probe has no backbone"),
        ({"seed": 1 << 40}, "seed: Input should be less than 4294967296"),
        ({"base": {}}, "set either model, or config"),
        ({"task": {"prompt": "Solve it"}}, "prompt must contain {question}"),
    ],
)
def test_a_mistake_in_params_is_named(change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Params.parse(recipe_params("smoke") | change)


@pytest.mark.parametrize(("most", "winner"), [(None, "dear"), (200, "fair"), (10, "cheap")])
def test_the_best_search_within_a_limit_of_tokens_is_chosen(most, winner):
    tried = {"cheap": (0.4, 100), "fair": (0.5, 200), "as good": (0.5, 150), "dear": (0.6, 201)}
    assert choose({name: Showing(*one) for name, one in tried.items()}, most) == winner


def test_a_plugins_name_within_braces_is_written_in_quotes(tmp_path):
    (file := tmp_path / "params.yaml").write_text("own: {method: 'plugins.own:first', n: 2}\n")
    before = file.read_text()
    write_yaml(file, read_yaml(file, keep_comments=True))
    assert file.read_text() == before
