"""Running estimates that forget."""

from math import sqrt

_KEEP = 1 - 1 / 32
_LEAST_SAMPLES = 4
_LEAST_DIFFERENCE = 0.1
_STANDARD_ERRORS = 3


class Mean:
    """The plain mean of the first samples, then that of about the last `memory`."""

    __slots__ = ("value", "samples", "_memory")

    def __init__(self, memory: int = 128) -> None:
        self.value = 0.0
        self.samples = 0
        self._memory = memory

    def add(self, sample: float) -> None:
        self.samples += 1
        self.value += (sample - self.value) / min(self.samples, self._memory)


class Ratio:
    """Seconds per unit of work, with its uncertainty."""

    __slots__ = ("samples", "work", "_y", "_xx", "_xy", "_yy")

    def __init__(self) -> None:
        self.samples = 0
        self.work = self._y = self._xx = self._xy = self._yy = 0.0

    def add(self, work: float, seconds: float) -> None:
        self.samples += 1
        self.work = self.work * _KEEP + work
        self._y = self._y * _KEEP + seconds
        self._xx = self._xx * _KEEP**2 + work * work
        self._xy = self._xy * _KEEP**2 + work * seconds
        self._yy = self._yy * _KEEP**2 + seconds * seconds

    @property
    def value(self) -> float:
        return self._y / self.work

    def relative_to(self, typical: float) -> float:
        """Exactly 1 unless the difference is beyond doubt, so that noise never sets equal workers apart."""
        if self.samples < _LEAST_SAMPLES:
            return 1.0
        value = self.value
        error = sqrt(max(0.0, self._yy - 2 * value * self._xy + value * value * self._xx)) / self.work
        margin = _STANDARD_ERRORS * error * (1 + _LEAST_SAMPLES / self.samples)
        return value / typical if abs(value - typical) > max(_LEAST_DIFFERENCE * typical, margin) else 1.0
