"""What every method promises, on random trees and settings."""

import itertools
import sys
from collections import defaultdict
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from scripted import Seeded, names

from branchwise import InputError
from branchwise.search.declaration import METHODS, declared
from branchwise.search.export import tree_record
from branchwise.search.requests import relayed
from branchwise.search.settings import SearchSettings
from branchwise.search.usage import ignored
from branchwise.server.texts import best_leaf, shared_start

NAMES = ["", " ", "a", "aa", "b", "x.", "y."]  # "" is an empty step, as well as the question
GUIDED = [name for name in METHODS if declared(name).needs_verifier]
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
        "early_stop": st.sampled_from(["beta", "window"]),
        "window": st.just(2),
        "path_score": st.sampled_from(["last", "min", "product", "mean"]),
    },
)


def model_of(steps, values):
    spreads = {name: [0.1 * len(name), 0.1] for name in values}
    vectors = {"": [1.0, 0.0], "a": [0.0, 1.0], "aa": [0.28, 0.96], "b": [0.8, 0.6]}
    return Seeded(steps, values, spreads=spreads, vectors=vectors)


def check_promises(method, script, settings):
    model = model_of(*script)
    tree, solutions = model.run(method, **settings)

    assert tree.sampled == len(model.drawn) <= settings.get("budget", float("inf"))
    assert tree.unique == len({(n.path()[0], *n.tokens()) for n in tree.nodes if n.parent})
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
    many = {"n": 400} if method == "deepconf" else {}  # it drops samples, and steers none
    _, solutions = Seeded(steps, values).run(method, seed, width=40, **many)
    assert names([max(solutions, key=lambda node: node.value)]) == [f"{right}."]


# All that a request to the server may set, within a small budget.
permitted = st.fixed_dictionaries(
    {"budget": st.integers(1, 150), "seed": st.integers(0, 9)},
    optional={
        **{key: st.sampled_from([1, 2, 64]) for key in ("n", "simulations")},
        **{key: st.sampled_from([1, 2, 256]) for key in ("beam", "width", "root_width", "depth")},
        "max_tokens": st.sampled_from([1, 5, 1 << 20]),
        "merge": st.sampled_from(["none", "exact", "edit"]),
        "select": st.sampled_from(["value", "thompson", "ucb"]),
    },
)
MOST_CALLS = 25_000  # of Python functions, between two yields


def longest_stretch(model, method, **settings):
    """The most calls that a search makes without yielding."""
    stretches = []

    def count(frame, event, argument):
        stretches[-1] += event == "call"

    def counted(search, tree):
        reply = None
        while True:
            stretches.append(0)
            sys.setprofile(count)
            try:
                request = search.send(reply)
            except StopIteration as stop:
                return stop.value
            finally:
                sys.setprofile(None)
            reply = yield request

    model.run(method, around=counted, **settings)
    return max(stretches)


@every_method
@examples(max_examples=12)
@given(scripts(), permitted)
def test_the_work_between_two_yields_is_bounded(method, script, settings):
    sooner = {"IDLE_STEPS": 3000, "IDLE_STEPS_IF_COMPLETE": 2000}  # which only saves time
    with mock.patch.multiple("branchwise.search.tree", **sooner):
        assert longest_stretch(model_of(*script), method, **settings) < MOST_CALLS


def test_a_search_of_a_complete_tree_gives_way_and_ends(monkeypatch):
    chain = {"a" * n: ["a" * (n + 1) + "." * (n == 41)] for n in range(42)}
    model = Seeded(chain, defaultdict(float))
    settings = {"budget": 100, "n": 64, "simulations": 64, "width": 1, "depth": 256}
    assert longest_stretch(model, "mcts-alpha", **settings) < MOST_CALLS
    tree, solutions = model.run("mcts-alpha", **settings)
    assert names(solutions) == ["a" * 42 + "."] and sum(n.visits for n in tree.nodes) < 25_000

    monkeypatch.setattr("branchwise.search.tree.NODES_BETWEEN_PAUSES", 10**9)
    assert longest_stretch(model, "mcts-alpha", **settings) > MOST_CALLS


@every_method
@pytest.mark.parametrize("trees", ["shared", "separate"])
def test_under_a_budget_any_count_costs_little(method, trees, monkeypatch):
    monkeypatch.setattr("branchwise.search.tree.IDLE_STEPS", 1000)
    monkeypatch.setattr("branchwise.search.tree.IDLE_STEPS_IF_COMPLETE", 1000)
    script = {"": ["a", "b"], "a": ["x.", "y."], "b": ["x."]}, dict.fromkeys(NAMES, 0.5)
    counts = "n beam width root_width rounds simulations leaves rollouts min_rounds"
    for huge in [counts.split(), *([key, "rounds"] for key in ("n", "simulations", "rollouts"))]:
        settings = dict.fromkeys(huge, 10**20) | {"budget": 60, "trees": trees}
        tree, _ = model_of(*script).run(method, **settings)
        assert 0 < tree.sampled <= 60 and len(tree.nodes) <= 121


def test_games_on_a_complete_tree_still_vote_as_games(monkeypatch):
    script = {"": ["x.", "y."]}, {"x.": 0.9, "y.": 0.1}
    games = names(Seeded(*script).run("mcts-alpha", n=100, width=8)[1])
    monkeypatch.setattr("branchwise.search.tree.IDLE_STEPS_IF_COMPLETE", 300)
    fewer = names(Seeded(*script).run("mcts-alpha", n=100, width=8)[1])
    assert 10 < len(fewer) < len(games) == 100 and fewer == games[: len(fewer)]


def test_without_a_budget_a_huge_count_is_refused():
    with pytest.raises(InputError, match="width: the most without a budget is 1,000,000"):
        Seeded({}, {}).run("beam", width=10**9)


@pytest.mark.parametrize("method", [one for one in METHODS if not declared(one).restarts])
@given(scripts(), settings)
def test_what_is_settled_begins_whatever_is_returned(method, script, settings):
    seen = [[]]

    def watched(search, tree):
        def watch(request):
            seen.append(shared_start(tree))
            return (yield request)

        return relayed(search, watch)

    tree, solutions = model_of(*script).run(
        method, around=watched, **settings | {"trees": "shared"}
    )
    for start in {*map(tuple, seen)}:
        for node in [*solutions, best_leaf(tree)]:
            assert tuple(node.tokens()[: len(start)]) == start


OTHER_VALUES = {"node": "token", "merge": "none", "merge_value": "min", "select": "thompson"}
OTHER_VALUES |= {"early_stop": "beta", "window": 2, "depth": 1, "step_tokens": 1, "top_k": 1}
OTHER_VALUES |= {"entropic": True, "with_greedy": True, "avoid_repeats": True}


@every_method
def test_a_setting_that_is_said_to_be_ignored_changes_nothing(method):
    script = {"": ["a", "aa", "b"], "a": ["x.", "b"], "aa": ["y."], "b": ["x.", "y."]}
    values = {name: number / 9 for number, name in enumerate(NAMES)}

    def outcome(**settings):
        tree, solutions = model_of(script, values).run(method, budget=40, **settings)
        return [node.tokens() for node in [*tree.nodes, *solutions]]

    keys = ignored(SearchSettings(method=method), SearchSettings.model_fields)
    assert keys and not {"budget", "max_tokens"} & {*keys}
    for key in keys:
        is_count = "int" in str(SearchSettings.model_fields[key].annotation)
        assert outcome(**{key: OTHER_VALUES.get(key, 3 if is_count else 0.51)}) == outcome(), key
