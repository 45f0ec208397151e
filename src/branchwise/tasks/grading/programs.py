"""Problems whose answer is a Python program, and which tests judge.

The examples in a question are public, so they may guide a search and group its votes. The tests in
a problem's row are hidden, and only judge.
"""

import ast
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from branchwise.errors import InputError
from branchwise.progress import notice
from branchwise.tasks.grading.extraction import without_thinking
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.grading.suites import first_assertion, runnable
from branchwise.tasks.problem import Problem
from branchwise.tasks.records import column_key
from branchwise.tasks.sandbox.running import Output, Program, ProgramLimits, run_programs

TESTS = ("test", "tests", "test_list", "hidden_tests")
SETUP = ("test_imports", "test_setup_code")
REFERENCES = ("canonical_solution", "code")
EXAMPLE_SECONDS = 2
UNFINISHED = 0.5  # the public tests' score of a program that is still being written

_BLOCK = re.compile(r"(?s)```[\w+]*[ \t]*\n(.*?)(?:```|\Z)")
_DEFINITION = re.compile(r"(?m)^(?:async def|def|class) (?!(?:test|Test)\w*\b|main\b|check\()")
_DOCTEST = re.compile(r"(?m)^[ \t]*>>> (.+)(?:\n[ \t]*(?!>>>|\"\"\"|''')(\S.*))?")
_IMPORT = re.compile(r"(?m)^(?:import [\w.]+|from [\w.]+ import \w+(?:, \w+)*)$")


class CodeGrader(Grader):
    reads_rows = True
    columns = (*TESTS, *SETUP, *REFERENCES, "public_tests", "entry_point")

    def __init__(self, limits: ProgramLimits | None = None) -> None:
        self.limits = limits or ProgramLimits()
        self._tried: set[str] = set()  # tests

    def extract(self, solution: str) -> str | None:
        """The blocks of code that define or import something, or else the first, or else all."""
        reply = without_thinking(solution)
        blocks = [_outdented(block.rstrip()) for block in _BLOCK.findall(reply)] or [reply]
        kept = [
            one for one in blocks if _DEFINITION.search(one) or not _IMPORT.sub("", one).strip()
        ]
        program = "\n\n".join(kept or blocks[:1]).rstrip().lstrip("\n")
        return program or None

    def equivalent(self, gold: str, answer: str) -> bool:
        return gold == answer

    def prepared(self, problem: Problem) -> Problem:
        if "all_tests" in problem.data:
            return problem
        row = {column_key(name): value for name, value in problem.data.items()}
        question, entry = problem.question, str(row.get("entry_point") or "").strip()
        setup, hidden, public = (_code(row, one) for one in (SETUP, TESTS, ["public_tests"]))
        if not hidden:
            raise InputError(f"no tests: expected Python code under {', '.join(TESTS)}")
        tests = runnable("\n".join([setup, hidden, public]), entry)
        if entry and f"def {entry}(" in question and not _BLOCK.search(question):
            question = f"Complete this Python function.\n```python\n{question}\n```"
        elif not (public or examples_in(question)):
            public = first_assertion(hidden)  # as in MBPP, where nothing else names the function
        if public and public not in question:
            question += "\nYour code has to pass this:\n" + f"{setup}\n{public}".strip()
        references = problem.solutions or filter(None, [_code(row, REFERENCES)])
        return replace(
            problem,
            question=question,
            gold=None,
            id=str(row.get("task_id") or problem.id),
            solutions=tuple(references),
            data=problem.data | {"all_tests": tests},
        )

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> list[float | None]:
        self._try_tests(problems)
        return self._run_tests(problems, solutions)

    def _run_tests(
        self, problems: Sequence[Problem], solutions: Sequence[str]
    ) -> list[float | None]:
        tested = {
            index: Program(_readings(problem.question, self.extract(solution) or ""), tests)
            for index, (problem, solution) in enumerate(zip(problems, solutions, strict=True))
            if (tests := problem.data.get("all_tests"))
        }
        outputs = dict(zip(tested, run_programs([*tested.values()], self.limits), strict=True))
        return [
            float(outputs[i] is not None) if i in tested else None for i in range(len(problems))
        ]

    def _try_tests(self, problems: Sequence[Problem]) -> None:
        """They have to fail an empty program, and should pass the problem's own solution."""
        new = {t: p for p in problems if (t := p.data.get("all_tests")) and t not in self._tried}
        empty = run_programs([Program(("",), tests) for tests in new], self.limits)
        for problem, outputs in zip(new.values(), empty, strict=True):
            if outputs is not None:
                raise InputError(f"the tests of problem {problem.id} pass without any program")
        self._tried |= new.keys()
        solved = [problem for problem in new.values() if problem.solutions]
        rewards = self._run_tests(solved, [problem.solutions[0] for problem in solved])
        for problem, reward in zip(solved, rewards, strict=True):
            if not reward:
                notice(f"warning: the tests of problem {problem.id} fail its own solution")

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
    jobs = [Program(_readings(question, program), imports, examples) for program in programs]
    return [outputs or [] for outputs in run_programs(jobs, quick)]


def _readings(question: str, program: str) -> tuple[str, ...]:
    """A program follows the question's definitions, and may be just the body of the last one."""
    starter = "\n".join(filter(_DEFINITION.search, _BLOCK.findall(question))).rstrip()
    if not starter:
        return (program,)
    whole = f"{starter}\n\n{program}", program
    functions = re.findall(r"(?m)^def (\w+)", starter)
    is_open = functions and starter.endswith(('"""', "'''", ":"))
    if not is_open or re.search(rf"(?m)^def {functions[-1]}\(", program):
        return whole
    last = starter.rpartition("\n")[2]
    margin = last[: len(last) - len(last.lstrip())] or "    "
    # A solution is stored stripped, so a body's first line may have lost its indentation.
    bodies = margin + program.lstrip(), textwrap.indent(textwrap.dedent(program), margin)
    return (*(f"{starter}\n{body}" for body in bodies), *whole)


def _outdented(block: str) -> str:
    """Of a block inside a Markdown list. A function's body is left as it is."""
    return textwrap.dedent(block) if block.lstrip().startswith(("def ", "import ")) else block


def _code(row: dict[str, Any], names: Sequence[str]) -> str:
    """The columns of these names as one text. Each holds code, or a list of pieces of it."""
    values = [row[name] for name in names if row.get(name)]
    pieces = [piece for value in values for piece in (value if type(value) is list else [value])]
    if not all(isinstance(piece, str) for piece in pieces):
        raise InputError(f"expected Python code, such as `assert f(1) == 2`, found {values!r:.60}")
    return "\n".join(pieces).replace("\r\n", "\n")
