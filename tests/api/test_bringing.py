"""What users bring from elsewhere: reward functions, and samples to score."""

import json
import sys

import pytest
import tiny
from commands import rows

from branchwise import Grader, Problem, Solver, Task
from branchwise.data.outcomes import Outcomes
from branchwise.data.settings import RewardSettings
from branchwise.files import read_jsonl, write_jsonl
from branchwise.tasks.store import load_problems, save_problems

REWARDS = """
def trl(completions, target, **kwargs):
    return [float(str(t) in c) for c, t in zip(completions, target)]

def trl_chat(prompts, completions, **kwargs):
    return [1.0 * (c[0]["content"] == p[-1]["content"]) for p, c in zip(prompts, completions)]

async def skipping(completions):
    return [None] * len(completions)

def verl(data_source, solution_str, ground_truth, extra_info=None):
    passed = [test in solution_str for test in ground_truth["tests"]]
    return {"score": sum(passed) / len(passed) * (data_source == extra_info["source"])}

def wanting(completions, missing):
    return []

def neither(text):
    return 1
"""


@pytest.fixture
def grade(cli, tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)

    def grade(function, row, solutions, status=0):
        write_jsonl(tmp_path / "in.jsonl", [row | {"solution": one} for one in solutions])
        printed = cli("grade", "in.jsonl", "--grader", f"my_rewards:{function}", status=status)
        return (
            printed.err if status else [(r["correct"], r.get("reward")) for r in rows(printed.out)]
        )

    return grade


def test_trl_functions_get_their_columns_and_chats(grade):
    assert grade("trl", {"prompt": "Q?", "target": 7}, ["a 7", "8"]) == [
        (True, None),
        (False, None),
    ]
    chat = {"prompt": [{"role": "user", "content": "echo"}]}
    assert grade("trl_chat", chat, ["echo", "no"]) == [(True, None), (False, None)]
    assert "ungraded, because the grader gave no reward" in grade(
        "skipping", {"prompt": "Q?"}, ["7"], 2
    )


def test_a_verl_function_may_give_part_marks(grade):
    row = {"prompt": "Q?", "data_source": "own", "extra_info": {"source": "own"}}
    row["reward_model"] = {"ground_truth": {"tests": [*"abcd"]}}
    assert grade("verl", row, ["a", "abcd"]) == [(False, 0.25), (True, None)]


def test_a_function_that_cannot_be_called_is_named(grade):
    assert "takes `missing`" in grade("wanting", {"prompt": "Q?"}, ["7"], 2)
    assert "TRL's parameter `completions`" in grade("neither", {"prompt": "Q?"}, ["7"], 2)


def test_part_marks_are_kept_as_labels_and_are_not_right(taught):
    class Quarter(Grader):
        def is_correct(self, problem, answer):
            return 0.25

    task, problem = Task(), Problem(tiny.QUESTIONS[0], "19")
    task.grader = Quarter()
    rollouts = [{"question": problem.question, "solution": "19", "finished": f} for f in (1, 0)]
    labelled = Outcomes(task, RewardSettings(), [problem]).of(rollouts)
    assert [row["label"] for row in labelled] == [0.25, 0]
    assert Solver(taught[0], task=task).solve(problem).correct is False


def test_other_columns_survive_storing(tmp_path):
    problem = Problem("Q?", "1", "id", accepted=("one",), data={"tests": ["a"]})
    save_problems(tmp_path / "stored.jsonl", [("file", problem)])
    (stored,) = load_problems(tmp_path / "stored.jsonl")
    assert vars(stored) == vars(problem)


def test_check_writes_the_problems_as_they_are_asked(cli, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"question": "Q?", "choices": ["x", "y"], "answer": 0}])
    cli("check", "in.jsonl", "--grader", "choice", "--output", "out")
    assert read_jsonl(tmp_path / "out") == [{"id": "1", "question": "Q?\nA. x\nB. y", "gold": "A"}]


@pytest.mark.parametrize("kind", ["verifier", "probe"])
def test_score_gives_what_search_gave_in_every_layout(cli, taught, tmp_path, kind):
    policy, question = taught[0], tiny.QUESTIONS[0]
    verifier = taught[1] if kind == "verifier" else tiny.make_probe(tmp_path / "probe", policy)
    solved = Solver(policy, verifier, method="greedy").solve(question)
    unscored = json.loads(json.dumps(solved.row()).replace(str(solved.score), "null"))
    samples = [
        {"question": question, "solution": solved.solution, "note": "kept"},
        {"question": question, "solution": ["no", solved.solution, "", "no " * 300]},
        unscored,
    ]
    write_jsonl(tmp_path / "in.jsonl", samples)
    printed = cli("score", "in.jsonl", "--verifier", verifier)
    one, listed, row = rows(printed.out)
    same = pytest.approx(solved.score, abs=1e-4)
    assert one == samples[0] | {"score": same}
    assert listed["score"][1:] == [same, None, None] and listed["score"][0] != same
    assert row["score"] == row["candidates"][0]["score"] == same
    assert "2 solutions are empty or too long" in printed.err


def test_score_needs_a_verifier(cli, taught):
    assert "name a --verifier" in cli("score", "in.jsonl", "--policy", taught[0], status=2).err


def test_the_version_is_printed(cli):
    assert cli("--version").out.split()[0] == "branchwise"
