"""The operator's changes to the workers, kept in the run directory so that they outlast a coordinator."""

import contextlib
import logging
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from coordinator.workers.registry import SUPERVISOR, Registry, WorkerRecord
from ipc.addresses import Address
from ipc.rundir import WORKER_OVERRIDES_FILE, RunDir
from ipc.state_file import StateFile, StateFileError
from ipc.workers import WorkerSpec

SOURCE = "admin"
MAX_ADDED = 4096
_VERSION = 1

log = logging.getLogger(__name__)


class OverrideError(Exception):
    """A change is refused. `status` is the HTTP status for the caller."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Overrides(Struct, frozen=True, kw_only=True):
    version: int = _VERSION
    added: tuple[WorkerSpec, ...] = ()
    removed: frozenset[str] = frozenset()
    drained: frozenset[str] = frozenset()


class OverrideStore:
    """Adds, removes and drains workers for the operator. Each change is on disk before it takes effect."""

    def __init__(self, registry: Registry, run_dir: RunDir) -> None:
        self._registry = registry
        self._file = StateFile(run_dir.path / WORKER_OVERRIDES_FILE, Overrides, version=_VERSION)
        self._apply(self._load())

    def add(self, specs: Sequence[WorkerSpec]) -> list[str]:
        """Returns the workers' ids. Adding a worker that was removed from its source brings that one back."""
        overrides = self.current
        records = self._registry.records.values()
        taken = {name for record in records for name in (record.worker.spec.id, record.declared_id)}
        addresses = {_address(record.worker.spec): record.worker.spec.id for record in records}
        for spec in specs:
            if twin := (spec.id if spec.id in taken else addresses.get(_address(spec))):
                raise OverrideError(409, f"{twin} is already a worker")
            taken.add(spec.id)
            addresses[_address(spec)] = spec.id
        ids = [spec.id for spec in specs]
        added = (*overrides.added, *(spec for spec in specs if not self._is_declared(spec)))
        if len(added) > MAX_ADDED:
            raise OverrideError(409, f"at most {MAX_ADDED} workers can be added at run time")
        self.save(Overrides(added=added, removed=overrides.removed - set(ids), drained=overrides.drained - set(ids)))
        return ids

    def remove(self, name: str) -> list[str]:
        records = self._find(name)
        overrides = self.current
        if any(record.source == SUPERVISOR for record in records):
            raise OverrideError(409, f"this fleet runs {name}; drain it, or change the settings and reload")
        names = self._names(records)
        dropped = {spec.id for spec in overrides.added} & names
        added = tuple(spec for spec in overrides.added if spec.id not in dropped)
        removed = _without(overrides.removed, names) | (names - dropped)
        self.save(Overrides(added=added, removed=removed, drained=_without(overrides.drained, names)))
        return [record.worker.spec.id for record in records]

    def drain(self, name: str, draining: bool) -> list[str]:
        records = self._find(name)
        drained = self.current.drained
        ids = [record.worker.spec.id for record in records]
        drained = drained.union(ids) if draining else drained.difference(ids, [records[0].declared_id])
        self.save(replace(self.current, drained=drained))
        return ids

    def forget(self, ids: Collection[str]) -> None:
        """Drops the overrides of workers that have left their source, so that they start afresh if they return."""
        overrides = self.current
        kept = replace(overrides, removed=_without(overrides.removed, ids), drained=_without(overrides.drained, ids))
        if kept != overrides:
            try:
                self.save(kept)
            except OverrideError as error:
                log.warning("%s", error)

    def keep_saved(self) -> None:
        """Writes the file again if it has gone with the run directory."""
        if self.current != Overrides() and not self._file.path.exists():
            with contextlib.suppress(OSError):
                self._file.write(self.current)

    def _is_declared(self, spec: WorkerSpec) -> bool:
        declared = self._registry.declaration(spec.id) if spec.id in self.current.removed else None
        if declared and (declared.url, declared.role) != (spec.url, spec.role):
            known = f"{spec.id} is a removed worker at {declared.url} with the role {declared.role}"
            raise OverrideError(409, f"{known}; add it as that, or give another id")
        return declared is not None

    def _find(self, name: str) -> list[WorkerRecord]:
        """By id, or all the ranks of a `dp_aware` engine by its own."""
        records = self._registry.records
        if found := [records[name]] if name in records else [m for m in records.values() if m.declared_id == name]:
            return found
        raise OverrideError(404, f"there is no worker {name!r}; `fleetctl workers list` shows their ids")

    def _names(self, records: Sequence[WorkerRecord]) -> set[str]:
        """The ids to remove: the engine's own once its last rank goes, so that it is no longer probed."""
        ids = {record.worker.spec.id for record in records}
        declared_id = records[0].declared_id
        ranks = {name for name, record in self._registry.records.items() if record.declared_id == declared_id}
        return {declared_id} if ids == ranks else ids

    def _load(self) -> Overrides:
        try:
            return self._file.read() or Overrides()
        except StateFileError as error:
            log.error("the changes to workers in %s are ignored: %s", self._file.path, error)
            return Overrides()

    def save(self, overrides: Overrides) -> None:
        try:
            self._file.write(overrides)
        except OSError as error:
            raise OverrideError(
                507, f"nothing was changed, as {self._file.path.name} cannot be written: {error}"
            ) from None
        self._apply(overrides)

    def _apply(self, overrides: Overrides) -> None:
        self.current = overrides
        self._registry.replace(SOURCE, overrides.added)
        self._registry.override(overrides.removed, overrides.drained)


def _address(spec: WorkerSpec) -> tuple[Address, str]:
    return Address(spec.url, spec.dp_rank).identity, spec.role


def _without(names: frozenset[str], ids: Collection[str]) -> frozenset[str]:
    """`names` without `ids` and without the ranks of those ids."""
    return frozenset(name for name in names if name not in ids and name.rpartition("@")[0] not in ids)
