"""A grader's failure is never a label."""

import asyncio
import json
import sys

import pytest
from commands import program, rows, run
from tiny import QUESTIONS

from branchwise import InputError, Problem, Solver, compare
from branchwise.data.outcomes import Outcomes
from branchwise.data.settings import RewardSettings
from branchwise.files import write_jsonl
from branchwise.reports.runs import load_summary, save_run
from branchwise.solver.given import resolve_task
from branchwise.solver.resuming import solve_resumably

QUERY = "SELECT city, COUNT(*)\nFROM customers\nWHERE answer = 'yes'"


def task_of(function, **settings):
    return resolve_task({"grader": function, **settings}, [])


def crashing(solution, gold):
    return 1 / int(gold)


def skipping(completions, answer):
    return [1 if int(one) else None for one in answer]


def exiting(solution, gold):
    return int(gold) or sys.exit(0)


def crashing_batch(completions, answer):
    return [1 / int(one) for one in answer]


@pytest.mark.parametrize("function", [crashing, exiting, skipping, crashing_batch])
def test_failures_are_left_out_of_the_labels_and_many_stop_the_run(function, tmp_path, capsys):
    def labels(failures):
        problems = [Problem(str(n), str(int(n >= failures))) for n in range(200)]
        rollouts = [{"question": p.question, "solution": "1", "finished": True} for p in problems]
        outcomes = Outcomes(task_of(function), RewardSettings(), problems)
        return [row["label"] for row in outcomes.labelled(rollouts, tmp_path)]

    with pytest.raises(InputError, match="5 of 200 solutions are ungraded, because the grader"):
        labels(5)
    assert labels(4) == [1] * 196  # and the failures were not kept for this second attempt
    assert "4 of 200 solutions are ungraded" in capsys.readouterr().err


def test_accuracy_leaves_out_an_ungraded_problem_and_counts_it(taught, tmp_path):
    solver = Solver(taught[0], task={"grader": crashing})
    problems = [Problem(question, str(int(n > 0))) for n, question in enumerate(QUESTIONS[:10])]
    journal = solve_resumably(solver, problems, tmp_path / "journal", "run")
    first = journal[0]["row"]
    assert (first["correct"], first["failure"]) == (None, None)
    assert "ZeroDivisionError" in first["ungraded"]
    save_run(tmp_path, {}, {0: journal}, str.__eq__, False)
    summary = load_summary(tmp_path)
    assert (summary["accuracy"], summary["ungraded"], summary["problems"]) == (1, 1, 10)
    (compared,) = compare({"run": solver.solve_many(problems)})
    assert (compared["accuracy"], compared["ungraded"]) == (1, 1)
    with pytest.raises(InputError, match="problems are ungraded"):
        solve_resumably(solver, [Problem(q, "0") for q in QUESTIONS], tmp_path / "other", "run")


def verl(data_source, solution_str, ground_truth, extra_info=None):
    return ground_truth == "19"


@pytest.mark.parametrize("function", [crashing, skipping, verl])
def test_a_question_without_a_gold_is_neither_right_nor_wrong(taught, function):
    for question in (QUESTIONS[0], {"question": QUESTIONS[0], "answer": ""}):
        for most in (2, 50):  # unfinished, and finished
            row = (
                Solver(taught[0], task={"grader": function}, max_tokens=most).solve(question).row()
            )
            assert (row["correct"], row["failure"], row.get("ungraded")) == (None, None, None)


def test_a_function_that_takes_no_gold_needs_none():
    (verdict,) = task_of(lambda solution: "7" in solution).grade([Problem("Q?")], ["7"])
    assert verdict.correct


def test_rewards_are_rounded_to_full_marks_and_not_clipped_to_them():
    def reward(value):
        return task_of(lambda gold: value).grade([Problem("Q?", "1")], ["1"])[0].reward

    assert [*map(reward, [0.7 + 0.2 + 0.1, 0.99, -1, float("nan")])] == [1, 0.99, 0, None]
    with pytest.raises(InputError, match="reward of 2, and full marks are 1"):
        reward(2)
    with pytest.raises(InputError, match="not a list of rewards"):
        task_of(lambda completions: None).grade([Problem("Q?", "1")], ["1"])


def test_a_function_may_print_and_be_async_inside_a_running_loop(capsys):
    async def reward(solution, gold):
        print("thinking")
        return 1

    async def notebook():
        return task_of(reward).grade([Problem("Q?", "1")], ["1"])

    assert asyncio.run(notebook())[0].correct
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (QUERY, QUERY),
        (f"<think>Hm.</think>\n{QUERY}\n", QUERY),
        (f"Try this:\n```sql\n{QUERY}\n```\nIt counts them.", QUERY),
        (f"{QUERY}\n```", QUERY),
        (f"Answer: {QUERY}", QUERY),
        (f"The answer is:\n{QUERY}", QUERY),
        (f"So:\n<answer>\n{QUERY}\n</answer>", QUERY),
        ("Use ```SELECT 1```.", "SELECT 1"),
        ("def f():\n    answer: int = 3\n    return answer",) * 2,
        ("```python\nprint(6 * 7)\n```\nThe answer is \\boxed{42}. That's it.", "42"),
        ("Answer: 42\nExplanation: six sevens", "42"),
        ("One.\nTwo.", "One.\nTwo."),
        ("6 * 7 = 42.\nThe answer is 42.\nI hope that helps.", "42"),
        ("So it is $\\boxed{42}$.", "42"),
    ],
)
def test_a_reward_functions_answer_is_the_whole_reply_unless_one_is_marked(reply, answer):
    assert task_of(crashing).grader.extract(reply) == answer


@pytest.fixture
def programs(tmp_path):
    program("bwrap")
    row = {"question": "Write f.", "test": "assert f() == 1", "solution": "def f(): return 1"}
    write_jsonl(tmp_path / "in.jsonl", [row | {"id": n} for n in range(5)])
    return tmp_path


def test_a_sandbox_that_cannot_have_its_limits_is_an_error(programs):
    script = (
        "from branchwise.tasks.sandbox.running import *; import resource\n"
        "from branchwise.errors import plain_errors\n"
        "resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))\n"
        "with plain_errors(): run_programs([Program('')], ProgramLimits(memory_mb=8192))"
    )
    assert "task.limits go beyond" in run(sys.executable, "-c", script, status=2).stderr


def test_a_sandbox_that_breaks_midway_grades_nothing_and_needs_no_disk(programs, cli, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/no/such/folder")
    assert "5 of 5 correct" in cli("grade", "in.jsonl", "--grader", "code").err
    monkeypatch.setattr("branchwise.tasks.sandbox.running._walls", lambda _: ["--broken"])
    said = cli("grade", "in.jsonl", "--grader", "code", status=2)
    assert "5 of 5 solutions are ungraded, because the sandbox could not start" in said.err
    assert {json.dumps(row["correct"]) for row in rows(said.out)} == {"null"}
