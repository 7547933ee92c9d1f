"""Counters in shared memory, which the supervisor owns, so that they outlast their writers.

The memory is cut into shards. A shard has one writer at a time, so an update needs no lock, and its next
writer counts on from the same values, so sums never fall. Shard numbers below `PROCESS_IDS` double as the
process field of request ids. A shard holds a header, the values, and an append-only directory that names
them; the directory's length is written last, so readers never see half an entry.
"""

import logging
import math
import mmap
import os
import secrets
from bisect import bisect_left
from collections.abc import Collection
from operator import add

from ipc.metrics import CATALOG, Metric
from ipc.snowflake import PROCESS_IDS
from ipc.wire import FrameReader, frame

SHARDS = 512
_HEADER_BYTES = 64
_VALUE_COUNT = 2**16
_DIRECTORY_START = _HEADER_BYTES + _VALUE_COUNT * 8
_SHARD_BYTES = 2**20
# The first values belong to no series. When a shard is full, updates of new series go there and are never read.
_SPARE_VALUES = 64

Series = tuple[str, tuple[str, ...]]
_Entry = tuple[str, tuple[str, ...], int, int]  # name, label values, first index, width

log = logging.getLogger(__name__)


def create_memory() -> int:
    """Returns the descriptor to pass to children. Pages take memory only once they are used."""
    descriptor = os.memfd_create("fleet-counters")
    os.ftruncate(descriptor, SHARDS * _SHARD_BYTES)
    return descriptor


class _Shard:
    def __init__(self, memory: memoryview) -> None:
        self.header = memory[:_HEADER_BYTES].cast("Q")
        self.values = memory[_HEADER_BYTES:_DIRECTORY_START].cast("d")
        self.directory = memory[_DIRECTORY_START:]
        self.series: dict[Series, tuple[int, int]] = {}
        self.by_name: dict[str, list[tuple[tuple[str, ...], int]]] = {}
        self._read = 0

    def read_directory(self) -> None:
        used = self.header[0]
        if used > self._read:
            for name, labels, index, width in FrameReader[_Entry](_Entry).feed(
                bytes(self.directory[self._read : used])
            ):
                self.series[name, labels] = index, width
                self.by_name.setdefault(name, []).append((labels, index))
            self._read = used


class Counters:
    """One shard, for its writer. Hot paths keep `index(...)` and update `values` directly."""

    def __init__(self, descriptor: int, shard: int) -> None:
        self._shard = _Shard(memoryview(mmap.mmap(descriptor, _SHARD_BYTES, offset=shard * _SHARD_BYTES)))
        self._shard.read_directory()
        self.values = self._shard.values
        self.id_high_water = self._shard.header[1:2]
        self._free = max((index + width for index, width in self._shard.series.values()), default=_SPARE_VALUES)
        self._full = False
        for (name, _), (index, _) in self._shard.series.items():
            if name in CATALOG and CATALOG[name].kind == "gauge":
                self.values[index] = float("nan")  # Unset the previous writer's gauges.

    def run_id(self) -> str:
        """A random name that lasts as long as this memory does. Only the coordinator's shard has one."""
        header = self._shard.header
        header[2] = header[2] or secrets.randbits(63) + 1
        return f"{header[2]:016x}"

    def index(self, metric: Metric, *labels: str) -> int:
        known = self._shard.series.get((metric.name, labels))
        return known[0] if known else self._append(metric, labels)

    def labels_of(self, metric: Metric) -> list[tuple[str, ...]]:
        """Of the shard's series, which include those of its earlier writers."""
        return [labels for labels, _ in self._shard.by_name.get(metric.name, ())]

    def add(self, metric: Metric, *labels: str, amount: float = 1) -> None:
        self.values[self.index(metric, *labels)] += amount

    def set(self, metric: Metric, value: float, *labels: str) -> None:
        self.values[self.index(metric, *labels)] = float(value)

    def observe(self, metric: Metric, value: float, *labels: str) -> None:
        index = self.index(metric, *labels)
        self.values[index + bisect_left(metric.buckets, value)] += 1
        self.values[index + metric.width - 1] += value

    def _append(self, metric: Metric, labels: tuple[str, ...]) -> int:
        if len(labels) != len(metric.labels):
            raise ValueError(f"{metric.name} takes the labels {metric.labels}, not {labels}")
        shard = self._shard
        index = self._free
        entry = frame((metric.name, labels, index, metric.width))
        used = shard.header[0]
        if index + metric.width > _VALUE_COUNT or used + len(entry) > len(shard.directory):
            if not self._full:
                log.warning("no room for more metric series; %s and later ones are not counted", metric.name)
            self._full = True
            return 0
        shard.directory[used : used + len(entry)] = entry
        shard.header[0] = used + len(entry)
        shard.read_directory()
        self._free += metric.width
        return index


class CounterReader:
    """Sums every shard."""

    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, SHARDS * _SHARD_BYTES, prot=mmap.PROT_READ))
        self._shards = [_Shard(memory[start : start + _SHARD_BYTES]) for start in range(0, len(memory), _SHARD_BYTES)]

    def read_frontends(self, metric: Metric) -> dict[tuple[str, ...], list[float]]:
        """One counter that only frontends write, by its labels."""
        totals: dict[tuple[str, ...], list[float]] = {}
        for shard in self._shards[1:PROCESS_IDS]:
            shard.read_directory()
            for labels, index in shard.by_name.get(metric.name, ()):
                values = shard.values[index : index + metric.width]
                totals[labels] = list(map(add, totals[labels], values) if labels in totals else values)
        return totals

    def read(self, live_shards: Collection[int]) -> dict[Series, list[float]]:
        """Each series' values, laid out as `Metric.width` says. Gauges count only from live shards."""
        totals: dict[Series, list[float]] = {}
        for number, shard in enumerate(self._shards):
            shard.read_directory()
            for series, (index, width) in shard.series.items():
                metric = CATALOG.get(series[0])
                if metric is None:  # Written by a newer release during a rolling upgrade.
                    continue
                values = list(shard.values[index : index + width])
                if metric.kind == "gauge":
                    if number in live_shards and not math.isnan(values[0]):
                        totals[series] = max(values, totals.get(series, values))
                elif series in totals:
                    totals[series] = [a + b for a, b in zip(totals[series], values, strict=True)]
                else:
                    totals[series] = values
        return totals
