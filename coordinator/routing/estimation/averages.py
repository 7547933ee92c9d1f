"""Running averages that give old samples less weight."""

from math import sqrt

_DECAY = 1 - 1 / 32
_MIN_SAMPLES = 4
_MIN_DIFFERENCE = 0.1
_STANDARD_ERRORS = 3


class Mean:
    """The plain mean of the first samples, then that of about the last `window`."""

    __slots__ = ("value", "samples", "_window")

    def __init__(self, window: int = 128) -> None:
        self.value = 0.0
        self.samples = 0
        self._window = window

    def add(self, sample: float) -> None:
        self.samples += 1
        self.value += (sample - self.value) / min(self.samples, self._window)


class Ratio:
    """Seconds per unit of work, with the sums that give its standard error."""

    __slots__ = ("samples", "work", "_seconds", "_work_squares", "_products", "_seconds_squares")

    def __init__(self) -> None:
        self.samples = 0
        self.work = self._seconds = self._work_squares = self._products = self._seconds_squares = 0.0

    def add(self, work: float, seconds: float) -> None:
        self.samples += 1
        self.work = self.work * _DECAY + work
        self._seconds = self._seconds * _DECAY + seconds
        self._work_squares = self._work_squares * _DECAY**2 + work * work
        self._products = self._products * _DECAY**2 + work * seconds
        self._seconds_squares = self._seconds_squares * _DECAY**2 + seconds * seconds

    @property
    def value(self) -> float:
        return self._seconds / self.work

    def relative_to(self, typical: float) -> float:
        """`value / typical` if the two differ significantly, or else 1, so that noise never parts equal workers."""
        if self.samples < _MIN_SAMPLES:
            return 1.0
        value = self.value
        squared_residuals = self._seconds_squares - 2 * value * self._products + value * value * self._work_squares
        standard_error = sqrt(max(0.0, squared_residuals)) / self.work
        margin = _STANDARD_ERRORS * standard_error * (1 + _MIN_SAMPLES / self.samples)
        return value / typical if abs(value - typical) > max(_MIN_DIFFERENCE * typical, margin) else 1.0
