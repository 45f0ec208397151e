"""The errors that are told in one line, without a traceback."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

BAD_INPUT = 2  # as an exit status


class InputError(ValueError):
    """Bad input or usage. The message names the file, row or key, and needs no traceback."""


class ServerError(OSError):
    """A server that the user named has failed or refused."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.owner: object = None  # the one job that it concerns, if the others can go on


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around the imports of an optional library."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{what} needs the `{extra}` extra of branchwise ({error.name} is not installed)"
        ) from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in an error that does not, as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT) and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def plain_errors() -> Iterator[None]:
    """Around a command or a stage: the exit status is 2 for bad input, and 1 for a failure."""
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os._exit(1)
    except (InputError, OSError, SafetensorError) as error:  # the last wraps a full disk too
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else 1)


def printable(text: str) -> str:
    """With its control characters spelled out, as a terminal would obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda one: f"\\x{ord(one[0]):02x}", text)
