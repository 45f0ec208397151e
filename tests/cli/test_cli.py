import json
import signal
import subprocess
import sys
import time

import pytest
from commands import rows, run
from tiny import QUESTIONS

from branchwise import Solver

SMALL = ["--set", "max_tokens=24", "--set", "step_tokens=6", "--set", "beam=2"]


@pytest.fixture
def problems(tmp_path):
    path = tmp_path / "problems.csv"
    path.write_text("Question;Answer\n" + "".join(f"{question};1\n" for question in QUESTIONS))
    return path


def test_help_imports_nothing_heavy():
    imported = run(sys.executable, "-X", "importtime", "-m", "branchwise", "--help").stderr
    assert "typer" in imported
    assert not any(name in imported for name in ("torch", "transformers", "numpy", "pydantic"))


def test_solve_writes_the_documented_rows_in_order_as_the_api_does(cli, models, problems):
    policy, verifier = models()
    arguments = ["--policy", policy, "--verifier", verifier, "--seed", 3, *SMALL]
    written = rows(cli("solve", "--input", problems, "--limit", 6, *arguments).out)
    fields = ["id", "question", "solution", "answer", "score", "correct", "status", "candidates"]
    assert list(written[0]) == [*fields, "tokens", "failure"]
    assert list(written[0]["tokens"]) == ["sampled", "unique", "policy_forward", "verifier_forward"]
    assert [row["question"] for row in written] == QUESTIONS[:6]
    assert all(row["correct"] == (row["answer"] == "1") for row in written)

    solver = Solver(policy, verifier, seed=3, max_tokens=24, step_tokens=6, beam=2)
    results = solver.solve_many(QUESTIONS[:6])
    assert [row["solution"] for row in written] == [result.solution for result in results]
    assert any(result.solution for result in results)
    assert {result.correct for result in results} == {None}


def test_a_saved_tree_holds_the_chosen_path_and_the_expansions(cli, models, problems, tmp_path):
    policy, verifier = models()
    arguments = ["--policy", policy, "--verifier", verifier, "--method", "mcts-alpha", *SMALL]
    arguments += ["--set", "n=4", "--trees", "trees", "--output", "out"]
    cli("solve", "--input", problems, "--limit", 8, *arguments)
    saved = zip(*(rows((tmp_path / name).read_text()) for name in ("trees", "out")), strict=True)
    tree, row = next((tree, row) for tree, row in saved if row["status"] == "ok")
    nodes, index, text = tree["nodes"], tree["chosen"], ""
    assert nodes[index]["score"] == row["score"] and nodes[index]["visits"]
    while index:
        text, index = nodes[index]["text"] + text, nodes[index]["parent"]
    assert text.strip() == row["solution"]
    parents = [node["parent"] for node in nodes[1:]]
    assert (tree["format_version"], tree["expansions"]) == (1, [*dict.fromkeys(parents)])


def test_a_budget_too_small_for_any_answer_says_so(cli, models):
    arguments = ["--policy", models()[0], "--verifier", "prompted", "--set", "budget=1"]
    assert "the budget ran out" in cli("solve", QUESTIONS[0], *arguments).out


def test_a_killed_run_resumes_to_the_same_rows(cli, models, problems, tmp_path):
    policy, verifier = models()
    command = ["solve", "--input", problems, "--policy", policy, "--verifier", verifier, *SMALL]
    output, partial = tmp_path / "out.jsonl", tmp_path / "out.jsonl.partial"
    slowly = [*command, "--output", output, "--set", "batch=1"]
    with subprocess.Popen([sys.executable, "-m", "branchwise", *map(str, slowly)]) as process:
        while process.poll() is None and not (partial.exists() and partial.stat().st_size > 4000):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not output.exists()

    assert "of 100 problems are already done" in cli(*command, "--output", output).err
    resumed, unbroken = rows(output.read_text()), rows(cli(*command).out)
    assert [row["question"] for row in resumed] == QUESTIONS and not partial.exists()
    assert sum(a["solution"] == b["solution"] for a, b in zip(resumed, unbroken, strict=True)) >= 98


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "widht=3"], "unknown setting 'widht'; did you mean 'width'?"),
        (["--set", "width=0"], "width: Input should be greater than 0"),
        (["--set", "width"], "expected KEY=VALUE"),
        (["--method", "beams"], "did you mean 'beam'?"),
        (["--task", "gsm8"], "did you mean 'gsm8k'?"),
        (["--task", "game24"], "four whole numbers"),
        (["--set", "select=thompson"], "select=thompson needs a verifier with uncertainty"),
        (["--set", "merge=embedding"], "needs an embedder"),
        (["--set", "device=abacus"], "device 'abacus' is not available"),
        (["--policy", "no/such/folder"], "no such model folder"),
        (["--verifier", "nowhere"], "not a verifier folder"),
        (["--input", "problems.csv"], "either a question or --input"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(cli, models, arguments, message):
    policy, verifier = models()
    error = cli("solve", "q", "--policy", policy, "--verifier", verifier, *arguments, status=2).err
    assert message in error and error.count("\n") == 1


def test_no_command_overwrites_its_input(cli, models, problems):
    before = problems.read_bytes()
    cli("solve", "--input", problems, "--output", problems.name, "--policy", models()[0], status=2)
    cli("grade", problems, "--task", "gsm8k", "--output", problems, status=2)
    assert problems.read_bytes() == before


def test_grade_keeps_the_rows_and_adds_two_columns(cli, tmp_path):
    given = [
        {"question": "q", "gold": "1,000", "solution": "So **$1000**.", "note": [1]},
        {"question": "q", "gold": 2, "solution": "", "correct": True},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, given)))
    graded = rows(cli("grade", "rows.jsonl", "--task", "gsm8k").out)
    added = [{"answer": "1000", "correct": True}, {"answer": None, "correct": False}]
    assert graded == [row | more for row, more in zip(given, added, strict=True)]


def test_check_counts_problems_or_names_the_rows_at_fault(cli, problems):
    assert cli("check", problems, "--task", "gsm8k").out == "100 problems\n"
    problems.write_text("question,answer\na,1\nb,\nA,1\n")
    error = cli("check", problems, "--grader", "number", status=2).err
    assert f"error: no answer: {problems}, line 3" in error
    assert f"warning: a question is repeated: {problems}, line 2; {problems}, line 4" in error


def test_init_loses_nothing_and_fetch_fills_the_workspace(cli, tmp_path, monkeypatch):
    assert "did you mean 'gsm8k-cpu'" in cli("init", "w", "--recipe", "gsm8k_cpu", status=2).err
    assert "branchwise fetch" in cli("init", "w", "--recipe", "gsm8k-cpu").out
    assert "already exists" in cli("init", "w", "--recipe", "smoke", status=2).err

    (tmp_path / "gsm8k").mkdir()
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / "gsm8k" / name).write_text(name)
    monkeypatch.chdir(tmp_path / "w/stages")
    cli("fetch", "--from", tmp_path)
    assert (tmp_path / "w/data/raw/gsm8k/test.jsonl").read_text() == "test.jsonl"
    assert "run `dvc repro`" in cli("solve", "q", status=2).err


def test_a_verifier_of_another_task_is_used_as_outside_a_workspace(cli, models, tmp_path):
    policy, verifier = models()
    arguments = "solve", QUESTIONS[0], "--policy", policy, "--verifier", verifier, *SMALL
    outside = cli(*arguments).out
    cli("init", tmp_path, "--recipe", "smoke")
    assert cli(*arguments).out == outside
