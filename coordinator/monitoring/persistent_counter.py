"""Totals that never fall, made from meters that start again: a process's CPU time, a wrapping energy meter."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from ipc.state_file import StateFile


class Reading(NamedTuple):
    series: str  # the total that it adds to
    meter: str  # unique for as long as it counts on
    value: float
    wraps_at: float = 0


class _State(msgspec.Struct, tag=1, tag_field="version"):
    totals: dict[str, float] = {}
    meters: dict[str, float] = {}


class PersistentCounter:
    """Its state is a file, so that the next coordinator counts on from the same totals."""

    def __init__(self, path: Path) -> None:
        self._file = StateFile(path, _State)
        self._state = self._file.read_or(_State())

    def advance(self, readings: Iterable[Reading]) -> dict[str, float]:
        """Adds what each meter has counted since its last reading, and returns the totals."""
        state = self._state
        totals = dict(state.totals)
        meters = {}
        for series, meter, value, wraps_at in readings:
            last = state.meters.get(meter, value if wraps_at else 0)
            step = value - last if value >= last else max(0, value + wraps_at - last)
            totals[series] = totals.get(series, 0) + step
            meters[meter] = value
        if meters:
            self._state = _State(totals, meters)
            with contextlib.suppress(OSError):
                self._file.write(self._state)
        return totals
