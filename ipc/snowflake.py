"""Request ids: 39 bits of milliseconds since 2026-01-01 UTC, 8 of node, 6 of process, 10 of sequence.

The time field is a logical clock that follows the wall clock but never goes back. A sequence overflow
borrows the next millisecond, so making an id never waits. The last millisecond used is written to shared
memory, where the next holder of the process id finds it.
"""

import time
from collections.abc import Callable, MutableSequence
from typing import NamedTuple

EPOCH_MS = 1_767_225_600_000
NODE_IDS = 256
PROCESS_IDS = 64
_LAST_SEQUENCE = 1023
# TensorRT-LLM keeps ids below 2^40 for itself, so a clock set before the epoch must not produce one.
_FIRST_MS = 2**16
_LAST_MS = 2**39 - 2


class Snowflake(NamedTuple):
    """The fields of a request id."""

    unix_ms: int
    node: int
    process: int
    sequence: int

    @classmethod
    def parse(cls, value: int) -> "Snowflake":
        return cls((value >> 24) + EPOCH_MS, value >> 16 & 0xFF, value >> 10 & 0x3F, value & _LAST_SEQUENCE)


class IdGenerator:
    """Makes rising ids for one process. `high_water[0]` keeps the last millisecond that was used."""

    def __init__(
        self,
        node: int,
        process: int,
        high_water: "MutableSequence[int] | memoryview[int]",
        clock: Callable[[], float] = time.time,
    ) -> None:
        if not (0 <= node < NODE_IDS and 0 <= process < PROCESS_IDS):
            raise ValueError(f"node {node} and process {process} do not fit a request id")
        self._origin = node << 16 | process << 10
        self._high_water = high_water
        self._clock = clock
        self._ms = max(high_water[0], _FIRST_MS)
        self._sequence = _LAST_SEQUENCE  # The previous holder may have used all of its last millisecond.

    def next_id(self) -> int:
        now = int(self._clock() * 1000) - EPOCH_MS
        if now > self._ms or self._sequence == _LAST_SEQUENCE:
            following = max(now, self._ms + 1)
            if following > _LAST_MS:
                raise OverflowError("the system clock is past June 2043, the last time that a request id can hold")
            self._high_water[0] = self._ms = following
            self._sequence = 0
        else:
            self._sequence += 1
        return self._ms << 24 | self._origin | self._sequence
