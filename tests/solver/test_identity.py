"""The identity of a run: every setting counts, unless it is declared harmless."""

import json
import typing

import pytest
import tiny
from servers import serving

from branchwise import Problem, Solver
from branchwise.engine.model_settings import OfScores
from branchwise.engine.settings import EngineSettings
from branchwise.settings import Harmless
from branchwise.solver.identity import run_identity, sampler_identity
from branchwise.solver.settings import SolverSettings
from branchwise.tasks.format import Example, StepFormat

PROBLEMS = [Problem(question, "19") for question in tiny.QUESTIONS[:3]]
HARMLESS = SolverSettings.marked(Harmless)
# For the settings of which no other value can be guessed from the type.
OTHER = {"method": "dfs", "backend": "vllm", "calibration": (1, 2, 3), "verifier": ("prompted",)}
OTHER |= {"outcome_verifier": "prompted", "options": {"a": 1}, "backend_options": {"a": 1}}
OTHER |= {"dtype": "float16"}  # unset, it is float32 here
OTHER |= {"final": "End", "examples": (Example(question="q", solution="s"),)}
HARMLESS_VALUES = {"batch": 1, "cache": False, "cache_mb": 1, "device": "cpu", "free_rows": 16}
HARMLESS_VALUES |= {"device_map": "auto", "verifier_devices": "cpu", "keep_draws": "draws"}


def changed(settings, key):
    value, kind = getattr(settings, key), type(settings).model_fields[key].annotation
    literals = [one for own in (kind, *typing.get_args(kind)) for one in typing.get_args(own)]
    words = [one for one in literals if isinstance(one, str) and one not in (value, "auto")]
    if key in OTHER or words:
        other = OTHER.get(key) or words[0]
    elif isinstance(value, dict):
        other = {"a": 1}
    elif isinstance(value, bool) or kind == bool | None:
        other = not value
    elif isinstance(value, str | tuple) or str in typing.get_args(kind):
        other = ("other",) if isinstance(value, tuple) else "other"
    else:
        other = (value or 0) + 1
    return settings.model_copy(update={key: other})


def identities(solver, settings):
    sampler = sampler_identity(solver.policy, solver.task.format, settings)
    return sampler, run_identity(sampler, settings, solver.task, 0, PROBLEMS)


@pytest.mark.parametrize("key", SolverSettings.model_fields)
def test_a_setting_changes_the_identity_or_is_declared_harmless(models, key, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    solver = Solver(models()[0])
    other = changed(solver.settings, key)
    if key in HARMLESS_VALUES:
        other = solver.settings.model_copy(update={key: HARMLESS_VALUES[key]})
    (sampler, run), (its_sampler, its_run) = (
        identities(solver, s) for s in (solver.settings, other)
    )
    assert (run == its_run) == (key in HARMLESS)
    draws_by_it = EngineSettings.model_fields.keys() - HARMLESS - EngineSettings.marked(OfScores)
    assert (sampler != its_sampler) == (key in draws_by_it)


@pytest.mark.parametrize("key", StepFormat.model_fields)
def test_so_does_each_part_of_the_format(models, key):
    solver = Solver(models()[0])
    before, solver.task.format = solver.identity(PROBLEMS), changed(solver.task.format, key)
    assert solver.identity(PROBLEMS) != before


def answers(*models, **settings):
    results = Solver(*models, max_tokens=12, **settings).solve_many(PROBLEMS)
    return [(result.answer, [one.solution for one in result.candidates]) for result in results]


@pytest.mark.parametrize("search", [{"method": "beam"}, {"method": "sample", "early_stop": "beta"}])
def test_the_harmless_settings_of_models_change_no_answer(taught, search, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    usual = answers(*taught, n=4, **search)
    for key, value in HARMLESS_VALUES.items():
        assert answers(*taught, n=4, **search, **{key: value}) == usual, key


def server(listed):
    """Its replies depend on the seed, and it lists whatever `listed` then holds."""

    def answer(path, body):
        if path.endswith("/models"):
            return 200, json.dumps({"data": [listed]}).encode()
        delta = {"content": f"The answer is {json.loads(body)['seed'] % 9}."}
        event = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
        return 200, f"data: {json.dumps(event)}\n\n".encode()

    return serving(answer)


def test_the_harmless_settings_of_servers_change_no_answer(monkeypatch):
    monkeypatch.setenv("OWN_KEY", "k")
    with server({"id": "m"}) as url, server({"id": "m"}) as another:
        values = {"urls": another, "timeout": 9, "retries": 0, "concurrency": 1}
        values |= {"api_key_variable": "OWN_KEY", "token_cap": 10**6}
        chat = {"backend": "chat", "urls": url, "method": "sample", "n": 4}
        for key, value in values.items():
            assert answers("m", **chat | {key: value}) == answers("m", **chat), key
    # These need a live vLLM to try.
    assert HARMLESS - {*values, *HARMLESS_VALUES} == {"memory_share", "tensor_parallel"}


def test_another_model_behind_one_address_replays_nothing(tmp_path):
    def replayed():
        solver = Solver("m", backend="chat", urls=url, method="sample", n=2, keep_draws=tmp_path)
        return bool(solver.solve("Q?").replayed)

    with server(listed := {"id": "m", "root": "one"}) as url:
        assert [replayed(), replayed()] == [False, True]
        listed["root"] = "another"
        assert not replayed()


def test_auto_counts_as_the_precision_that_it_comes_to(models, monkeypatch):
    def sampler(dtype):
        return Solver(models()[0], dtype=dtype).models.identity

    for has_it, dtype in ((True, "bfloat16"), (False, "float32")):
        monkeypatch.setattr("branchwise.models.loading.has_bfloat16", lambda _, has=has_it: has)
        assert sampler("auto") == sampler(dtype)
    assert sampler("bfloat16") != sampler("float32")


def test_a_plugins_code_and_the_files_beside_it_count(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "beside").mkdir()
    code = "from pathlib import Path\n\ndef right(gold, answer):\n"
    code += "    return answer == Path(__file__).with_name('key.txt').read_text()\n"
    found = set()
    for more, key in (("", "1"), ("", "2"), ("REGISTRY = 1\n", "2"), ("REGISTRY = 1  # so\n", "2")):
        (folder / "own.py").write_text(code + more)
        (folder / "key.txt").write_text(key)
        found.add(Solver(models()[0], task={"grader": "beside.own:right"}).identity(PROBLEMS))
    assert len(found) == 3


def test_a_solver_does_not_change(models):
    solver = Solver(models()[0])
    with pytest.raises(AttributeError, match="does not change"):
        solver.seed = 1
    assert (solver.variant(1).seed, solver.seed) == (1, 0)


def test_a_solver_takes_over_models_only_if_they_are_loaded_alike(models):
    def after_a_vote(*given, **settings):
        (first := Solver(*models(), method="sample", n=2, max_tokens=8)).solve("q")
        engine, own = first.engine, Solver(*given, max_tokens=8, **settings)
        alone = Solver(*given, max_tokens=8, **settings).solve("q").row()
        taken = own.after(first)
        assert taken.solve("q").row() == alone
        return taken.engine is engine

    assert after_a_vote(*models(), method="beam", batch=3, temperature=0.3)
    assert not after_a_vote(models()[0]) and not after_a_vote(*models(), dtype="bfloat16")
    assert not after_a_vote(*models(), task={"prompt": "{question}?"})
