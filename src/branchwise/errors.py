"""The one error that is the user's to fix."""


class InputError(ValueError):
    """Bad input or usage. The message names the file, row or key, and needs no traceback."""
