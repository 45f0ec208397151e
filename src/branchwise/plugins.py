"""The user's own code, named as `module:name` or given as an object."""

import importlib
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.settings import unknown

_GIVEN: dict[str, Any] = {}  # by `name_of`


def name_of(given: Any) -> str:
    """A name under which `resolve` finds an object in this process, and nothing in any other."""
    if known := next((name for name in _GIVEN if _GIVEN[name] is given), None):
        return known
    kind = given if hasattr(given, "__qualname__") else type(given)
    _GIVEN[name := f"{kind.__module__}:{kind.__qualname__}#{uuid.uuid4().hex[:8]}"] = given
    return name


def is_absent(name: str) -> bool:
    """Whether a plug-in is not here at all. One that is here and broken is not absent."""
    if ":" not in name or name in _GIVEN:
        return False
    try:
        return "#" in name or not resolve("plug-in", name, {})
    except InputError as error:
        missing = error.__cause__.name if isinstance(error.__cause__, ModuleNotFoundError) else None
        return f"{name.partition(':')[0]}.".startswith(f"{missing}.")


def resolve(kind: str, name: str, built_in: Mapping[str, str]) -> Any:
    """The object behind a built-in name, or behind the user's own `module:name`."""
    if name in _GIVEN:
        return _GIVEN[name]
    if name not in built_in:
        if ":" not in name:
            raise InputError(unknown(kind, name, built_in))
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
    module, _, attribute = built_in.get(name, name).partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"cannot load {kind} '{name}': {error}") from error
