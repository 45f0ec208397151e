"""Code tasks: the sandbox, the tests that judge, and the examples that guide and group."""

import json
import os
import socket

import pytest
from commands import program

from branchwise import InputError, Problem, Solver
from branchwise.tasks.grading.programs import examples_in, public_tests
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import TaskSettings, describe, load_task
from branchwise.tasks.sandbox import hosts
from branchwise.tasks.sandbox.running import OPT_OUT, Program, ProgramLimits, run_programs
from branchwise.tasks.store import save_problems
from branchwise.workspace.params import Params

TIGHT = ProgramLimits(seconds=1, memory_mb=128, output_kb=64)
STUB = {
    "task_id": "Own/1",
    "prompt": 'import math\n\n\ndef root(n):\n    """Its whole square root.\n    >>> root(9)\n'
    '    3\n    """\n',
    "entry_point": "root",
    "canonical_solution": "    whole = math.isqrt(n)\n    return whole\n",
    "test": "def check(candidate):\n    assert candidate(17) == 4\n",
}
PROSE = {
    "prompt": "Write a function that doubles a number.",
    "code": "def double(n):\n  return 2 * n",
    "test_imports": ["import math"],
    "test_list": ["assert double(2) == 4", "assert math.isclose(double(1.5), 3)"],
}


@pytest.fixture(autouse=True)
def bubblewrap():
    program("bwrap")


@pytest.fixture
def task():
    return load_task(TaskSettings(grader="code", limits=TIGHT))


@pytest.fixture
def read(task, tmp_path):
    def read(row):
        (tmp_path / "in.jsonl").write_text(json.dumps(row))
        ((_, problem),) = read_problems(tmp_path / "in.jsonl", task)
        return problem

    return read


def passes(*sources):
    return [one is not None for one in run_programs([Program(s) for s in sources], TIGHT)]


def test_harmful_programs_fail_and_the_others_go_on(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("mine")
    monkeypatch.setenv("SECRET", "mine")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        harmful = {
            "loops": "while True: pass",
            "sleeps": "import time; time.sleep(60)",
            "forks": "import os; os.fork()",
            "starts a process": "import subprocess, sys; subprocess.run([sys.executable, '-V'])",
            "starts a thread": "import threading; threading.Thread().start()",
            "fills memory": "x = bytearray(1 << 28)",
            "fills shared memory": "import os; os.memfd_create('x')",
            "lifts a limit": "import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))",
            "floods": "for _ in range(9999):\n try: print('x' * 999)\n except OSError: pass",
            "reads a file": f"open({str(secret)!r})",
            "reads the project": f"open({__file__!r})",
            "reads the environment": "import os; os.environ['SECRET']",
            "reads its parent's": "assert b'SECRET' in open('/proc/1/environ', 'rb').read()",
            "writes": "open('/x', 'w')",
            "writes to a device's folder": "open('/dev/shm/x', 'w')",
            "connects": f"import socket; socket.create_connection({listener.getsockname()})",
            "ends early": "import os; os._exit(0)",
            "exits": "raise SystemExit(0)",
        }
        *verdicts, harmless = passes(*harmful.values(), "import hashlib, random; print('fine')")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert harmless and [name for name, one in zip(harmful, verdicts, strict=True) if one] == []


def test_without_bubblewrap_it_refuses_unless_told(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("mine")
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    with pytest.raises(InputError, match=f"not installed.*{OPT_OUT}=none"):
        passes("pass")
    (broken := tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1")
    broken.chmod(0o755)
    with pytest.raises(InputError, match="no namespaces"):
        passes("pass")
    monkeypatch.setenv(OPT_OUT, "none")
    assert passes(f"open({str(secret)!r})", "while True: pass") == [True, False]


def test_a_sandbox_that_cannot_start_names_the_step_for_its_host(tmp_path, monkeypatch):
    (broken := tmp_path / "bwrap").write_text("#!/bin/sh\nexit 1")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.setattr(hosts, "APPARMOR_SWITCH", switch := tmp_path / "switch")
    monkeypatch.setattr(hosts, "CONTAINER_MARKS", [mark := tmp_path / "mark"])
    steps = ["max_user_namespaces", f"profile bwrap {broken} .*apparmor_parser", "seccomp=unconf"]
    for step, next_sign in zip(steps, [switch, mark, mark], strict=True):
        with pytest.raises(InputError, match=step):
            passes("pass")
        next_sign.write_text("1\n")


def test_a_function_is_completed_in_any_of_the_ways_that_models_write(task, read):
    problem = read(STUB)
    assert problem.id == "Own/1" and "17" not in problem.question
    right = [
        *problem.solutions,
        problem.solutions[0].strip(),
        "Sure:\n```python\ndef root(n):\n    return math.isqrt(n)\n```\nUse it:\n```\nroot(x)\n```",
        "```python\nwhole = math.isqrt(n)\nreturn whole\n```",
        "1. Write:\n   ```python\n   def root(n):\n       return int(n ** 0.5)\n   ```",
        "Here: ```python\ndef root(n):\n    return math.isqrt(n)```",
        "```python\nimport cmath\n```\n```python\ndef root(n): return int(abs(cmath.sqrt(n)))\n```",
        "```python\ndef root(n): return math.isqrt(n)\n```\n```python\ndef demo(): root(1)\n```",
        "<think>```python\ndef root(n): 0\n```</think>def root(n): return int(n ** 0.5)",
    ]
    wrong = ["def root(n): return 3", "I cannot.", "def other(n): return 4", "pass", None]
    verdicts = task.grade([problem] * len(right + wrong), right + wrong)
    assert [one.correct for one in verdicts] == [True] * len(right) + [False] * len(wrong)


def test_the_first_of_a_list_of_tests_names_the_function(task, read):
    problem = read(PROSE)
    assert problem.question.endswith("import math\nassert double(2) == 4")
    verdicts = task.grade([problem] * 2, [*problem.solutions, "def double(n): return n * n"])
    assert [one.correct for one in verdicts] == [True, False]


@pytest.mark.parametrize(
    "tests",
    [
        "def test_one():\n    assert f() == 1",
        "def main():\n    assert f() == 1\nif __name__ == '__main__':\n    main()",
        "async def test_one():\n    assert f() == 1",
        "import math\nx = 1\nassert math.isclose(\n    f(), x)\nassert f()",
        "class Of:\n  def setup_method(self): self.x = 1\n  def test(self): assert f() == self.x",
        "class TestF:\n    def test_one(self):\n        assert f() == 1",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n"
        "        self.assertEqual(f(), 1)\nif __name__ == '__main__':\n    unittest.main()",
    ],
)
def test_tests_that_are_only_defined_are_run(task, read, tests):
    problem = read({"question": "Write f.", "Tests": tests})
    verdicts = task.grade([problem] * 2, ["def f(): return 1", "def f(): return 2"])
    assert [one.correct for one in verdicts] == [True, False]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (None, "no tests"),
        ("f(1) == 2", "never assert"),
        ("def verify():\n    assert f()", "never assert"),
        ("def check(f):\n    assert f()", "entry_point"),
        ("def test_f(x):\n    assert f(x)", "takes arguments"),
        ("import absent\nassert f()", "import absent"),
        ("assert (", "not valid Python"),
        ([{"given": "1"}], "expected Python code"),
    ],
)
def test_tests_that_could_fail_nothing_are_refused(read, tests, message):
    with pytest.raises(InputError, match=f"in.jsonl, line 1: .*{message}"):
        read({"question": "Write f.", "test": tests})


@pytest.mark.parametrize(
    "shown",
    ["assert f() == 1", "f()  # 1", "class Node:\n    def __init__(self):\n        self.x = 1"],
)
def test_code_in_a_question_is_not_always_to_be_completed(task, read, shown):
    problem = read({"question": f"Write f.\n```python\n{shown}\n```", "test": "assert f() == 1"})
    assert task.grade([problem], ["def f(): return 1"])[0].correct


def test_tests_are_tried_before_they_are_trusted(task, read):
    idle = "def same(a, b): assert a == b\ndef run(): same(f(), 1)"
    with pytest.raises(InputError, match="pass without any program"):
        task.grade([read({"question": "Write f.", "test": idle})], ["pass"])
    (verdict,) = task.grade([read(PROSE | {"code": "def double(n): return n"})], ["pass"])
    assert verdict.correct is None
    assert "fail its own solution" in verdict.ungraded


def test_stored_problems_and_limits_are_graded_alike(task, read, tmp_path):
    save_problems(tmp_path / "test.jsonl", [("here", problem := read(PROSE))])
    ((_, stored),) = read_problems(tmp_path / "test.jsonl", task)
    assert (stored.question, stored.data) == (problem.question, problem.data)
    card = describe(TaskSettings(grader="code", limits=TIGHT))
    assert load_task(TaskSettings.parse(card)).grader.limits == TIGHT
    given = Solver("unused", task=task).problem(0, Problem(PROSE["prompt"], data=PROSE))
    assert given.data == problem.data


def test_programs_vote_by_what_they_give_on_the_public_examples(task, read):
    bodies = ["2 * n", "n + n", "n * n", "3 * n", "1 / 0", "2 / 0"]
    programs = [f"def double(n): return {body}" for body in bodies]
    twice, added, squared, *others = task.grader.ballots(read(PROSE), programs)
    # The hidden test would tell the square apart, and is not asked.
    assert twice == added == squared and len({twice, *others}) == 4
    assert task.grader.ballots(Problem(read(PROSE).question), programs) == programs


def test_the_public_examples_are_a_verifier(read):
    question = read(STUB).question
    assert examples_in(question + "\n>>> not code at all\n") == (("root(9)", "3"),)
    scores = [public_tests(question, f"def root(n): return {n}", True) for n in (3, 4, "x")]
    assert scores == [1, 0, 0] and public_tests(question, "def root(n):", False) == 0.5


def test_init_knows_a_file_with_tests(cli, tmp_path):
    (tmp_path / "own.json").write_text(json.dumps([STUB, PROSE]))
    assert "warning" not in cli("init", "w", "--data", "own.json").err
    assert Params.load(tmp_path / "w/params.yaml").task.grader == "code"


def test_other_limits_do_not_resume_a_runs_verdicts(models):
    tasks = ({"grader": "code", "limits": {"seconds": seconds}} for seconds in (1, 20))
    assert len({Solver(models()[0], task=task).identity([]) for task in tasks}) == 2
