"""The script that runs in the sandbox. It reads a job, and reports only if nothing fails."""

import hashlib
import json
import os
import resource
import signal
import sys
from types import CodeType, CoroutineType, FunctionType, ModuleType
from typing import Any


def limit(seconds: int, memory_mb: int, output_kb: int) -> None:
    for kind, most in (
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_AS, memory_mb << 20),
        (resource.RLIMIT_FSIZE, output_kb << 10),
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python would let a program ignore it


def first_valid(readings: list[str]) -> CodeType:
    for source in readings[:-1]:
        try:
            return compile(source, "program", "exec")
        except SyntaxError:
            pass
    return compile(readings[-1], "program", "exec")


def run_tests(tests: str, names: dict[str, Any]) -> None:
    """Tests that are only defined, as for pytest or unittest, are called too."""
    before = dict(names)
    exec(compile(tests, "tests", "exec"), names)
    unittest = sys.modules.get("unittest")  # slow to import, and mostly not needed
    for name, one in [*names.items()]:
        if before.get(name) is one:
            continue
        if isinstance(one, FunctionType):
            if name.startswith("test") and not one.__code__.co_argcount:
                call(one)
        elif unittest and isinstance(one, type) and issubclass(one, unittest.TestCase):
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(one)
            assert suite.run(unittest.TestResult()).wasSuccessful()
        elif isinstance(one, type) and one.__module__ == names["__name__"]:
            for method in (method for method in dir(one) if method.startswith("test")):
                if set_up := getattr(instance := one(), "setup_method", None):
                    set_up(*[None] * (set_up.__code__.co_argcount - 1))
                call(getattr(instance, method))


def call(test: Any) -> None:
    if isinstance(started := test(), CoroutineType):
        import asyncio

        asyncio.run(started)


def try_example(source: str, expected: str, names: dict[str, Any]) -> tuple[str | None, bool]:
    """A digest of what the call gives, and whether that is as expected."""
    try:
        given = eval(source, names)
        digest = hashlib.sha256(repr(given).encode()).hexdigest()[:8]
        return digest, bool(given == eval(expected, names))
    except Exception:
        return None, False


def main() -> None:
    job = json.load(sys.stdin)
    report = os.dup(1)
    os.dup2(2, 1)
    limit(**job["limits"])
    module = sys.modules["program"] = ModuleType("program")
    exec(first_valid(job["readings"]), vars(module))
    run_tests(job["tests"], vars(module))
    outputs = [try_example(source, value, vars(module)) for source, value in job["examples"]]
    sys.stdout.flush()
    # The token tells this from a program that ends early and writes something of its own.
    os.write(report, (job["token"] + json.dumps(outputs)).encode())
    os._exit(0)


if __name__ == "__main__":
    main()
