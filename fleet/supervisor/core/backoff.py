"""The wait before another try at loading a model or an adapter that nothing keeps loaded."""

from dataclasses import dataclass
from math import inf

_FIRST_SECONDS = 5
_LONGEST_SECONDS = 120


@dataclass
class Backoff:
    cause: str = ""  # of the last failure, until a load succeeds
    until: float = -inf
    _failures: int = 0

    def failed(self, cause: str, now: float) -> None:
        self.cause = cause
        self.until = now + min(_LONGEST_SECONDS, _FIRST_SECONDS * 2 ** min(self._failures, 16))
        self._failures += 1
