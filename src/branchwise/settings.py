"""What all typed settings share: strictness, and errors that suggest the valid spelling."""

import difflib
import importlib
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from branchwise.errors import InputError


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


class Settings(BaseModel):
    """An immutable group of settings that refuses keys it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(unknown("setting", str(key), cls.model_fields))
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Validate `values`, reporting the first mistake under its full key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if first["type"] not in ("value_error", "missing"):
                message += f" (got {first['input']!r:.80})"
            key = ".".join(map(str, first["loc"]))
            raise InputError(": ".join(filter(None, [where, key, message]))) from None


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`."""
    names = sorted(known)
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f"unknown {kind} '{name}'; did you mean '{close[0]}'?"
    return f"unknown {kind} '{name}'; choose from: {', '.join(names) or '(none defined)'}"


def resolve(kind: str, name: str, built_in: Mapping[str, str]) -> Any:
    """The object behind a built-in name, or behind the user's own `module:name`."""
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
