"""params.yaml, checked as a whole before any stage does any work."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator
from ruamel.yaml import YAML, YAMLError

from branchwise.errors import InputError
from branchwise.workspace import layout
from branchwise.workspace.consistency import check
from branchwise.workspace.sections import Sections


class Params(Sections):
    @classmethod
    def load(cls, path: Path = layout.PARAMS) -> Self:
        return cls.parse(read_yaml(path), where=str(path))

    @model_validator(mode="after")
    def _check(self) -> Self:
        check(self)
        return self


def read_yaml(path: Path, keep_comments: bool = False) -> Any:
    try:
        content = YAML(typ="rt" if keep_comments else "safe").load(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, Mapping):
        raise InputError(f"{path}: expected settings, as `key: value` lines")
    return content
