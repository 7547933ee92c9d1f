"""The operator's changes to the workers, kept in the run directory so that they outlast a coordinator."""

import logging
from collections.abc import Collection, Sequence

import msgspec
from msgspec.structs import replace

from coordinator.workers.registry import Member, Registry
from ipc.addresses import Address
from ipc.rundir import RunDir
from ipc.workers import WorkerSpec

CHANGES_FILE = "workers.json"
SOURCE = "admin"
MAX_ADDED = 4096
_VERSION = 1

log = logging.getLogger(__name__)


class ChangeError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Changes(msgspec.Struct, frozen=True, kw_only=True):
    version: int = _VERSION
    added: tuple[WorkerSpec, ...] = ()
    removed: frozenset[str] = frozenset()
    drained: frozenset[str] = frozenset()


class WorkerChanges:
    """Each change is on disk before it takes effect."""

    def __init__(self, registry: Registry, run_dir: RunDir) -> None:
        self._registry, self._run_dir = registry, run_dir
        self._apply(self._load())

    def add(self, specs: Sequence[WorkerSpec]) -> list[str]:
        """Returns the workers' ids. Adding a worker that was removed from its source brings that one back."""
        changes, members = self.current, self._registry.members.values()
        taken = {name for member in members for name in (member.worker.spec.id, member.declared_id)}
        addresses = {_address(member.worker.spec): member.worker.spec.id for member in members}
        for spec in specs:
            if twin := (spec.id if spec.id in taken else addresses.get(_address(spec))):
                raise ChangeError(409, f"{twin} is already a worker")
            taken.add(spec.id)
            addresses[_address(spec)] = spec.id
        ids = [spec.id for spec in specs]
        added = (*changes.added, *(spec for spec in specs if not self._is_declared(spec)))
        if len(added) > MAX_ADDED:
            raise ChangeError(409, f"at most {MAX_ADDED} workers can be added at run time")
        self.save(Changes(added=added, removed=changes.removed - set(ids), drained=changes.drained - set(ids)))
        return ids

    def remove(self, name: str) -> list[str]:
        members, changes = self._find(name), self.current
        if any(member.source == "supervisor" for member in members):
            raise ChangeError(409, f"this fleet runs {name}; drain it, or change the settings and reload")
        names = self._names(members)
        dropped = {spec.id for spec in changes.added} & names
        added = tuple(spec for spec in changes.added if spec.id not in dropped)
        removed = _without(changes.removed, names) | (names - dropped)
        self.save(Changes(added=added, removed=removed, drained=_without(changes.drained, names)))
        return [member.worker.spec.id for member in members]

    def drain(self, name: str, draining: bool) -> list[str]:
        members, drained = self._find(name), self.current.drained
        ids = [member.worker.spec.id for member in members]
        drained = drained.union(ids) if draining else drained.difference(ids, [members[0].declared_id])
        self.save(replace(self.current, drained=drained))
        return ids

    def forget(self, ids: Collection[str]) -> None:
        """For workers that their source no longer declares: should it declare them again, they start afresh."""
        changes = self.current
        kept = replace(changes, removed=_without(changes.removed, ids), drained=_without(changes.drained, ids))
        if kept != changes:
            try:
                self.save(kept)
            except ChangeError as error:
                log.warning("%s", error)

    def _is_declared(self, spec: WorkerSpec) -> bool:
        declared = self._registry.declaration(spec.id) if spec.id in self.current.removed else None
        if declared and (declared.url, declared.role) != (spec.url, spec.role):
            known = f"{spec.id} is a removed worker at {declared.url} with the role {declared.role}"
            raise ChangeError(409, f"{known}; add it as that, or give another id")
        return declared is not None

    def _find(self, name: str) -> list[Member]:
        """By id, or all the ranks of a `dp_aware` engine by its own."""
        members = self._registry.members
        if found := [members[name]] if name in members else [m for m in members.values() if m.declared_id == name]:
            return found
        raise ChangeError(404, f"there is no worker {name!r}; `fleetctl workers list` shows their ids")

    def _names(self, members: Sequence[Member]) -> set[str]:
        """The declared id once its last rank goes, so that the engine is no longer probed."""
        ids, declared_id = {member.worker.spec.id for member in members}, members[0].declared_id
        ranks = {name for name, member in self._registry.members.items() if member.declared_id == declared_id}
        return {declared_id} if ids == ranks else ids

    def _load(self) -> Changes:
        path = self._run_dir.path / CHANGES_FILE
        try:
            changes = msgspec.json.decode(path.read_bytes(), type=Changes)
            if changes.version != _VERSION:
                raise ValueError(f"it has format {changes.version}, and this release reads {_VERSION}")
        except FileNotFoundError:
            return Changes()
        except (OSError, ValueError) as error:
            log.error("the changes to workers in %s are ignored: %s", path, error)
            return Changes()
        return changes

    def save(self, changes: Changes) -> None:
        try:
            self._run_dir.write(CHANGES_FILE, msgspec.json.encode(changes))
        except OSError as error:
            raise ChangeError(507, f"nothing was changed, as {CHANGES_FILE} cannot be written: {error}") from None
        self._apply(changes)

    def _apply(self, changes: Changes) -> None:
        self.current = changes
        self._registry.replace(SOURCE, changes.added)
        self._registry.override(changes.removed, changes.drained)


def _address(spec: WorkerSpec) -> tuple[Address, str]:
    return Address(spec.url, spec.dp_rank).identity, spec.role


def _without(names: frozenset[str], ids: Collection[str]) -> frozenset[str]:
    """Also without the ranks of those ids."""
    return frozenset(name for name in names if name not in ids and name.rpartition("@")[0] not in ids)
