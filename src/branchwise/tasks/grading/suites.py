"""A problem's tests, however they are written, as code that fails when a program is wrong."""

import ast
import re
import sys

from branchwise.errors import InputError
from branchwise.tasks.sandbox.running import is_importable


def runnable(tests: str, entry_point: str) -> str:
    """It refuses tests that could fail no program. The sandbox calls those named `test...`."""
    try:
        statements = [part for one in ast.parse(tests).body for part in _unguarded(one)]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"the tests are not valid Python: {error}") from None
    used = {node.id for one in statements for node in ast.walk(one) if isinstance(node, ast.Name)}
    unused = [
        one for one in statements if isinstance(one, ast.FunctionDef) and one.name not in used
    ]
    if missing := [
        name for one in statements for name in _imported(one) if not is_importable(name)
    ]:
        raise InputError(f"the tests import {missing[0]}, which is not installed")
    lines = [*map(ast.unparse, statements)]
    for function in unused:
        if function.name == "check":  # as in HumanEval
            if not entry_point:
                raise InputError("the tests define `check`, and no `entry_point` says of what")
            lines.append(f"check({entry_point})")
        elif not function.name.startswith("test"):
            statements.remove(function)
        elif function.args.args:
            raise InputError(f"{function.name} takes arguments, which nothing would give it")
    if not any(_can_fail(node) for one in statements for node in ast.walk(one)):
        raise InputError(f"the tests never assert anything: {tests!r:.60}")
    return "\n".join(lines)


def first_assertion(tests: str) -> str:
    """With the imports before it, if there is another one to stay hidden."""
    statements = ast.parse(tests).body
    assertions = [one for one in statements if isinstance(one, ast.Assert)]
    imports = [one for one in statements if isinstance(one, ast.Import | ast.ImportFrom)]
    return "\n".join(map(ast.unparse, [*imports, assertions[0]])) if len(assertions) > 1 else ""


def imports_of(tests: str) -> str:
    """The lines that import a library from outside Python's own."""
    found = re.findall(r"(?m)^(?:import|from) (\w+)", tests)
    return "\n".join(f"import {name}" for name in sorted({*found} - sys.stdlib_module_names))


def _imported(statement: ast.stmt) -> list[str]:
    names = [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []
    names += [statement.module or "."] if isinstance(statement, ast.ImportFrom) else []
    return [name.partition(".")[0] for name in names]


def _unguarded(statement: ast.stmt) -> list[ast.stmt]:
    """What a script does under `if __name__ == "__main__"`, apart from starting a test runner."""
    is_guard = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
    parts = getattr(statement, "body", []) if is_guard else [statement]
    return [
        one
        for one in parts
        if not re.match(r"(sys\.exit\()?(unit|py)test\.main\(", ast.unparse(one))
    ]


def _can_fail(node: ast.AST) -> bool:
    method = node.attr if isinstance(node, ast.Attribute) else ""
    return isinstance(node, ast.Assert | ast.Raise) or method.startswith(("assert", "raises"))
