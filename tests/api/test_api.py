"""The whole job from Python: what it takes, training, comparing and exporting."""

import gc
import json
import re
import signal
import sys
import threading
from collections import deque
from pathlib import Path

import pytest
import tiny
import torch
from commands import ROOT, rows, run
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from branchwise import (
    InputError,
    Problem,
    Solver,
    Task,
    compare,
    export_verifier,
    save_results,
    train_policy,
    train_verifier,
)
from branchwise.tables import load_table
from branchwise.tasks.registry import TaskSettings, describe, load_task
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params

ROWS = [{"question": question, "answer": "19"} for question in tiny.QUESTIONS[:20]]
SAMPLES = [
    row | {"solutions": ["it is 19.\nThe answer is 19.", "no no\nThe answer is 7."]} for row in ROWS
]
SHORT = {"method": "sample", "n": 4, "max_tokens": 12}


def test_rows_data_sets_and_models_in_memory_give_the_same(models):
    policy = models()[0]
    expected = Solver(policy, **SHORT).solve_many([Problem(r["question"], "19") for r in ROWS[:3]])
    model = AutoModelForCausalLM.from_pretrained(policy)
    before = {name: one.clone() for name, one in model.state_dict().items()}
    solver = Solver((model, AutoTokenizer.from_pretrained(policy)), **SHORT)
    for given in (ROWS[:3], Dataset.from_list(ROWS[:3])):
        assert [r.candidates for r in solver.solve_many(given)] == [r.candidates for r in expected]
    assert all(torch.equal(one, before[name]) for name, one in model.state_dict().items())
    folder = Path(str(solver.policy).strip())
    del solver
    gc.collect()
    assert not folder.exists()
    with pytest.raises(InputError, match="a model and its tokenizer"):
        Solver(model)
    with pytest.raises(InputError, match="row 2: no question"):
        Solver(policy).solve_many([ROWS[0], {"text": "?"}])


def test_verifiers_come_in_any_collection(models):
    policy, verifier = models()
    for given in (verifier, [verifier], deque([verifier]), {verifier: 1}.keys()):
        assert Solver(policy, given).settings.verifier == (str(verifier),)


def test_functions_serve_as_verifier_grader_and_method(models):
    def three(tree):
        return (yield from tree.roll_out([tree.root] * 3))

    solver = Solver(
        models()[0],
        lambda question, solution: 1 / (1 + len(solution)),
        task={"grader": lambda solution, gold: 0.25},
        method=three,
        aggregate="best",
    )
    result = solver.solve(ROWS[0])
    answered = [one for one in result.candidates if one.answer]
    assert len(result.candidates) == 3 and {one.reward for one in answered} == {0.25}
    assert result.solution == min((one.solution for one in answered), key=len)
    assert solver.score("Q?", ["abc", ""]) == [0.25, None]
    with pytest.raises(InputError, match="not a score from 0 to 1"):
        Solver(models()[0], lambda question, solution: 7).score("Q?", ["a"])
    with pytest.raises(InputError, match="a question and a solution"):
        Solver(models()[0], lambda solution: 1).load()


def test_the_engine_goes_on_while_a_reward_function_runs(taught):
    asked, sizes, all_asked = [], [], threading.Event()

    def once(tree):
        if tree.root.step.text == ROWS[5]["question"]:  # which is admitted after others have ended
            all_asked.set()
        return (yield from tree.roll_out([tree.root], greedy=True))

    def reward(completions, question):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only on the main thread
        assert all_asked.wait(60)
        asked.extend(question)
        sizes.append(len(completions))
        return [1.0] * len(completions)

    solver = Solver(taught[0], task={"grader": reward}, method=once, batch=4)
    assert [one.correct for one in solver.solve_many(ROWS[:6])] == [True] * 6
    assert sorted(asked) == sorted(row["question"] for row in ROWS[:6]) and max(sizes) > 1


def test_a_failure_on_either_thread_leaves_the_solver_usable(taught):
    def reward(solution, gold):
        return 1 / int(gold) if int(gold) else "none"

    solver = Solver(taught[0], task={"grader": reward}, batch=2)
    with pytest.raises(InputError, match="for a reward"):
        solver.solve_many([row | {"answer": "0"} for row in ROWS])
    with pytest.raises(InputError, match="not a score"):
        Solver(taught[0], lambda question, solution: 2, task={"grader": reward}).solve(ROWS[0])
    assert solver.solve(ROWS[0] | {"answer": "1"}).correct


def test_a_tree_is_walked_and_shows_its_text_as_text(models):
    result = Solver(*models(), width=2, beam=1, max_tokens=12).solve("<b>1 & 2?", keep_tree=True)
    tree, walked = result.tree, [*result.tree.walk()]
    assert len(walked) == len(tree["nodes"]) and json.loads(json.dumps(tree)) == tree
    assert [node for depth, node in walked if depth == 1] == [
        tree["nodes"][index] for index in tree.children()
    ]
    assert tree.path(tree.children()[1]) == [0, 2]
    assert "&lt;b&gt;1 &amp; 2?" in tree._repr_html_()


OWN = {"backbone": "own", "steps": 20, "learning_rate": 1e-2, "precision": "float32"}


@pytest.mark.parametrize("settings", [{}, OWN], ids=["probe", "fine-tuned"])
def test_a_verifier_learns_from_rows_of_text(taught, tmp_path, settings):
    verifier = train_verifier(taught[0], SAMPLES, tmp_path / "v", **settings)
    right, wrong = Solver(taught[0], verifier).score(tiny.QUESTIONS[-1], SAMPLES[0]["solutions"])
    assert right > wrong + 0.3


def test_a_probe_learns_from_more_text_than_its_cache_holds(taught, tmp_path):
    verifier = train_verifier(taught[0], SAMPLES, tmp_path / "v", cache_mb=0.1)
    right, wrong = Solver(taught[0], verifier).score(tiny.QUESTIONS[-1], SAMPLES[0]["solutions"])
    assert right > wrong


def test_a_policy_learns_only_the_right_solutions(taught, tmp_path):
    samples = [row | {"answer": "7"} for row in SAMPLES]
    settings = {"steps": 30, "learning_rate": 1e-2, "precision": "float32"}
    trained = train_policy(taught[0], samples, tmp_path / "p", **settings)
    problems = [row | {"answer": "7"} for row in ROWS]
    runs = {
        "old": Solver(taught[0]).solve_many(problems),
        "new": Solver(trained).solve_many(problems),
    }
    old, new = compare(runs)
    assert (old["accuracy"], old["gain"], new["accuracy"], new["gain_low"]) == (0, 0, 1, 1)
    with pytest.raises(InputError, match="other questions"):
        compare(runs | {"few": runs["new"][:3]})
    with pytest.raises(InputError, match="nothing to imitate"):
        save_results(runs["old"], tmp_path / "old.jsonl")
        train_policy(taught[0], tmp_path / "old.jsonl", tmp_path / "q")


def test_training_replaces_no_other_files(taught, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, message in ((tmp_path, "other files"), (taught[0], "the policy itself")):
        with pytest.raises(InputError, match=message):
            train_verifier(taught[0], SAMPLES, folder)
    with pytest.raises(InputError, match="epochs has no meaning"):
        train_verifier(taught[0], SAMPLES, tmp_path / "v", epochs=2)


@pytest.mark.parametrize(
    ("architecture", "card"),
    [
        ("llama", {}),
        ("gpt2", {"calibration": (1.5, -0.2)}),
        ("qwen3", {"calibration": (2, 0.1), "score_range": (-1, 1)}),
    ],
)
def test_an_export_scores_the_same_by_its_own_model_card(cli, tmp_path, architecture, card):
    policy = tiny.make_policy(tmp_path / "policy", architecture)
    if architecture == "qwen3":
        (policy / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    verifier = tiny.make_verifier(tmp_path / "v", policy, **card)
    cli("export", verifier, "out")
    (code,) = re.findall(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.S)
    assert "branchwise" not in code
    exec(code, names := {})
    steps, solver = ["it is 19.", "The answer is 19."], Solver(policy, verifier)
    _, last = names["score_steps"](tmp_path / "out", "What is 1 plus 2?", steps)
    assert [last] == pytest.approx(solver.score("What is 1 plus 2?", ["\n".join(steps)]), abs=1e-4)
    assert "not empty" in cli("export", verifier, "out", status=2).err


def test_a_probe_is_not_exported(models, tmp_path):
    with pytest.raises(InputError, match="backbone: own"):
        export_verifier(models()[0], tiny.make_probe(tmp_path / "p", models()[0]), tmp_path / "out")


def test_a_verifier_of_a_plug_in_task_loads_without_it(models, tmp_path, capsys):
    task = describe(TaskSettings(prompt="{question} =\n")) | {"name": "plugins.gone:Task"}
    verifier = tiny.make_verifier(tmp_path / "v", models()[0], task=task)
    solver = Solver(models()[0], verifier)
    assert solver.score("Q?", ["19"])[0] and solver.task.format.prompt == "{question} =\n"
    assert "plugins.gone:Task, which is not loaded" in capsys.readouterr().err
    assert export_verifier(models()[0], verifier, tmp_path / "out").is_dir()
    with pytest.raises(InputError, match="name it yourself"):
        solver.task.grade([Problem("Q?", "19")], ["19"])
    with pytest.raises(InputError, match="cannot load task"):
        Solver(models()[0], verifier, task="plugins.gone:Task")


def test_a_task_object_lasts_for_the_process_and_its_format_for_good(models, tmp_path, monkeypatch):
    class Sums(Task):
        def __init__(self, sign):
            self.format = Task.format.model_copy(update={"prompt": "{question} " + sign})

    verifier = train_verifier(models()[0], SAMPLES, tmp_path / "v", task=Sums("="))
    assert isinstance(Solver(models()[0], verifier).task, Sums)
    monkeypatch.setattr("branchwise.plugins._GIVEN", {})
    later = Solver(models()[0], verifier).task
    assert type(later) is Task and later.format.prompt == "{question} ="


def test_reasoning_gym_generates_and_judges_by_name(monkeypatch):
    task = load_task(TaskSettings(name="reasoning-gym/chain_sum", options={"size": 5}))
    problem = task.generate()[0]
    verdicts = task.grade([problem] * 2, [f"<answer>{problem.gold}</answer>", "<answer>x</answer>"])
    assert [one.correct for one in verdicts] == [True, False]
    with pytest.raises(InputError, match="did you mean 'chain_sum'"):
        load_task("reasoning-gym/chain_sun")
    monkeypatch.setitem(sys.modules, "reasoning_gym.factory", None)
    with pytest.raises(InputError, match="pip install"):
        load_task("reasoning-gym/chain_sum")


def with_a_column_a_model(path):
    attempts = {"small": {"solution": "no\nA: 7"}, "large": {"solution": "yes\nA: 19"}}
    lines = (
        json.dumps({"question": q, "ground_truth": "It is so.\nA: 19"} | attempts) + "\n"
        for q in tiny.QUESTIONS[:20]
    )
    path.write_text("".join(lines))
    return path


def test_samples_with_a_column_a_model_are_scored_and_compared(cli, taught, tmp_path):
    file = with_a_column_a_model(tmp_path / "in.jsonl")
    verifier = train_verifier(taught[0], file, tmp_path / "v")
    cli("score", file, "--verifier", verifier, "--policy", taught[0], "--output", "scored.jsonl")
    cli("curves", "scored.jsonl", "--output", "curves.jsonl")
    found = {
        (r["rule"], r["n"]): r["accuracy"] for r in rows((tmp_path / "curves.jsonl").read_text())
    }
    assert (found["pass", 1], found["best", 2]) == (0.5, 1)


@pytest.mark.slow
def test_a_workspace_trains_on_a_file_of_samples(models, tmp_path):
    file, own = with_a_column_a_model(tmp_path / "in.jsonl"), tmp_path / "w"
    changes = {"base": {"model": str(models()[0])}, "trials": {}, "task.grader": "number"}
    init(own, "probe", changes, file)
    change_params(own, {"rollouts.file": "problems.jsonl"})
    run("dvc", "repro", "verifier@probe", cwd=own)
    labels = load_table(own / "data/labels.parquet")
    assert {(row["solution"], row["label"]) for row in labels} == {
        ("no\nA: 7", 0),
        ("yes\nA: 19", 1),
    }
    tests = {row["question"] for row in rows((own / "data/problems/test.jsonl").read_text())}
    assert len(labels) == 2 * (20 - len(tests)) and not tests & {row["question"] for row in labels}


def test_the_example_trains_and_searches(models, tmp_path, monkeypatch, capsys):
    example = (ROOT / "examples/train_and_search.py").read_text()
    assert len(example.splitlines()) < 25
    lines = (f"{question},{n % 3 + 1}\n" for n, question in enumerate(tiny.QUESTIONS[:30]))
    (tmp_path / "in.csv").write_text("question,answer\n" + "".join(lines))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", str(models()[0]), "in.csv"])
    exec(example, {})
    assert re.findall(r"(?m)^(\w+): \d+%", capsys.readouterr().out) == ["greedy", "vote", "probe"]
