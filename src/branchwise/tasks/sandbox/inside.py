"""The script that runs in the sandbox. It reads a job, and reports only if nothing fails."""

import builtins
import hashlib
import json
import os
import resource
import signal
import sys
from types import CoroutineType, FunctionType, ModuleType
from typing import Any


def limit(seconds: int, memory_mb: int, output_kb: int) -> None:
    for kind, most in (
        (resource.RLIMIT_AS, memory_mb << 20),
        (resource.RLIMIT_FSIZE, output_kb << 10),
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    # With a margin, SIGXCPU ends it. SIGKILL would look like the machine's doing.
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python would let a program ignore it


def run_script(source: str) -> None:
    """As `python program.py` would."""
    if "threading" in source:  # contestants start one thread, only to get a deeper stack
        import threading

        threading.Thread.start = lambda self: self.run()  # type: ignore[method-assign]
        threading.Thread.join = lambda *_, **__: None  # type: ignore[method-assign]
    module = sys.modules["__main__"] = ModuleType("__main__")
    exec(compile(source, "program", "exec"), vars(module))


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
    order, report = map(int, sys.argv[1:])
    with os.fdopen(order, "rb") as file:
        job = json.load(file)
    sys.argv[:] = ["program"]
    sys.path += job["path"]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    try:
        limit(**job["limits"])
    except (ValueError, OSError) as error:
        sys.exit(f"task.limits go beyond this process's own, which `ulimit` sets: {error}")
    # The token tells our reports from those of a program that writes something of its own.
    os.write(report, job["token"].encode())
    if "script" in job:  # it is judged by its output and its exit status
        return run_script(job["script"])
    module = sys.modules["program"] = ModuleType("program")
    exec(compile(job["source"], "program", "exec"), vars(module))
    run_tests(job["tests"], vars(module))
    outputs = [try_example(source, value, vars(module)) for source, value in job["examples"]]
    sys.stdout.flush()
    os.write(report, (job["token"] + json.dumps(outputs)).encode())
    os._exit(0)


if __name__ == "__main__":
    main()
