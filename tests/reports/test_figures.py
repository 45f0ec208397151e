"""A figure means what its name says."""

import datetime
import shutil

import made_up
import pytest
from tiny import QUESTIONS

from branchwise import InputError, train_policy, train_verifier
from branchwise.execution.remote import _borrowed
from branchwise.models.loading import load_tokenizer
from branchwise.reports.runs import precision
from branchwise.search.aggregation import aggregate
from branchwise.search.node import Step
from branchwise.search.puct import select_child
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Tree
from branchwise.stages.report.findings import Findings
from branchwise.tasks.format import Codec, StepFormat
from branchwise.workspace import layout
from branchwise.workspace.create import init, recipe_params, recipes
from branchwise.workspace.editing import has_aliases, without_aliases, write_yaml
from branchwise.workspace.params import Params


def tree_with(values, score_range=(0, 1), **settings):
    tree = Tree(Step((0,), "q"), 0, SearchSettings(**settings), score_range)
    for token, value in enumerate(values, 1):
        (node,) = tree.graft([Step((token,), "", finished=True)])
        node.value = value
        tree.root.children.append(node)
    return tree


def test_a_majority_does_not_see_the_verifier():
    tree = tree_with([0.1, 0.9, 0.5], aggregate="majority")
    by_value = sorted(tree.root.children, key=lambda node: -node.value)
    assert by_value[aggregate(tree, by_value, [*"abc"], str.__eq__)] is tree.root.children[0]
    candidates = [{"answer": answer, "correct": answer == "a"} for answer in "aabbc"]
    assert precision({"candidates": candidates}, str.__eq__) == 0.5
    candidates[-1]["ballot"] = "b"
    assert precision({"candidates": candidates}, str.__eq__) == 0


def test_exploration_follows_the_scale_of_the_rewards():
    def choice(values, score_range, **settings):
        tree = tree_with(values, score_range, method="mcts-alpha", **settings)
        for node, prior in zip(tree.root.children, (0.9, 0.1), strict=True):
            node.prior, node.visits, node.total = prior, 1, node.value
        return tree.root.children.index(select_child(tree, tree.root))

    squeezed = [0.25, 0.75]  # of the rewards −4 and 4, within ±8
    assert choice(squeezed, (0, 1), reward_span=16) == choice([-4, 4], (-8, 8)) == 1
    assert choice(squeezed, (0, 1)) == 0
    params = Params.parse(recipe_params("alignment"))
    assert params.solver_arguments(params.search_settings("mcts-alpha"))["reward_span"] == 16


def test_separate_trees_each_pay_for_their_steps():
    tree = tree_with([0.5])
    tree.graft([Step((1,), "")])
    assert tree.unique == 1
    tree.root = tree.new_root()
    tree.graft([Step((1,), "")])
    assert tree.unique == 2


def test_the_advice_is_chosen_on_validation(tmp_path):
    params = made_up.workspace(tmp_path)
    right, wrong = [[("1", None)]] * 40, [[("2", None)]] * 40
    made_up.store(tmp_path, params, "greedy", wrong, score=0.9, votes={})
    made_up.store(tmp_path, params, "weighted", right, score=0.1, votes={})
    advice = [one.text for one in Findings(params, tmp_path).conclusions if "budget" in one.topic]
    assert advice[0].startswith("Use the search 'greedy' (greedy decoding). It solves 0.0%")


def test_a_prompt_is_the_same_on_every_day(models):
    tokenizer = load_tokenizer(models()[0])
    tokenizer.chat_template = (
        "{% if strftime_now is defined %}{% set today = strftime_now('%-d %B %Y') %}{% endif %}"
        "{{ today }} {{ messages[0].content }}"
    )
    text = Codec(StepFormat(prompt="{question}"), tokenizer).prompt_text("Q?")
    assert text == "1 July 2025 Q?"
    assert str(datetime.date.today().year) not in text


@pytest.mark.parametrize("recipe", recipes())
def test_a_workspace_has_its_recipes_settings_without_aliases(recipe, tmp_path):
    write_yaml(path := tmp_path / "params.yaml", without_aliases(recipe_params(recipe)))
    assert not has_aliases(path)
    assert Params.load(path) == Params.parse(recipe_params(recipe))


def test_another_model_is_not_overwritten(taught, models, tmp_path):
    samples = [
        {"question": question, "answer": "19", "solutions": ["The answer is 19.", "It is 7."]}
        for question in QUESTIONS[:12]
    ]
    policy = train_policy(taught[0], samples, tmp_path / "policy", steps=1)
    probe = train_verifier(taught[0], samples, tmp_path / "probe")
    train_verifier(taught[0], samples, probe)  # the same call may be made again
    theirs = shutil.copytree(taught[0], tmp_path / "theirs")
    for train, start, folder in [
        (train_verifier, taught[0], policy),
        (train_verifier, models()[0], probe),
        (train_policy, models()[0], policy),
        (train_policy, taught[0], theirs),
    ]:
        with pytest.raises(InputError, match="holds another model"):
            train(start, samples, folder)
    (probe / "notes.txt").touch()
    with pytest.raises(InputError, match="files of yours"):
        train_verifier(taught[0], samples, probe)


def test_a_worker_refuses_a_clone_with_edits(tmp_path):
    init(tmp_path, "smoke")
    for content in (b"seed: 1", b"seed: 2"):  # its own last copy is no edit
        with _borrowed(tmp_path, {layout.PARAMS: content, layout.LOCK: content}):
            (tmp_path / layout.LOCK).write_text("as DVC left it")
    for name in (layout.LOCK, layout.PARAMS):
        (tmp_path / name).write_text("mine")
        with (
            pytest.raises(InputError, match=f"{name} has changes"),
            _borrowed(tmp_path, {name: b""}),
        ):
            pass
        assert (tmp_path / name).read_text() == "mine"


def test_a_path_too_long_for_a_reward_model_keeps_its_question():
    from types import SimpleNamespace

    from branchwise.engine.scorers import PublicScorer

    scorer = PublicScorer.__new__(PublicScorer)
    scorer.runners = [SimpleNamespace(context=6)]
    scorer._model = SimpleNamespace(encode=lambda question, steps: [*question, *"".join(steps)])
    assert "".join(scorer._fitted("Q?", ["aa", "bb", "cc"])) == "Q?bbcc"
    with pytest.raises(InputError, match="cannot hold the question"):
        scorer._fitted("Quite long?", ["aa"])
