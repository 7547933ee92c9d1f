"""The error that an operator can fix."""


class ModelError(Exception):
    """The model or the engine cannot be used as configured. The message is one line, and says what to do."""
