"""The log of events, made by comparing each state of the fleet with the one before. No I/O."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ipc.child import ProcessTable
from ipc.workers import Topology

MAX_EVENTS = 500

Kind = Literal["outage", "recovery", "restart", "load", "scaling", "reload", "drain"]
_MODEL_CHANGES: dict[str, tuple[Kind, str]] = {
    "ready": ("load", "is ready"),
    "loading": ("load", "is loading"),
    "sleeping": ("load", "is asleep"),
    "unloaded": ("load", "is unloaded"),
    "stopped": ("scaling", "is stopped"),
    "unavailable": ("outage", "is unavailable"),
    "failed": ("outage", "has failed"),
}


class Event(Struct, frozen=True):
    at: float
    kind: Kind
    text: str


class EventLog(Struct):
    """The events, oldest first, and the state that the next one is compared with."""

    events: list[Event] = []
    model_states: dict[str, str] = {}
    down_since: dict[str, float] = {}  # by model
    worker_states: dict[str, str] = {}
    replicas: dict[str, int] = {}  # by group
    processes: dict[str, tuple[int, int]] = {}  # by name: the pid that was last ready, and the failures until then
    frontends: int = 0
    last_restart_at: float = 0.0
    last_reload_at: float = 0.0

    def observe(self, now: float, topology: Topology, table: ProcessTable, details: Mapping[str, str]) -> bool:
        """`details` say, by id, why workers are unwell. Returns True if there is a new event."""
        if table.stopping:
            return False
        found = [
            *self._reports(table),
            *self._replacements(now, table),
            *self._scalings(now, table),
            *self._workers(now, topology, details),
            *self._models(now, topology),
        ]
        if found:
            self.events = [*self.events, *found][-MAX_EVENTS:]
        return bool(found)

    def copy(self) -> "EventLog":
        """For another thread. `observe` replaces the other fields rather than changing them."""
        return replace(self, down_since=dict(self.down_since))

    def _reports(self, table: ProcessTable) -> Iterator[Event]:
        """What the supervisor reports itself."""
        for restart in table.recent_restarts:
            if restart.at > self.last_restart_at:
                self.last_restart_at = restart.at
                yield Event(restart.at, "outage", f"{restart.name} {restart.cause}")
        for reload in table.recent_reloads:
            if reload.at > self.last_reload_at:
                self.last_reload_at = reload.at
                text = f"A reload was refused: {reload.error}" if reload.error else "The settings were reloaded"
                yield Event(reload.at, "reload", text)

    def _replacements(self, now: float, table: ProcessTable) -> Iterator[Event]:
        listed = {process.name for process in table.processes}
        before = {name: known for name, known in self.processes.items() if name in listed}
        # A slot's newest process is listed first, and so is kept.
        ready = {p.name: (p.pid, p.restarts) for p in reversed(table.processes) if p.pid and p.state == "ready"}
        self.processes = before | ready
        for name, (pid, failures) in ready.items():
            if name in before and before[name][0] != pid:
                how = "was restarted after its failure" if failures > before[name][1] else "was replaced"
                yield Event(now, "restart", f"{name} {how}, and is ready as pid {pid}")

    def _scalings(self, now: float, table: ProcessTable) -> Iterator[Event]:
        frontends = len({p.name for p in table.processes if p.role == "frontend" and p.state != "draining"})
        if self.frontends and frontends != self.frontends:
            yield Event(now, "scaling", f"Frontends went from {self.frontends} to {frontends}")
        self.frontends = frontends
        before = self.replicas
        self.replicas = {group.name: group.replicas for group in table.groups}
        for name, count in self.replicas.items():
            if count != before.get(name, count):
                yield Event(now, "scaling", f"Replicas of {name} went from {before[name]} to {count}")

    def _workers(self, now: float, topology: Topology, details: Mapping[str, str]) -> Iterator[Event]:
        before = self.worker_states
        self.worker_states = {worker.spec.id: worker.state for worker in topology.workers}
        for name, state in self.worker_states.items():
            previous = before.get(name, "starting")
            if state == previous:
                continue
            if state == "unhealthy":
                yield Event(now, "outage", _with_cause(f"Worker {name} is unhealthy", details.get(name, "")))
            elif state == "draining":
                yield Event(now, "drain", f"Worker {name} is draining")
            elif state == "healthy" and previous != "starting":
                yield Event(now, "recovery", f"Worker {name} is healthy again")
        for name in sorted(before.keys() - self.worker_states.keys()):
            yield Event(now, "scaling", f"Worker {name} has left")

    def _models(self, now: float, topology: Topology) -> Iterator[Event]:
        before = self.model_states
        self.model_states = {name: status.state for name, status in topology.models.items()}
        for name, status in topology.models.items():
            if status.state == before.get(name):
                continue
            kind, change = _MODEL_CHANGES.get(status.state, ("load", f"is {status.state}"))
            if kind == "outage":
                self.down_since.setdefault(name, now)
            elif status.state != "loading":
                since = self.down_since.pop(name, None)
                if since is not None and status.state == "ready":
                    kind = "recovery"
                    change = f"is ready again after {now - since:,.0f} s"
            yield Event(now, kind, _with_cause(f"Model {name} {change}", status.detail if kind == "outage" else ""))
        for name in sorted(before.keys() - self.model_states.keys()):
            self.down_since.pop(name, None)
            yield Event(now, "load", f"Model {name} is no longer served")


def _with_cause(text: str, cause: str) -> str:
    return f"{text}: {cause[:500]}" if cause else text
