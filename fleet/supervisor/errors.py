"""The supervisor's errors."""


class StartError(Exception):
    """The fleet cannot start. The message says why."""
