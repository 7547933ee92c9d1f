"""Keeps a model's name working while a reload moves it to other workers. No I/O."""

from collections.abc import Callable, Collection, Iterable, Mapping

from coordinator.workers.registry import Registry, WorkerRecord
from ipc.workers import WorkerSpec

SOURCE = "settings"
# How long to wait for the process table that names a dropped upstream's successor. It follows the settings at once.
_TABLE_SECONDS = 0.2
# How long the supervisor gets to go back to the old settings once a successor has failed.
_ROLLBACK_SECONDS = 0.4


class StaticUpstreams:
    """The settings' upstreams. One that a reload drops serves on until its models' new workers can."""

    def __init__(self, registry: Registry, declare: Callable[[str, Iterable[WorkerSpec]], None]) -> None:
        self._registry = registry
        self._declare = declare
        self._configured: tuple[WorkerSpec, ...] = ()
        self._outgoing: tuple[WorkerSpec, ...] = ()
        self._outgoing_until = 0.0

    def configure(self, upstreams: tuple[WorkerSpec, ...], now: float) -> None:
        kept = {name for spec in upstreams for name in (spec.id, spec.url)}
        removed = [spec for spec in self._registry.declared(SOURCE) if not {spec.id, spec.url} & kept]
        self._configured = upstreams
        self._outgoing_until = now + _TABLE_SECONDS
        self._set_outgoing(_irreplaceable(removed, self._registry.records.values()))

    def tick(self, now: float) -> None:
        if not self._outgoing:
            return
        records = self._registry.records.values()
        if any(record.arriving for record in records):
            self._outgoing_until = now + _ROLLBACK_SECONDS
        needed = _irreplaceable(self._outgoing, records) if now < self._outgoing_until else ()
        if needed != self._outgoing:
            self._set_outgoing(needed)

    def _set_outgoing(self, outgoing: tuple[WorkerSpec, ...]) -> None:
        self._outgoing = outgoing
        self._declare(SOURCE, (*self._configured, *outgoing))


def live_aliases(wanted: Mapping[str, str], before: Mapping[str, str], models: Collection[str]) -> dict[str, str]:
    """An alias stays with its former model until its new one exists."""
    return {
        alias: before[alias] if model not in models and before.get(alias) in models else model
        for alias, model in wanted.items()
    }


def _irreplaceable(removed: Collection[WorkerSpec], records: Collection[WorkerRecord]) -> tuple[WorkerSpec, ...]:
    """Those of `removed` that serve a model which no remaining worker does."""
    ids = {spec.id for spec in removed}
    healthy = [record for record in records if record.worker.state == "healthy"]
    covered = {pool for record in healthy if record.declared_id not in ids for pool in record.pools}
    needed = {record.declared_id for record in healthy if not record.pools <= covered}
    return tuple(spec for spec in removed if spec.id in needed)
