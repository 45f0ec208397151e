"""The user's own code, named as `module:name` or given as an object."""

import importlib
import sys
import uuid
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.settings import unknown

_GIVEN: dict[str, Any] = {}  # by `name_of`
_NAMED: set[str] = set()  # the plug-ins that this process has loaded


def name_of(given: Any) -> str:
    """A name under which `resolve` finds an object in this process, and nothing in any other."""
    if known := next((name for name in _GIVEN if _GIVEN[name] is given), None):
        return known
    kind = given if hasattr(given, "__qualname__") else type(given)
    _GIVEN[name := f"{kind.__module__}:{kind.__qualname__}#{uuid.uuid4().hex[:8]}"] = given
    return name


def is_foreign(name: str) -> bool:
    """Whether it is a plug-in that the user has not named. A model's card cannot bring one in."""
    return ":" in name and name not in _GIVEN and name not in _NAMED


def resolve(kind: str, name: str, built_in: Mapping[str, str]) -> Any:
    """The object behind a built-in name, or behind the user's own `module:name`."""
    if name in _GIVEN:
        return _GIVEN[name]
    if name not in built_in:
        if ":" not in name:
            raise InputError(unknown(kind, name, built_in))
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        _NAMED.add(name)
    module, _, attribute = built_in.get(name, name).partition(":")
    try:
        if module not in sys.modules:
            with redirect_stdout(sys.stderr):  # standard output holds results
                importlib.import_module(module)
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"cannot load {kind} '{name}': {error}") from error
