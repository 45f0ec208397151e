"""Problems whose answer is a Python program, and which tests judge.

The examples in a question are public, so they may guide a search and group its votes. The tests in
a problem's row are hidden, and only judge.
"""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from branchwise.errors import InputError
from branchwise.tasks.grading import cases
from branchwise.tasks.grading.fences import code_blocks
from branchwise.tasks.grading.grader import Grader, Reward
from branchwise.tasks.grading.listings import as_module, bodies, program_in
from branchwise.tasks.grading.suites import first_assertion, imports_of, runnable
from branchwise.tasks.problem import Problem
from branchwise.tasks.records import column_key
from branchwise.tasks.sandbox.running import (
    Output,
    Program,
    ProgramLimits,
    run_programs,
    run_scripts,
)
from branchwise.tasks.ungraded import Ungraded

CODE_TESTS = ("test", "tests", "test_list", "hidden_tests")
TESTS = (*CODE_TESTS, "test_cases", *cases.HIDDEN_CASES, cases.PUBLIC_CASES[0])
SETUP = ("test_imports", "test_setup_code")
REFERENCES = ("canonical_solution", "code")
REFERENCES_TRIED = 3  # APPS lists many, some of them in Python 2
EXAMPLE_SECONDS = 2
UNFINISHED = 0.5  # the public tests' score of a program that is still being written
# What LeetCode imports for a `class Solution`.
LEETCODE = """\
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from operator import *
from string import *
from typing import *
from builtins import abs, pow
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
"""

_DEFINITION = re.compile(r"(?m)^(?:async def|def|class) (?!(?:test|Test)\w*\b|main\b|check\()")
_DOCTEST = re.compile(r"(?m)^[ \t]*>>> (.+)(?:\n[ \t]*(?!>>>|\"\"\"|''')(\S.*))?")
_IMPORT = re.compile(r"(?m)^(?:import [\w.]+|from [\w.]+ import \w+(?:, \w+)*)$")


class CodeGrader(Grader):
    reads_rows = True
    columns = (
        *TESTS,
        *SETUP,
        *REFERENCES,
        "public_tests",
        "entry_point",
        "starter_code",
        "contract",
    )
    question_columns = ("text", "description")
    longest_row = 256_000_000  # LiveCodeBench's hidden tests are huge

    def __init__(self, limits: ProgramLimits | None = None) -> None:
        self.limits = limits or ProgramLimits()
        self._faults: dict[int, str | None] = {}  # by `_key`

    def extract(self, solution: str) -> str | None:
        return program_in(solution)

    def equivalent(self, gold: str, answer: str) -> bool:
        return gold == answer

    def vote_key(self, answer: str) -> str:
        return answer

    def lack(self, problem: Problem) -> str | None:
        return None if "all_tests" in problem.data else "the problem has no tests"

    def prepared(self, problem: Problem) -> Problem:
        """`all_tests` becomes code that runs after the program, or cases of standard input."""
        if "all_tests" in problem.data:
            return problem
        row = {column_key(name): value for name, value in problem.data.items()}
        references = problem.solutions or _references(row)
        pairs = {name: cases.pairs_in(row.get(name)) for name in (*TESTS, "public_tests")}
        if every := [pair for own in pairs.values() for pair in own or ()]:
            question, tests = _with_cases(problem.question, row, every)
            # They are now in `all_tests`, and may be very large.
            data = {k: v for k, v in problem.data.items() if not pairs.get(column_key(k))}
        else:
            (question, tests), data = _with_code(problem.question, row, references), problem.data
        return replace(
            problem,
            question=question,
            gold=None,
            id=str(row.get("task_id") or row.get("question_id") or problem.id),
            solutions=tuple(references),
            data=data | {"all_tests": tests},
        )

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> list[Reward]:
        rewards = zip(self._run_tests(problems, solutions), self.faults(problems), strict=True)
        return [Ungraded(fault) if fault else reward for reward, fault in rewards]

    def _run_tests(self, problems: Sequence[Problem], solutions: Sequence[str]) -> list[Reward]:
        programs, scripts = {}, {}
        for index, (problem, solution) in enumerate(zip(problems, solutions, strict=True)):
            code, tests = self.extract(solution) or "", problem.data["all_tests"]
            if isinstance(tests, str):
                programs[index] = _program(problem.question, code, tests)
            else:
                scripts[index] = code, tests
        passed = run_scripts([*scripts.values()], cases.same_output, self.limits)
        found: dict[int, Any] = dict(zip(scripts, passed, strict=True))
        for index, one in zip(
            programs, run_programs([*programs.values()], self.limits), strict=True
        ):
            found[index] = one if isinstance(one, Ungraded) else one is not None
        ordered = (found[index] for index in range(len(problems)))
        return [one if isinstance(one, Ungraded) else float(one) for one in ordered]

    def faults(self, problems: Sequence[Problem]) -> list[str | None]:
        """Tests have to fail an empty program, and to pass one of the problem's own solutions."""
        keys = [None if self.lack(problem) else _key(problem) for problem in problems]
        new = {k: p for k, p in zip(keys, problems, strict=True) if k and k not in self._faults}
        self._check_imports([*new.values()])
        for problem, reward in zip(
            new.values(), self._run_tests([*new.values()], [""] * len(new)), strict=True
        ):
            if reward == 1:
                raise InputError(f"the tests of problem {problem.id} pass without any program")
        failing = {key: problem for key, problem in new.items() if problem.solutions}
        for number in range(REFERENCES_TRIED):
            tried = {key: one for key, one in failing.items() if number < len(one.solutions)}
            own = [problem.solutions[number] for problem in tried.values()]
            for key, reward in zip(tried, self._run_tests([*tried.values()], own), strict=True):
                if reward != 0:
                    del failing[key]
        self._faults |= dict.fromkeys(new)
        for key, problem in failing.items():
            self._faults[key] = f"the tests of problem {problem.id} fail its own solution"
        return [self._faults[key] if key else None for key in keys]

    def _check_imports(self, problems: Sequence[Problem]) -> None:
        """A library that does not load would fail every program."""
        code = (problem.data["all_tests"] for problem in problems)
        lines = sorted({imports_of(tests) for tests in code if isinstance(tests, str)} - {""})
        for line, ran in zip(lines, run_programs([*map(Program, lines)], self.limits), strict=True):
            if ran is None:
                raise InputError(
                    f"the tests' `{'; '.join(line.splitlines())}` fails in the sandbox; it may "
                    "need more of task.limits, or a thread or a file, which no program gets"
                )

    def ballots(self, problem: Problem, answers: Sequence[str | None]) -> list[str | None]:
        """Programs vote together if they give the same on the examples, and otherwise alone."""
        if "all_tests" not in problem.data:  # a bare question, such as a server gets, runs nothing
            return [*answers]
        programs = [*dict.fromkeys(filter(None, answers))]
        behaviours = {
            program: "gives " + " ".join(str(one.digest) for one in outputs)
            for program, outputs in zip(
                programs, _on_examples(problem.question, programs, self.limits), strict=True
            )
            if any(one.digest for one in outputs)
        }
        return [behaviours.get(answer or "", answer) for answer in answers]


def _key(problem: Problem) -> int:
    tests = problem.data["all_tests"]
    return hash((problem.solutions, tests if isinstance(tests, str) else (*map(tuple, tests),)))


def _references(row: dict[str, Any]) -> tuple[str, ...]:
    listed = row.get("solutions")
    with suppress(TypeError, ValueError):
        listed = json.loads(listed or "")
    if isinstance(listed, list) and all(isinstance(one, str) for one in listed):
        return tuple(listed[:REFERENCES_TRIED])
    return (code,) if (code := _code(row, REFERENCES)) else ()


def _with_cases(
    question: str, row: dict[str, Any], pairs: list[tuple[Any, Any]]
) -> tuple[str, Any]:
    if not (name := cases.function_name(row, TESTS)):
        how = "Write a Python program that reads standard input, and prints the answer."
        return f"{question}\n{how}", cases.stream_cases(pairs)
    if (starter := _code(row, ["starter_code"]).strip("\n")) and starter not in question:
        question += f"\nComplete this Python code.\n```python\n{starter}\n```"
    elif name not in question:
        question += f"\nName the Python function `{name}`."
    return question, cases.call_tests(name, pairs)


def _with_code(question: str, row: dict[str, Any], references: Sequence[str]) -> tuple[str, str]:
    entry = str(row.get("entry_point") or "").strip()
    setup, hidden, public = (_code(row, one) for one in (SETUP, CODE_TESTS, ["public_tests"]))
    if not hidden:
        raise InputError(
            f"no tests: expected code, or inputs and outputs, under {', '.join(TESTS)}"
        )
    tests = runnable("\n".join([setup, hidden, public]), entry)
    if entry and f"def {entry}(" in question and not code_blocks(question):
        question = f"Complete this Python function.\n```python\n{question}\n```"
    elif (starter := _code(row, ["starter_code"]).strip("\n")) and starter not in question:
        question += f"\nComplete this Python code.\n```python\n{starter}\n```"
    elif not (public or examples_in(question)):
        public = first_assertion(hidden)  # as in MBPP, where nothing else names the function
    if public and public not in question:
        question += "\nYour code has to pass this:\n" + f"{setup}\n{public}".strip()
    if further := row.get("plus_input"):
        if not (references and entry and isinstance(further, list)):
            raise InputError("`plus_input` has to be a list, beside a solution and an entry_point")
        reference = _program(question, references[0]).source
        inputs = [*(row.get("base_input") or ()), *further]
        tests += cases.reference_tests(entry, reference, inputs, float(row.get("atol") or 0))
    return question, tests


def public_tests(question: str, solution: str, finished: bool) -> float:
    """A verifier: the share of the question's examples that a program gets right."""
    if not (finished and examples_in(question)):
        return UNFINISHED
    (outputs,) = _on_examples(question, [CodeGrader().extract(solution) or ""], ProgramLimits())
    return sum(one.as_expected for one in outputs) / max(len(outputs), 1)


def examples_in(question: str) -> tuple[tuple[str, str], ...]:
    """Each call with its expected value, from `assert` lines and from doctests."""
    claims = re.findall(r"(?m)^assert (.+)", question)
    shown = _DOCTEST.findall(question)
    claims += [f"({call}) == ({value})" if value else call for call, value in shown]
    examples = []
    for claim in claims:
        try:
            statement = ast.parse(f"assert {claim}").body[0]
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue  # prose that only looks like one
        match statement:
            case ast.Assert(ast.Compare(call, [ast.Eq()], [expected])):
                examples.append((ast.unparse(call), ast.unparse(expected)))
            case ast.Assert(test) if f"assert {claim}" in question:
                examples.append((f"bool({ast.unparse(test)})", "True"))
    return tuple(examples)


def _on_examples(
    question: str, programs: Sequence[str], limits: ProgramLimits
) -> list[list[Output]]:
    if not (examples := examples_in(question)):
        return [[] for _ in programs]
    imports = "\n".join(_IMPORT.findall(question))
    quick = limits.model_copy(update={"seconds": min(limits.seconds, EXAMPLE_SECONDS)})
    jobs = [_program(question, code, imports)._replace(examples=examples) for code in programs]
    return [one if isinstance(one, list) else [] for one in run_programs(jobs, quick)]


def _program(question: str, code: str, tests: str = "") -> Program:
    """The code follows the question's definitions, and may be just the body of the last one."""
    starter = "\n".join(filter(_DEFINITION.search, code_blocks(question))).rstrip()
    # A starter's annotations may name what it never imports.
    head = ""
    if starter or "from __future__" in code:
        head = "from __future__ import annotations\n"
        starter, code = (re.sub(r"(?m)^from __future__ .*", "", one) for one in (starter, code))
    if re.search(r"(?m)^class Solution\b", f"{starter}\n{code}"):
        head += LEETCODE
    modules = map(as_module, _readings(starter, code))
    return Program(head + next((one for one in modules if one is not None), code), tests)


def _readings(starter: str, code: str) -> list[str]:
    last = starter.rpartition("\n")[2]
    margin = last[: len(last) - len(last.lstrip())] + ("    " if last.endswith(":") else "")
    whole = [f"{starter}\n\n{code}", f"{starter}\n{margin}pass\n\n{code}", code]
    if (
        re.match(r"(?s)(?:(?!^class ).)*?^def \w+\(self\b", code, re.MULTILINE)
        and "class " in starter
    ):
        method = re.sub(r"(?m)^(?!import |from )(?=.)", "    ", code)
        whole.insert(0, f"{starter}\n{margin}pass\n{method}")
    functions = re.findall(r"(?m)^\s*def (\w+)", starter)
    is_open = functions and starter.endswith(('"""', "'''", ":"))
    if not is_open or re.search(rf"(?m)^\s*def {functions[-1]}\(", code):
        return whole
    return [*(f"{starter}\n{body}" for body in bodies(code, margin or "    ")), *whole]


def _code(row: dict[str, Any], names: Sequence[str]) -> str:
    """The columns of these names as one text. Each holds code, or a list of pieces of it."""
    values = [row[name] for name in names if row.get(name)]
    pieces = [piece for value in values for piece in (value if type(value) is list else [value])]
    if not all(isinstance(piece, str) for piece in pieces):
        raise InputError(f"expected Python code, such as `assert f(1) == 2`, found {values!r:.60}")
    return "\n".join(pieces).replace("\r\n", "\n")
