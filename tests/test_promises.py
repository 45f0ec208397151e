"""What every method promises, on random trees and settings."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import Seeded, names

from branchwise.search.run import GUIDED, METHODS
from branchwise.search.saving import tree_record

NAMES = ["", " ", "a", "aa", "b", "x.", "y."]  # "" is an empty step, as well as the question
every_method = pytest.mark.parametrize("method", METHODS)


@st.composite
def scripts(draw):
    """Any graph of steps, with loops and few distinct scores."""
    following = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3)
    steps = {name: draw(following) for name in NAMES}
    values = {name: draw(st.sampled_from([-0.5, 0.0, 0.5, 1.0, 2.0])) for name in NAMES}
    return steps, values


settings = st.fixed_dictionaries(
    {"max_tokens": st.integers(1, 6), "rounds": st.integers(1, 30), "seed": st.integers(0, 9)},
    optional={
        "budget": st.integers(1, 60),
        "n": st.integers(1, 4),
        "leaves": st.integers(1, 4),
        "beam": st.integers(1, 3),
        "width": st.integers(1, 4),
        "depth": st.integers(1, 4),
        "node": st.sampled_from(["step", "token", 3]),
        "trees": st.sampled_from(["shared", "separate"]),
        "merge": st.sampled_from(["none", "exact", "edit", "embedding", "kmeans"]),
        "merge_clusters": st.integers(1, 2),
        "select": st.sampled_from(["value", "thompson", "ucb", "top1"]),
        "path_score": st.sampled_from(["last", "min", "product", "mean"]),
    },
)


def model_of(steps, values):
    spreads = {name: [0.1 * len(name), 0.1] for name in values}
    vectors = {"": [1, 0], "a": [0, 1], "aa": [0.28, 0.96], "b": [0.8, 0.6]}
    return Seeded(steps, values, spreads=spreads, vectors=vectors)


def check_promises(method, script, settings):
    model = model_of(*script)
    tree, solutions = model.run(method, **settings)

    assert tree.sampled == len(model.drawn) <= settings.get("budget", float("inf"))
    assert tree.unique == len({tuple(node.tokens()) for node in tree.nodes if node.parent})
    assert all(node.length <= settings["max_tokens"] for node in tree.nodes)
    assert all(node.score for node in solutions if node.finished)
    if any(node.finished for node in tree.nodes):
        assert any(node.finished for node in solutions)

    again = model_of(*script).run(method, **settings)
    assert tree_record(*again, None) == tree_record(tree, solutions, None)
    return solutions


@every_method
@given(scripts(), settings)
def test_it_ends_within_budget_counts_truly_and_repeats(method, script, settings):
    check_promises(method, script, settings)


@every_method
@pytest.mark.parametrize(
    ("steps", "finishes"),
    [
        pytest.param({"": [""]}, False, id="empty steps"),
        pytest.param({"": ["a"], "a": ["x."]}, True, id="identical samples"),
        pytest.param({"": ["a", "b"], "a": ["x.", "y."], "b": ["x."]}, True, id="tied scores"),
        pytest.param({"": ["a", "b"], "a": ["a", "b"], "b": ["a"]}, False, id="no terminal"),
    ],
)
@pytest.mark.parametrize("merge", ["none", "exact", "embedding"])
def test_it_survives_degenerate_trees(method, steps, finishes, merge):
    script = steps, dict.fromkeys(NAMES, 0.5)
    solutions = check_promises(method, script, {"max_tokens": 4, "merge": merge})
    assert any(node.finished for node in solutions) == finishes


@pytest.mark.parametrize("method", GUIDED)
@given(st.text("abc", min_size=1, max_size=3), st.integers(0, 99))
def test_with_a_perfect_verifier_it_finds_the_one_right_path(method, right, seed):
    """Each step's name is its whole path, and only one path of a full ternary tree is right."""
    depth = len(right)
    paths = ["".join(p) for size in range(depth) for p in itertools.product("abc", repeat=size)]
    steps = {path: [path + c + "." * (len(path) + 1 == depth) for c in "abc"] for path in paths}
    everything = ["", *itertools.chain(*steps.values())]
    values = {name: float(f"{right}.".startswith(name)) for name in everything}
    if method == "litesearch":  # it draws only two children where it is sure of the outcome
        values = {
            name: value * (0.9 if name.endswith(".") else 0.01) for name, value in values.items()
        }
    _, solutions = Seeded(steps, values).run(method, seed, width=40)
    assert names([max(solutions, key=lambda node: node.value)]) == [f"{right}."]
