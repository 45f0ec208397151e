"""`branchwise tune`."""

from tiny import QUESTIONS
from workspaces import with_models

from branchwise import Problem, Solver
from branchwise.cli.options import workspace_for
from branchwise.cli.solvers import build_solver
from branchwise.data import pools
from branchwise.data.rollouts import draw_rollouts
from branchwise.data.settings import RolloutSettings
from branchwise.reports.runs import load_summary
from branchwise.search.settings import SearchSettings
from branchwise.solver.tuner import STOPPINGS, WEIGHINGS, Tuner, narrowed
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.editing import change_params
from branchwise.workspace.params import Params


def test_it_beats_a_poor_default_and_sees_the_test_problems_only_afterwards(
    cli, taught, tmp_path, monkeypatch
):
    with_models(tmp_path, *taught)
    change_params(tmp_path, {"search.temperature": 9, "search.merge": "none"})
    test = {problem.question for problem in load_problems(layout.PROBLEMS / "test.jsonl")}
    seen, tree = [], Solver.tree

    def spy(self, question):
        seen.append(question)
        assert question not in test or "tuned-60" in layout.PARAMS.read_text()
        return tree(self, question)

    monkeypatch.setattr(Solver, "tree", spy)
    assert "vs tuned-60" in cli("tune", "--budget", 60, "--trials", 10).out
    assert sum(question in test for question in seen) == 3 * len(test)
    tuned, default = (load_summary(layout.TUNING / "tuned-60" / n) for n in ("tuned-60", "default"))
    assert tuned["accuracy"] > default["accuracy"] + 0.5 and tuned["tokens"] <= 60

    assert Params.load().recommended == "tuned-60"
    solver = build_solver(workspace_for(None))
    results = solver.solve_many(load_problems(layout.PROBLEMS / "test.jsonl"))
    assert sum(result.tokens.sampled for result in results) == tuned["tokens"] * len(test)


def test_weak_trials_are_dropped_early_and_finished_ones_are_not_repeated(models, tmp_path):
    judged = []

    def brevity(rows):
        judged.extend(rows)
        return [-row["tokens"]["sampled"] for row in rows]

    tuner = Tuner(Solver(*models(), max_tokens=6), QUESTIONS[:8], 200, brevity)
    winner = tuner.winner([], 10, tmp_path / "trials")
    first, judged[:] = len(judged), []
    assert tuner.winner([], 10, tmp_path / "trials") == winner
    assert 0 < first - len(judged) < 10 * 8


def test_the_default_is_narrowed_to_a_smaller_budget_so_that_it_can_finish():
    wide = SearchSettings(method="best-first", budget=1500, root_width=60, width=12)
    assert narrowed(wide, 300) == {"root_width": 12, "width": 3}
    assert narrowed(SearchSettings(method="beam", budget=1000, beam=8), 250) == {"beam": 2}
    assert narrowed(wide, 1500) == narrowed(SearchSettings(), 300) == {}


def test_votes_are_replayed_on_stored_samples_before_anything_is_sampled(taught, tmp_path):
    problems, sampling = [Problem(q, "19") for q in QUESTIONS[:4]], {"max_tokens": 12}
    settings = RolloutSettings(validation_samples=6, sampling=sampling)
    pools.write_pool(
        draw_rollouts([taught[0]], problems, "validation", settings, 0, tmp_path), tmp_path
    )
    solver, batches = Solver(*taught, keep_draws=tmp_path, **sampling), []
    pools.fill_from_pool(solver, tmp_path, "validation")

    def thrift(rows):
        batches.append([row["tokens"] for row in rows])
        return [-row["tokens"]["sampled"] for row in rows]

    Tuner(solver, problems, 200, thrift).winner(
        [], 1, tmp_path / "trials", {"n": 6, "temperature": solver.settings.temperature}
    )
    replays = len(WEIGHINGS) * len(STOPPINGS)
    forwarded = [sum(tokens["policy_forward"] for tokens in batch) for batch in batches]
    assert not any(forwarded[:replays]) and forwarded[replays]
    assert len({sum(tokens["sampled"] for tokens in batch) for batch in batches[:replays]}) > 1
