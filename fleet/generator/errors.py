"""The error that an operator can fix."""


class ModelError(Exception):
    """The model or the engine cannot be used as configured. The message is one line, and says what to do."""


def first_line(error: Exception) -> str:
    """A library's error, as the cause in a `ModelError`."""
    return str(error).strip().partition("\n")[0]
