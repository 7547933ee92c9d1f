"""What a router knows of its workers' caches and speeds, as records that the next router can start from.

A snapshot is taken in small records while selections go on, so its parts may be moments apart. That does no harm,
because everything in it is an estimate. Load is left out: frontends declare it again.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf
from typing import TypeVar

from msgspec import Struct

from coordinator.routing.estimation.averages import Mean
from coordinator.routing.estimation.cache_capacity import CacheCapacityEstimator
from coordinator.routing.estimation.decode_weight import DecodeWeightController
from coordinator.routing.estimation.latency import LatencyModel, WorkerTimings
from coordinator.routing.feedback import calibrate
from coordinator.routing.index.prefix_holders import Holders
from coordinator.routing.index.prefix_index import IndexEntry, PrefixIndex
from coordinator.routing.ledger import Pool, WorkerLoad
from coordinator.routing.pools import Pools
from ipc.workers import Role, Worker

_ENTRIES_PER_RECORD = 2048

V = TypeVar("V")


class WorkerIdentity(Struct, frozen=True):
    """Differs whenever the process behind a worker's id may have been replaced."""

    id: str
    url: str
    spawn_serial: int
    incarnation: int

    @classmethod
    def of(cls, worker: Worker) -> "WorkerIdentity":
        return cls(worker.spec.id, worker.spec.url, worker.spec.spawn_serial, worker.incarnation)


class WorkerState(Struct, tag="worker"):
    worker: WorkerIdentity
    tokens_written: float
    cache_capacity: CacheCapacityEstimator
    timings: WorkerTimings


class IndexPart(Struct, tag="index"):
    worker: WorkerIdentity
    is_old: bool  # the generation that the entries are in
    entries: dict[int, IndexEntry]


class PoolState(Struct, tag="pool"):
    pool: tuple[str, Role]
    latency: LatencyModel
    decode_weight_controller: DecodeWeightController
    cache_capacity: CacheCapacityEstimator
    tokens_per_key_token: Mean


class HoldersPart(Struct, tag="holders"):
    pool: tuple[str, Role]
    holders: dict[int, Holders]


Record = WorkerState | IndexPart | PoolState | HoldersPart


def take_snapshot(pools: Pools) -> Iterator[Record]:
    """Encode each record before the router runs again, because a record shares the router's objects."""
    # List the workers first, so that a worker that restarts meanwhile is saved under its earlier identity.
    loads = [(WorkerIdentity.of(worker), pools.loads[worker.spec.id]) for worker in pools.workers]
    for identity, load in loads:
        index = load.index
        yield WorkerState(identity, index.tokens_written, load.cache_capacity, load.timings)
        for is_old, generation in ((True, index.old), (False, index.young)):
            for entries in _in_parts(generation):
                yield IndexPart(identity, is_old, entries)
    for name, pool in list(pools.by_name.items()):
        yield PoolState(
            name, pool.latency, pool.decode_weight_controller, pool.cache_capacity, pool.tokens_per_key_token
        )
        for holders in (pool.prefix_holders.by_block.old, pool.prefix_holders.by_block.young):
            for part in _in_parts(holders):
                yield HoldersPart(name, part)


def restore_snapshot(pools: Pools, records: Iterable[Record]) -> None:
    """Call it once the pools have their workers. Skips the records of workers that have restarted or gone."""
    loads = {WorkerIdentity.of(worker): pools.loads[worker.spec.id] for worker in pools.workers}
    for record in records:
        if isinstance(record, WorkerState | IndexPart):
            if load := loads.get(record.worker):
                _restore_worker(load, record)
        elif pool := pools.by_name.get(record.pool):
            _restore_pool(pool, record)
    for pool in pools.by_name.values():
        calibrate(pool)


def _in_parts(mapping: dict[int, V]) -> Iterator[dict[int, V]]:
    items = iter(mapping.copy().items())
    while part := dict(islice(items, _ENTRIES_PER_RECORD)):
        yield part


def _restore_worker(load: WorkerLoad, record: WorkerState | IndexPart) -> None:
    if isinstance(record, IndexPart):
        _restore_entries(load.index, record)
        return
    load.index.tokens_written = record.tokens_written
    load.cache_capacity = record.cache_capacity
    load.timings = record.timings


def _restore_entries(index: PrefixIndex, part: IndexPart) -> None:
    generation = index.old if part.is_old else index.young
    saved = kept = None
    for block, entry in part.entries.items():
        # A prompt's blocks follow one another, and share one entry again to save memory.
        if kept is None or entry != saved:
            saved = kept = entry
            if entry.tokens_written == inf:
                # A cache event announced the block. The event that removes it may be missed, so let it age.
                kept = IndexEntry(index.tokens_written, 0, 0)
        generation[block] = kept
    index.prefix_filter.add_blocks(part.entries)


def _restore_pool(pool: Pool, record: PoolState | HoldersPart) -> None:
    if isinstance(record, HoldersPart):
        for block, holders in record.holders.items():
            pool.prefix_holders.by_block.set(block, holders)
        return
    pool.latency = record.latency
    pool.decode_weight_controller = record.decode_weight_controller
    pool.cache_capacity = record.cache_capacity
    pool.tokens_per_key_token = record.tokens_per_key_token
