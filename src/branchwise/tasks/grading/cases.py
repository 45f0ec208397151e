"""Tests that are data: inputs with their outputs, as APPS, LiveCodeBench and EvalPlus have them."""

import base64
import json
import math
import pickletools
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from branchwise.errors import InputError

PUBLIC_CASES = ("public_test_cases", "public_tests")
HIDDEN_CASES = ("private_test_cases", "private_tests", "generated_tests", "input_output")
_NAME_KEYS = ("fn_name", "func_name", "entry_point")
MAX_UNPACKED_BYTES = 256 << 20
TOLERANCE = 1e-6

Case = tuple[str, str]  # standard input, and the output that it should give

# Both run in the sandbox, after the program.
_SAME = """
def _same(given, expected, tolerance):
    if isinstance(expected, float) and isinstance(given, (int, float)):
        return given == expected or abs(given - expected) <= tolerance + 1e-7 * abs(expected)
    if isinstance(expected, (list, tuple)) and isinstance(given, (list, tuple)):
        pairs = zip(given, expected)
        return len(given) == len(expected) and all(_same(*pair, tolerance) for pair in pairs)
    if isinstance(expected, dict) and isinstance(given, dict):
        given = {str(key): value for key, value in given.items()}
        expected = {str(key): value for key, value in expected.items()}
        return _same(sorted(given.items()), sorted(expected.items()), tolerance)
    return given == expected
"""
_CALLS = """
import json as _json
for _arguments, _accepted in _json.loads({calls!r}):
    _function = getattr(Solution(), {name!r}) if "Solution" in globals() else globals()[{name!r}]
    _given = _function(*_arguments)
    assert any(_same(_given, _one, {tolerance}) for _one in _accepted)
"""
_AGAINST_REFERENCE = """
import copy as _copy, json as _json
exec({reference!r}, _reference := {{}})
for _arguments in _json.loads({inputs!r}):
    _given = {name}(*_copy.deepcopy(_arguments))
    if {name!r} == "find_zero":  # any root will do
        assert abs(_reference["poly"](*_arguments, _given)) <= {tolerance}
    else:
        assert _same(_given, _reference[{name!r}](*_arguments), {tolerance})
"""


def pairs_in(value: Any) -> list[tuple[Any, Any]] | None:
    """The inputs and outputs in a cell. None if it holds something else, such as code."""
    match _decoded(value):
        case {"inputs": list(ins), "outputs": list(outs)} | {
            "input": list(ins),
            "output": list(outs),
        }:
            if len(ins) != len(outs):
                raise InputError(f"the tests have {len(ins)} inputs and {len(outs)} outputs")
            return [*zip(ins, outs, strict=True)]
        case [{"input": _, "output": _}, *_] as cases if all(map(_is_case, cases)):
            return [(one["input"], one["output"]) for one in cases]
    return None


def _is_case(one: Any) -> bool:
    return isinstance(one, dict) and one.keys() >= {"input", "output"}


def _decoded(value: Any) -> Any:
    """JSON, which LiveCodeBench also pickles, compresses and writes in base64."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, zlib.error, StopIteration):
        packed = base64.b64decode(value, validate=True)
        pickled = zlib.decompressobj().decompress(packed, MAX_UNPACKED_BYTES)
        # Unpickling could run code, so its one string is only read off.
        texts = (one for _, one, _ in pickletools.genops(pickled) if isinstance(one, str))
        return json.loads(next(texts))
    return value


def function_name(row: dict[str, Any], columns: Iterable[str]) -> str | None:
    """Of the function that the inputs are arguments of. Without one, they are standard input."""
    cells = (_decoded(row.get(name)) for name in ("metadata", *columns))
    homes = [*(one[0] if one and isinstance(one, list) else one for one in cells), row]
    names = (one.get(key) for one in homes if isinstance(one, dict) for key in _NAME_KEYS)
    return next(filter(None, names), None)


def stream_cases(pairs: list[tuple[Any, Any]]) -> list[Case]:
    def text(value: Any) -> str:
        return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else str(value)

    return [(text(given), text(expected)) for given, expected in pairs]


def call_tests(name: str, pairs: list[tuple[Any, Any]]) -> str:
    """Code that calls the function on each input."""
    calls = []
    for given, expected in pairs:
        if isinstance(given, str):  # LiveCodeBench: a line of JSON for each argument
            try:
                calls.append([[*map(json.loads, given.splitlines())], [json.loads(expected)]])
            except (ValueError, TypeError):
                raise InputError(f"a test of {name} is not JSON: {given!r:.60}") from None
        else:  # APPS wraps some outputs in a list of one
            is_wrapped = isinstance(expected, list) and len(expected) == 1
            arguments = given if isinstance(given, list) else [given]
            calls.append([arguments, [expected, *expected] if is_wrapped else [expected]])
    return _SAME + _CALLS.format(calls=json.dumps(calls), name=name, tolerance=TOLERANCE)


def reference_tests(name: str, reference: str, inputs: list[Any], tolerance: float) -> str:
    """Code that compares the function with a reference on each input, as EvalPlus does."""
    filled = {"reference": reference, "inputs": json.dumps(inputs), "name": name}
    return _SAME + _AGAINST_REFERENCE.format(**filled, tolerance=tolerance or TOLERANCE)


def same_output(printed: str, expected: str) -> bool:
    """Line by line and word by word. Decimals may differ by rounding."""
    ours, theirs = (
        [*filter(None, map(str.split, one.splitlines()))] for one in (printed, expected)
    )
    return [*map(len, ours)] == [*map(len, theirs)] and all(
        _same_word(*words)
        for lines in zip(ours, theirs, strict=True)
        for words in zip(*lines, strict=True)
    )


def _same_word(printed: str, expected: str) -> bool:
    if printed != expected and "." in expected:
        with suppress(ValueError):
            return math.isclose(
                float(printed), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE
            )
    return printed == expected
