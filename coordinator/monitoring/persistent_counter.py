"""Totals that never fall, made from meters that start again: a process's CPU time, a wrapping energy meter."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from ipc.rundir import RunDir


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

    def __init__(self, run_dir: RunDir, name: str) -> None:
        self._run_dir, self._name = run_dir, name

    def advance(self, readings: Iterable[Reading]) -> dict[str, float]:
        try:
            state = msgspec.json.decode((self._run_dir.path / self._name).read_bytes(), type=_State)
        except (OSError, ValueError):
            state = _State()
        totals, meters = state.totals, {}
        for series, meter, value, wraps_at in readings:
            last = state.meters.get(meter, value if wraps_at else 0)
            step = value - last if value >= last else max(0, value + wraps_at - last)
            totals[series], meters[meter] = totals.get(series, 0) + step, value
        if meters:
            with contextlib.suppress(OSError):
                self._run_dir.write(self._name, msgspec.json.encode(_State(totals, meters)))
        return totals
