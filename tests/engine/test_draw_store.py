"""Draws that one search keeps, and later ones replay."""

import pytest
import tiny

from branchwise import InputError, Solver
from branchwise.engine.draw_store import DrawStore
from branchwise.search.node import Node, Step
from branchwise.search.requests import Draw, Sampling
from branchwise.tasks.format import Turn

QUESTIONS = tiny.QUESTIONS[:4]
BEAM = {"method": "beam", "beam": 2, "width": 3, "max_tokens": 12, "step_tokens": 4}


@pytest.fixture(scope="module")
def probed(models, tmp_path_factory):
    return models()[0], tiny.make_probe(tmp_path_factory.mktemp("probe"), models()[0])


def paths(solver):
    results = solver.solve_many(QUESTIONS, keep_tree=True)
    nodes = [node for result in results for node in result.tree["nodes"]]
    forwarded = sum(r.tokens.policy_forward + r.tokens.verifier_forward for r in results)
    return [node["text"] for node in nodes], [node["score"] for node in nodes], forwarded


@pytest.mark.parametrize("search", [BEAM, {"method": "sample", "n": 3, "max_tokens": 12}])
@pytest.mark.parametrize("verifier", ["probe", "confidence"])
def test_a_second_run_gives_the_same_and_forwards_nothing(probed, tmp_path, search, verifier):
    models = probed[0], probed[1] if verifier == "probe" else verifier
    plain = paths(Solver(*models, **search))
    first, second = (paths(Solver(*models, keep_draws=tmp_path, **search)) for _ in range(2))
    assert first[0] == plain[0] and first[1] == pytest.approx(plain[1], abs=2e-3)
    assert second[0] == plain[0] and second[1] == pytest.approx(first[1], abs=1e-5)
    assert (first[2], second[2]) == (plain[2], 0)


@pytest.mark.parametrize(
    "change", [{"beam": 3}, {"temperature": 0.5}, {"step_tokens": 3}, {"seed": 1}, {"node": 4}]
)
def test_another_search_gets_its_own_results(probed, tmp_path, change):
    paths(Solver(*probed, keep_draws=tmp_path, **BEAM))
    plain, kept = (paths(Solver(*probed, keep_draws=k, **BEAM | change)) for k in (None, tmp_path))
    assert kept[0] == plain[0] and (kept[2] < plain[2] or "beam" not in change)


def test_another_model_replays_nothing(models, tmp_path):
    vote = {"method": "sample", "n": 2, "max_tokens": 8, "keep_draws": tmp_path}
    solvers = [Solver(models(one)[0], **vote) for one in ("llama", "gpt2", "llama")]
    solvers.append(Solver(models()[0], dtype="bfloat16", **vote))
    assert [bool(one.solve(QUESTIONS[0]).replayed) for one in solvers] == [0, 0, 1, 0]


def test_a_place_that_cannot_keep_draws_is_named(models, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(InputError, match=r"keep_draws: .*file.* cannot be used"):
        Solver(models()[0], keep_draws=tmp_path / "file").load()


def test_a_damaged_store_costs_only_the_sampling(probed, tmp_path, capsys):
    first = paths(Solver(*probed, keep_draws=tmp_path, **BEAM))
    for file in tmp_path.glob("*.sqlite"):
        file.write_bytes(b"x" * 5000)
    assert paths(Solver(*probed, keep_draws=tmp_path, **BEAM))[0] == first[0]
    assert "draws are not kept" in capsys.readouterr().err


def test_new_problems_another_grader_and_a_larger_vote_sample_only_what_is_new(models, tmp_path):
    def replayed(questions, n, **more):
        vote = {"method": "sample", "max_tokens": 8, "keep_draws": tmp_path}
        results = Solver(models()[0], n=n, **vote, **more).solve_many(questions)
        return [(result.replayed, result.tokens.sampled) for result in results]

    first = [sampled for _, sampled in replayed(QUESTIONS[:2], 2)]
    assert [old for old, _ in replayed(QUESTIONS, 2)] == [*first, 0, 0]
    assert all(old == whole for old, whole in replayed(QUESTIONS, 2, task={"grader": "text"}))
    assert [old for old, whole in replayed(QUESTIONS[:2], 4) if old < whole] == first


def test_stored_and_new_scores_of_confidence_go_together(models, tmp_path):
    for n in (2, 4):
        vote = {"method": "sample", "n": n, "max_tokens": 12}
        plain, kept = (
            paths(Solver(models()[0], "confidence", keep_draws=k, **vote)) for k in (None, tmp_path)
        )
        assert kept[0] == plain[0] and kept[1] == pytest.approx(plain[1], abs=2e-3)


def test_a_draw_that_a_server_cut_short_is_not_kept_and_roles_tell_chats_apart(tmp_path):
    def draw(role):
        root = Node(Step((1,), "q", turns=(Turn(role, "q"),)), 0)
        return [Draw(root, 0, 3, Sampling(1.0))]

    store = DrawStore(tmp_path / "draws")
    for tokens, is_kept in (((5, 6), False), ((5, 6, 7), True)):
        store.keep(draw("user"), "solution", [([Step(tokens, "", closed=False)], 0)])
        assert bool(store.find(draw("user"), "solution")[0]) == is_kept
    assert store.find(draw("system"), "solution") == [None]
