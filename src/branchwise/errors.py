"""The errors that are told in one line, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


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
