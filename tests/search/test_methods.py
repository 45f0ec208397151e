"""Each algorithm against a search worked out on paper, mostly on this tree (value, prior):

question ─┬─ a (.6, .75) ─┬─ a1. (.2, .5)
          │               └─ a2. (.3, .5)
          └─ b (.5, .25) ─┬─ b1. (.9, .5)
                          └─ b2. (.1, .5)

`a` looks better, and the best solution is below `b`.
"""

import math

import numpy as np
import pytest
from scripted import Scripted, Seeded, names

from branchwise import InputError
from branchwise.search.methods.litesearch import children_needed
from branchwise.search.methods.particle import annealing
from branchwise.search.node import Node, Step
from branchwise.search.settings import SearchSettings
from branchwise.search.tree import Tree

STEPS = {"": ["a", "b"], "a": ["a1.", "a2."], "b": ["b1.", "b2."]}
VALUES = {"": 0.5, "a": 0.6, "b": 0.5, "a1.": 0.2, "a2.": 0.3, "b1.": 0.9, "b2.": 0.1}
PRIORS = {"a": 0.75, "b": 0.25}


def run(method, model=Scripted, values=None, **settings):
    return model(STEPS, VALUES | (values or {}), PRIORS).run(method, **{"width": 2} | settings)


def visits(tree):
    return {node.step.text: node.visits for node in tree.nodes if node.visits}


def test_greedy_takes_the_likeliest_steps():
    tree, solutions = run("greedy")
    assert names(solutions[0].path()) == ["", "a", "a1."]
    assert (tree.sampled, tree.expansions) == (2, [])


def test_sample_draws_whole_solutions_and_counts_repeats_once():
    tree, solutions = run("sample", n=5)
    assert names(solutions) == ["a1.", "b1.", "a2.", "b2.", "a1."]
    assert (tree.sampled, tree.unique) == (10, 6)


def test_sample_spends_a_budget_and_the_cut_solution_is_unfinished():
    tree, solutions = run("sample", budget=5)
    assert names(solutions) == ["a1.", "b1.", "a"]
    assert tree.sampled == 5


def test_tree_sample_expands_each_node_once_and_walks_by_the_priors():
    tree, solutions = run("tree-sample", n=4000, score_range=None)
    assert sorted(names(tree.expansions)) == ["", "a", "b"]
    assert tree.sampled == 6
    for name, chance in {"a1.": 0.375, "a2.": 0.375, "b1.": 0.125, "b2.": 0.125}.items():
        assert names(solutions).count(name) / 4000 == pytest.approx(chance, abs=0.025)


@pytest.mark.parametrize(
    ("size", "expanded", "found"), [(1, ["", "a"], ["a2."]), (2, ["", "a", "b"], ["b1.", "a2."])]
)
def test_beam_keeps_the_best_of_each_level(size, expanded, found):
    tree, solutions = run("beam", beam=size)
    assert (names(tree.expansions), names(solutions)) == (expanded, found)


def test_a_finished_path_keeps_its_place_in_the_beam():
    model = Scripted(STEPS | {"": ["a", "z."]}, VALUES | {"z.": 0.25})
    assert names(model.run("beam", beam=2, width=2)[1]) == ["a2.", "z."]


@pytest.mark.parametrize(
    ("settings", "expanded", "found"),
    [
        ({"prune_ratio": 0, "n": 3}, ["", "a", "b"], ["a2.", "a1.", "b1."]),
        ({"prune_ratio": 0.5, "n": 3}, ["", "a"], ["a2."]),
        ({"prune_ratio": 0, "prune_value": 0.4}, ["", "a", "b"], ["b1."]),  # backtracks from a
    ],
)
def test_dfs_visits_by_value_and_prunes(settings, expanded, found):
    tree, solutions = run("dfs", **settings)
    assert (names(tree.expansions), names(solutions)) == (expanded, found)


def test_best_first_stops_when_the_best_node_is_terminal():
    # After a, the frontier is b .5, a2. .3, a1. .2. After b, b1. .9 leads.
    tree, solutions = run("best-first")
    assert (names(tree.expansions), names(solutions)) == (["", "a", "b"], ["b1."])


def test_best_first_finishes_greedily_after_its_rounds():
    tree, solutions = run("best-first", rounds=1)
    assert (names(tree.expansions), names(solutions)) == ([""], ["a1."])


def test_mcts_backs_up_only_terminals():
    # With c ≈ 1, a child's bound is Q + prior × √(siblings' visits) / (1 + its visits).
    # 1. a .6 > b .5, then a2. .3 > a1. .2. Q(a) = .3.
    # 2. a .3 + .75/2 = .675 < b .5 + .25 = .75, then b1. Q(b) = .9.
    # 3. a .3 + .75√2/2 = .83 < b .9 + .25√2/2 = 1.08, then b1. .9 + .25 > b2. .1 + .5, again.
    # 4. a .3 + .75√3/2 = .95 < b .9 + .25√3/3 = 1.04, then b1. 1.14 > b2. .81, again.
    # 5. a .3 + .75 = 1.05 > b .9 + .125 = 1.025, then a1. .2 + .5 > a2. .3 + .25.
    tree, solutions = run("mcts", c_init=1, n=3)
    assert (names(tree.expansions), names(solutions)) == (["", "a", "b"], ["a2.", "b1.", "a1."])
    assert visits(tree) == {"": 5, "a": 2, "b": 3, "a1.": 1, "a2.": 1, "b1.": 3}
    assert tree.root.children[0].q == pytest.approx(0.25)


def test_mcts_rollout_backs_up_inner_values():
    # 1. a is a leaf: expand it, and back up .6.
    # 2. a .6 + .75/2 = .975 > b .75, then a2. Q(a) = .45.
    # 3. a .45 + .75√2/3 = .80 < b .5 + .25√2 = .85: expand b, and back up .5.
    # 4. a .45 + .75√3/3 = .88 > b .5 + .25√3/2 = .72, then a1. .7 > a2. .55. Q(a) = 1.1/3.
    # 5. a .367 + .375 = .742 < b .5 + .25 = .75, then b1.
    tree, solutions = run("mcts-rollout", c_init=1, n=3)
    assert (names(tree.expansions), names(solutions)) == (["", "a", "b"], ["a2.", "a1.", "b1."])
    assert visits(tree) == {"": 5, "a": 3, "b": 2, "a1.": 1, "a2.": 1, "b1.": 1}


def test_leaves_in_flight_take_different_paths_and_leave_no_trace_of_the_virtual_loss():
    # a is chosen, and counts as lost: −1 + .75/2 < b .5 + .25. Both are expanded together.
    tree, _ = run("mcts-rollout", c_init=1, leaves=3, rounds=2, score_range=(-1, 1))
    assert names(tree.expansions) == ["", "a", "b"] and visits(tree) == {"": 2, "a": 1, "b": 1}
    assert [child.q for child in tree.root.children] == pytest.approx([0.6, 0.5])


def test_mcts_alpha_commits_to_the_most_visited_move_and_reuses_its_subtree():
    # The first five simulations are those of MCTS-Rollout above, and a leads by 3 visits to 2.
    # Five more start at a, whose children keep one visit each. Bounds of a1. and a2.:
    # .55 < .65;  .63 > .59;  .53 < .63;  .57 < .58;  .61 > .54.
    tree, solutions = run("mcts-alpha", c_init=1, simulations=5)
    assert (names(tree.expansions), names(solutions)) == (["", "a", "b"], ["a2."])
    assert visits(tree) == {"": 5, "a": 8, "b": 2, "a1.": 3, "a2.": 4, "b1.": 1}


def test_mcts_alpha_finds_the_better_branch_with_more_simulations():
    assert names(run("mcts-alpha", c_init=1, simulations=12)[1]) == ["b1."]


def test_c_base_raises_exploration_with_visits():
    # At the second simulation c = log((1 + .1 + 1) / .1) = 3.04, so a (.3 + 1.14) > b (.5 + .76).
    assert names(run("mcts", c_init=0, c_base=0.1, n=2)[1]) == ["a2.", "a1."]
    assert names(run("mcts", c_init=0, n=2)[1]) == ["a2.", "b1."]


def test_moves_are_drawn_by_visit_counts_to_the_inverse_temperature():
    settings = {"c_init": 1, "move_temperature": 0.5}
    moves = [run("mcts-alpha", seed=seed, **settings)[1][0].parent for seed in range(1000)]
    assert names(moves).count("a") / 1000 == pytest.approx(9 / (9 + 4), abs=0.04)


def test_root_noise_changes_where_simulations_go():
    def counts(noise):
        trees = (run("mcts-alpha", seed=seed, noise=noise)[0] for seed in range(20))
        return {tree.root.children[1].visits for tree in trees}

    assert len(counts(0)) == 1 < len(counts(1))


@pytest.mark.parametrize(
    ("trees", "roots", "root_visits"), [("shared", 1, 15), ("cleared", 1, 5), ("separate", 3, 5)]
)
def test_several_solutions_come_from_one_tree_or_from_many(trees, roots, root_visits):
    tree, solutions = run("mcts-alpha", n=3, trees=trees)
    assert len(solutions) == 3
    assert names(tree.expansions).count("") == roots
    assert tree.root.visits == root_visits


def test_litesearch_stops_at_a_terminal_that_is_good_enough():
    # The greedy solution is a1. (.2). Nothing below a passes .8, and then b1. does.
    tree, solutions = Scripted(STEPS, VALUES).run("litesearch", width=3)
    assert names(tree.expansions) == ["", "a", "b"]
    assert names(solutions) == ["a1.", "b1.", "b2."]  # both draws below a gave a1.
    assert tree.sampled == 2 + 3 + 2 + 3  # greedy, then the children of each, as worked out below


@pytest.mark.parametrize(
    ("value", "greedy", "depth", "children"),
    [
        (0.5, 0.2, 0, 7),  # v' = .35; .65^7 = .049 < .05
        (0.6, 0.2, 1, 2),  # v' = .467; 5 tries; 5/2 rounds to even
        (0.3, 0.0, 1, 7),  # v' = .2; .8^14 = .044; 14/2
        (0.99, 0.99, 0, 2),  # one try would do, but two is the least
        (0.0, 0.0, 0, 10),  # and the width is the most
    ],
)
def test_litesearch_spends_more_children_where_the_value_is_low(value, greedy, depth, children):
    tree = Tree(Step((0,), "q"), 0, SearchSettings(method="litesearch", width=10), (0, 1))
    assert (
        children_needed(tree, Node(Step((), ""), 0, depth=depth, value=value), greedy) == children
    )


def test_mcts_simulate_mixes_values_with_rollouts():
    # 1. a, unvisited and best: rollouts .2 and .3, so (.6 + .25)/2 = .425.
    # 2. b, unvisited: rollouts .9 and .1, so (.5 + .5)/2 = .5.
    # 3. Equal bonuses, so b; expand it; b1. backs up .9. Q(b) = .7.
    # 4. a .425 + .6√ln3 = 1.054 < b .7 + .6√(ln3/2) = 1.145; b2. backs up .1. Q(b) = .5.
    # 5. a .425 + .6√ln4 = 1.131 > b .5 + .6√(ln4/3) = .908; expand a; a2. is the third terminal.
    tree, solutions = run("mcts-simulate", n=3, min_rounds=0)
    assert (names(tree.expansions), names(solutions)) == (["", "b", "a"], ["b1.", "b2.", "a2."])
    assert visits(tree) == {"": 5, "a": 2, "b": 3, "a2.": 1, "b1.": 1, "b2.": 1}
    assert [child.q for child in tree.root.children] == pytest.approx([0.3625, 0.5])
    assert run("mcts-simulate", n=1, min_rounds=9)[0].root.visits == 9


def test_dvts_runs_beams_of_one_that_do_not_compete():
    tree, solutions = run("dvts", beam=2)
    assert (names(tree.expansions), names(solutions)) == (["", "", "a", "a"], ["a2.", "a2."])
    trees = [run("dvts", Seeded, beam=8, width=1, seed=seed)[1] for seed in range(3)]
    assert all(len({*names(solutions)}) > 1 for solutions in trees)


def test_rebase_divides_samples_by_softmax():
    # softmax(.6/.2, .5/.2) = .622, .378; of eight samples that is 4.98 and 3.02.
    model = Scripted(STEPS, VALUES)
    tree, solutions = model.run("rebase", n=8)
    parents = [parent for parent, _ in model.drawn]
    assert [parents.count(name) for name in ("", "a", "b")] == [8, 5, 3]
    assert (names(tree.expansions), names(solutions)) == (
        ["", "a", "b"],
        [*STEPS["a"], *STEPS["b"]],
    )


@pytest.mark.parametrize(
    ("rule", "value"), [("last", 0.9), ("min", 0.5), ("product", 0.45), ("mean", 0.7)]
)
@pytest.mark.parametrize("method", ["beam", "sample"])
def test_a_path_is_scored_over_its_steps(method, rule, value):
    solutions = run(method, n=2, path_score=rule)[1]
    assert {node.step.text: node.value for node in solutions}["b1."] == pytest.approx(value)


def test_out_of_budget_a_method_returns_the_best_that_it_finished():
    tree, solutions = run("best-first", budget=4, n=1)
    assert (tree.sampled, names(solutions)) == (4, ["a2."])
    assert run("best-first", budget=2)[1] == []


def test_a_prior_is_the_probability_a_token_normalised_over_distinct_siblings():
    tree, _ = run("beam", width=3)  # a is drawn twice
    assert [child.prior for child in tree.root.children] == pytest.approx([0.75, 0.25])
    (long,) = tree.graft([Step((7, 8), "long", logprob=math.log(0.25))])
    assert long.prior == pytest.approx(0.5)


def test_settings_that_cannot_work_together_are_refused():
    with pytest.raises(InputError, match="method=beam needs a verifier"):
        run("beam", score_range=None)
    with pytest.raises(InputError, match="aggregate=best needs a verifier"):
        run("sample", aggregate="best", score_range=None)
    with pytest.raises(InputError, match="did you mean 'mcts-alpha'"):
        run("mcts_alpha")


def test_particles_are_drawn_anew_by_their_odds():
    """Five particles each are on a and b, at odds of 4 and 1, so eight go to a and two to b."""
    model = Scripted(STEPS, VALUES | {"a": 0.8})
    model.run("particle", n=10, entropic=True)
    assert [parent for parent, _ in model.drawn] == [""] * 10 + ["a"] * 8 + ["b"] * 2

    shares = []
    for seed in range(100):
        model = Scripted(STEPS, VALUES | {"a": 0.8})
        model.run("particle", seed, n=10)
        shares.append([parent for parent, _ in model.drawn].count("a") / 10)
    assert len({*shares}) > 2 and sum(shares) / 100 == pytest.approx(0.8, abs=0.04)


def test_annealing_softens_only_an_early_collapse():
    """Weights of 9/12 and three of 1/12 are worth 144/84 particles, which is 3/7 of the four."""
    odds, counts = np.array([9.0, 1.0]), np.array([1, 3])
    assert annealing(odds, counts, progress=0.25) == pytest.approx(0.75 / (3 / 7))
    assert annealing(odds, counts, progress=0.5) == annealing(odds**0.5, counts, 0.25) == 1


def test_deepconf_drops_a_trace_at_the_step_that_falls_below_the_bar():
    """The warm-up's lowest scores are 0.6 along a and 0.5 along b, so the bar is 0.55."""
    model = Scripted(STEPS, VALUES | {"a1.": 0.7})
    tree, solutions = model.run("deepconf", n=4, warm_up=2, keep_share=0.5)
    assert [step for _, step in model.drawn] == ["a", "b", "a1.", "b1.", "a", "b", "a1."]
    assert names(solutions) == ["a1.", "a1."]
    assert names(node for node in tree.nodes if node.pruned) == ["b"]


def test_widening_returns_to_a_node_only_when_its_descents_have_failed():
    # With one child at a time: the root falls to .25 and gives a (.6). Then a gives a1. and a2.,
    # and falls to .3 and .15. So the root has another turn. It gives b, whose b1. is good enough.
    tree, solutions = run("widening", width=1, fading=0.5)
    assert names(tree.expansions) == ["", "a", "a", "", "b"]
    assert names(solutions) == ["a1.", "a2.", "b1."] and tree.sampled == 5
    assert run("widening", width=1, good_enough=0.2)[0].sampled == 2


def test_widening_can_leave_a_node_whose_likely_children_it_has_seen():
    # Without it, `a` gets a third turn and repeats a1. With it, a (.6) has half left after a1. and
    # nothing after a2., so the root (.5) has its turn with the quarter that it has left.
    assert names(run("widening", width=1, fading=0.95)[0].expansions)[:4] == ["", "a", "a", "a"]
    tree, _ = run("widening", width=1, fading=0.95, avoid_repeats=True)
    assert names(tree.expansions) == ["", "a", "a", "", "b"]


def test_widening_does_not_follow_a_step_that_it_has_drawn_before():
    tree, solutions = run("widening", good_enough=1, rounds=9)
    assert sorted(names(solutions)) == ["a1.", "a2.", "b1.", "b2."] and len({*tree.expansions}) == 3


@pytest.mark.parametrize("unscored", [[""], ["", "a", "b"]])
def test_widening_goes_down_and_returns_where_the_verifier_says_nothing(unscored):
    _, solutions = run("widening", width=1, values=dict.fromkeys(unscored, 0))
    assert names(solutions)[-1] == "b1."
