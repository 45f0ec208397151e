"""Merging, selection and aggregation: the three parts that an algorithm is handed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from scripted import Scripted, names

from branchwise.search.aggregation import aggregate
from branchwise.search.declaration import METHODS, declared
from branchwise.search.merging import agglomerate, k_means
from branchwise.search.node import Node, Step, Value
from branchwise.search.selection import top1_probabilities
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Tree
from branchwise.tasks.grading.numbers import NumberGrader


def groups(labels):
    return sorted([i for i, own in enumerate(labels) if own == label] for label in {*labels})


def node(value, spread=None, finished=True):
    score = Value(value, None if spread is None else np.array(spread, dtype=float))
    return Node(Step((), "", finished=finished), 0, score=score, value=value)


def tree(seed=0, score_range=(0.0, 1.0), **settings):
    return Tree(Step((), ""), seed, SearchSettings(**settings), score_range)


def test_clustering_is_by_average_linkage():
    # 2 is .1 from 1 and .3 from 0: single linkage would join it at .1, complete at .3.
    distances = np.array([[0, 0.05, 0.3, 1], [0.05, 0, 0.1, 1], [0.3, 0.1, 0, 1], [1, 1, 1, 0]])
    assert groups(agglomerate(distances, 0.15)) == [[0, 1], [2], [3]]
    assert groups(agglomerate(distances, 0.21)) == [[0, 1, 2], [3]]


def test_both_clusterings_recover_known_groups():
    points = np.repeat(np.eye(3, 8), 4, axis=0) + np.random.default_rng(0).normal(0, 0.03, (12, 8))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    known = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert groups(agglomerate(1 - points @ points.T, 0.15)) == groups(k_means(points, 3)) == known


def paraphrasing():
    steps = {"": ["add 2 to 3", "add 2 to 3!", "halve", "add 2 to 3"], "halve": ["z."]}
    steps |= {"add 2 to 3": ["x."], "add 2 to 3!": ["y."]}
    values = {"add 2 to 3": 0.4, "add 2 to 3!": 0.7, "halve": 0.1} | dict.fromkeys(
        ["x.", "y.", "z."], 0.5
    )
    priors = {"add 2 to 3": 0.2, "add 2 to 3!": 0.1, "halve": 0.2}
    vectors = {"add 2 to 3": [1, 0], "add 2 to 3!": [0.96, 0.28], "halve": [0, 1]}
    return Scripted(steps, values, priors, vectors=vectors)


@pytest.mark.parametrize(
    ("merge", "states"), [("none", 4), ("exact", 3), ("edit", 2), ("embedding", 2), ("kmeans", 2)]
)
def test_each_kind_of_merging_keeps_one_node_a_state(merge, states):
    searched, _ = paraphrasing().run("beam", width=4, merge=merge, merge_clusters=2)
    assert len(searched.root.children) == states
    assert searched.redundancy[0] == 4 / min(states, 3)  # two steps are identical


@pytest.mark.parametrize(("rule", "value"), [("max", 0.7), ("mean", 0.5), ("min", 0.4)])
def test_a_merged_node_has_its_members_value_and_prior(rule, value):
    searched, _ = paraphrasing().run("mcts", width=4, merge="embedding", merge_value=rule)
    merged = searched.root.children[0]
    assert (merged.value, merged.prior) == pytest.approx((value, (0.2 + 0.1) / 0.5))


def test_expansion_is_spread_over_the_members_best_first():
    model = paraphrasing()
    model.run("beam", beam=1, root_width=4, width=3, merge="embedding")
    assert [parent for parent, _ in model.drawn[4:]] == ["add 2 to 3!", "add 2 to 3", "add 2 to 3!"]


def test_different_answers_never_merge():
    model = Scripted({"": ["it is 11.", "it is 12."]}, {"it is 11.": 0.5, "it is 12.": 0.4})
    assert len(model.run("beam", merge="edit", merge_distance=1)[1]) == 2


def test_thompson_picks_first_with_the_top1_probabilities():
    # a − b has mean .1. Their spreads share a component, so its deviation is .2, and not .73.
    # c is certain, and leads only when the shared component is below −1.8 or so.
    nodes = [node(0.6, [0.5, 0.2]), node(0.5, [0.5, 0]), node(-0.3, [0, 0])]
    grid = norm.ppf((np.arange(600) + 0.5) / 600)
    shared, own = np.meshgrid(grid, grid)
    values = np.stack([0.6 + 0.5 * shared + 0.2 * own, 0.5 + 0.5 * shared, -0.3 + 0 * shared])
    exact = np.bincount(values.argmax(axis=0).ravel()) / shared.size
    assert exact[0] / exact[:2].sum() == pytest.approx(norm.cdf(0.5), abs=0.02)

    select = tree(select="thompson").select
    picks = [nodes.index(select(nodes, 2)[0]) for _ in range(20_000)]
    assert np.bincount(picks) / 20_000 == pytest.approx(exact, abs=0.01)
    estimates = [top1_probabilities(nodes, select.rng) for _ in range(40)]
    assert np.mean(estimates, axis=0) == pytest.approx(exact, abs=0.01)


@given(
    st.lists(st.tuples(st.sampled_from([0, 0.5, 1]), st.sampled_from([0, 0, 1])), max_size=8),
    st.integers(0, 10),
    st.sampled_from(["value", "thompson", "ucb", "top1"]),
)
def test_no_candidate_is_picked_twice(posteriors, k, rule):
    nodes = [node(mean, [deviation]) for mean, deviation in posteriors]
    picked = tree(select=rule).select(nodes, k)
    assert len({*picked}) == len(picked) == min(k, len(nodes))


def test_without_variance_thompson_takes_the_best_and_then_draws_uniformly():
    nodes = [node(value, [0]) for value in (0.1, 0.9, 0.5)]
    picks = {
        (*map(nodes.index, tree(seed, select="thompson").select(nodes, 2)),) for seed in range(20)
    }
    assert picks == {(1, 0), (1, 2)}


def test_ucb_and_top1_favour_an_uncertain_candidate():
    sure, close, unsure = nodes = [node(0.6, [0, 0]), node(0.55, [0, 0]), node(0.4, [0.3, 0.4])]
    assert tree().select(nodes, 2) == [sure, close]
    assert tree(select="ucb").select.estimates(nodes) == pytest.approx([0.6, 0.55, 0.9])
    assert tree(select="top1").select(nodes, 2) == [sure, unsure]


GUIDED = [name for name in METHODS if declared(name).needs_verifier]


@pytest.mark.parametrize("method", [one for one in GUIDED if one != "deepconf"])  # it ranks none
def test_every_guided_method_follows_the_selection_rule(method):
    values = {"": 0.5, "sure": 0.9, "unsure": 0.1, "x.": 0.95, "y.": 0.95}
    spreads = dict.fromkeys(values, (0.0,)) | {"unsure": (5.0,)}
    steps = {"": ["sure", "unsure"], "sure": ["x."], "unsure": ["y."]}

    def first_explored(select):
        model = Scripted(steps, values, spreads=spreads)
        model.run(method, select=select, beam=1, width=3, rebase_temperature=0.01)
        after_root = model.drawn[
            max(i for i, (parent, _) in enumerate(model.drawn) if not parent) :
        ]
        return after_root[1][0]

    assert (first_explored("value"), first_explored("ucb")) == ("sure", "unsure")


def winner(rule, answers, solutions, **settings):
    searched = tree(aggregate=rule, **settings)
    return aggregate(searched, solutions, answers, NumberGrader().equivalent)


@pytest.mark.parametrize(
    ("rule", "settings", "index"),
    [
        ("majority", {}, 0),  # three spellings of a half
        ("best", {}, 5),
        ("weighted", {}, 0),  # 1.5, against 1.44 and .9
        ("weighted", {"normalise": "minmax"}, 3),  # 0, against 1.1 and 1
        ("weighted", {"score_range": (0.4, 1.0)}, 3),  # .5, against 1.07 and .83
    ],
)
def test_the_three_aggregations(rule, settings, index):
    solutions = [node(value) for value in (0.5, 0.5, 0.5, 0.72, 0.72, 0.9)]
    assert winner(rule, ["0.5", "1/2", ".50", "7", "7.0", "9"], solutions, **settings) == index


@pytest.mark.parametrize("rule", ["majority", "best", "weighted"])
def test_unfinished_and_answerless_paths_do_not_vote(rule):
    solutions = [node(0.9, finished=False), node(0.9, finished=False), node(0.9), node(0.1)]
    assert winner(rule, ["1", "1", None, "2"], solutions) == 3
    assert winner(rule, ["1", "1", None], solutions[:3]) is None


def test_votes_with_the_posterior_discount_a_guess_or_a_bloc():
    guess, known = node(0.8, [0.4]), node(0.7, [0.05])
    assert winner("weighted", ["1", "2"], [guess, known]) == 0
    assert winner("lcb", ["1", "2"], [guess, known]) == 1
    bloc = [node(0.5, [0.1]), node(0.5, [0.1]), node(0.6, [0.0])]
    assert winner("weighted", ["1", "1", "2"], bloc) == 0
    assert winner("top1", ["1", "1", "2"], bloc) == 2


def test_a_merged_group_is_named_by_its_best_member():
    searched, _ = paraphrasing().run("beam", width=4, merge="embedding")
    assert names(searched.root.children) == ["add 2 to 3!", "halve"]
