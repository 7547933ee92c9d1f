"""Running averages that give old samples less weight."""

from math import sqrt

from msgspec import Struct

_DECAY = 1 - 1 / 32
_MIN_SAMPLES = 4
_MIN_DIFFERENCE = 0.1
_STANDARD_ERRORS = 3


class Mean(Struct):
    """The plain mean of the first samples, then that of about the last `window`."""

    window: int = 128
    value: float = 0.0
    samples: int = 0

    def add(self, sample: float) -> None:
        self.samples += 1
        self.value += (sample - self.value) / min(self.samples, self.window)


class Ratio(Struct):
    """Seconds per unit of work, with the sums that give its standard error."""

    samples: int = 0
    work: float = 0.0
    seconds: float = 0.0
    work_squares: float = 0.0
    products: float = 0.0
    seconds_squares: float = 0.0

    def add(self, work: float, seconds: float) -> None:
        self.samples += 1
        self.work = self.work * _DECAY + work
        self.seconds = self.seconds * _DECAY + seconds
        self.work_squares = self.work_squares * _DECAY**2 + work * work
        self.products = self.products * _DECAY**2 + work * seconds
        self.seconds_squares = self.seconds_squares * _DECAY**2 + seconds * seconds

    @property
    def value(self) -> float:
        return self.seconds / self.work

    def relative_to(self, typical: float) -> float:
        """`value / typical` if the two differ significantly, or else 1, so that noise never parts equal workers."""
        if self.samples < _MIN_SAMPLES:
            return 1.0
        value = self.value
        squared_residuals = self.seconds_squares - 2 * value * self.products + value * value * self.work_squares
        standard_error = sqrt(max(0.0, squared_residuals)) / self.work
        margin = _STANDARD_ERRORS * standard_error * (1 + _MIN_SAMPLES / self.samples)
        return value / typical if abs(value - typical) > max(_MIN_DIFFERENCE * typical, margin) else 1.0
