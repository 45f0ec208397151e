"""What all typed settings share: strictness, and errors that suggest the valid spelling."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    create_model,
    model_validator,
)

from branchwise.errors import InputError


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


class Harmless:
    """Marks a setting that changes how fast or where work is done, and no answer but by rounding.

    Every other setting is part of a run's identity.
    """


class Settings(BaseModel):
    """An immutable group of settings that refuses keys it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            values = cls.gathered(values)
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(unknown("setting", str(key), cls.model_fields))
        return values

    @classmethod
    def gathered(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """The values, with any keys that are no fields put where they belong."""
        return values

    @classmethod
    def marked(cls, mark: type) -> set[str]:
        return {name for name, field in cls.model_fields.items() if mark in field.metadata}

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


def composed(name: str, parts: Iterable[type[BaseModel] | None], module: str) -> Any:
    """One class with the fields of all `parts`, so that users can write their keys side by side."""
    distinct = [*dict.fromkeys(part for part in parts if part)]
    bases = [one for one in distinct if not any(one in other.__mro__[1:] for other in distinct)]
    return create_model(name, __base__=tuple(bases), __module__=module)


def with_options(
    values: Mapping[str, Any], key: str, owner: str, options: type[BaseModel], taken: Iterable[str]
) -> Mapping[str, Any]:
    """The values, with those of a plug-in's own `options` checked and put under `key`."""
    if not isinstance(values.get(key, {}), Mapping):
        return values
    if clash := options.model_fields.keys() & taken:
        raise ValueError(f"{owner} cannot have an option {min(clash)}, as that is a setting")
    loose = {name: values[name] for name in options.model_fields if name in values}
    given = {**values.get(key, {}), **loose}
    if stray := given.keys() - options.model_fields:
        raise ValueError(unknown(f"option of {owner}", min(stray), options.model_fields))
    checked = options.model_validate(given).model_dump(mode="json", exclude_unset=True)
    return {name: values[name] for name in values if name not in loose} | {key: checked}


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`."""
    names, name = sorted(known), name[:80].encode(errors="backslashreplace").decode()
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f"unknown {kind} '{name}'; did you mean '{close[0]}'?"
    return f"unknown {kind} '{name}'; choose from: {', '.join(names) or '(none defined)'}"
