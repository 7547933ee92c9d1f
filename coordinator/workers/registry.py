"""Turns what sources declare, probes find and requests show into the fleet's list of workers. No I/O.

A source (the settings, the supervisor's process table, admin calls, discovery) hands over its whole list with
`replace`. Anything that may alter the list calls `on_change`, and the owner then calls `refresh` once.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec.structs import replace

from coordinator.workers.breaker import CircuitBreaker
from coordinator.workers.cards import plain_card
from coordinator.workers.health import Condition, Load, Miss
from coordinator.workers.upstream_host import UpstreamHost
from ipc.addresses import Address
from ipc.child import ProcessState
from ipc.engines import PROFILES
from ipc.link import Outcome
from ipc.workers import EngineFacts, Role, Topology, Worker, WorkerSpec, WorkerState

SUPERVISOR = "supervisor"  # the source of the workers that this fleet runs
_PROCESS_STATES: dict[ProcessState, WorkerState] = {"starting": "starting", "backoff": "unhealthy"}
_ENGINE_STATES: dict[Condition, WorkerState] = {
    Condition.STARTING: "starting",
    Condition.HEALTHY: "healthy",
    Condition.BUSY: "healthy",
}

log = logging.getLogger(__name__)


class LoadSource(Protocol):
    def in_flight(self, worker_id: str) -> int: ...

    def streams(self, worker_id: str) -> int:
        """The requests in flight that have had a first token."""


@dataclass
class WorkerRecord:
    """A worker, with what only the coordinator needs to know of it."""

    worker: Worker
    source: str = ""
    declared_id: str = ""  # differs from the worker's id when `dp_aware` made it
    process: ProcessState = "ready"
    host: UpstreamHost | None = None
    detail: str = ""  # why it is not healthy
    up: bool = False  # it answers, even if it is draining or ejected
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)

    @property
    def pools(self) -> set[tuple[str, Role]]:
        """The models that it serves, each with its role."""
        return {(model, self.worker.spec.role) for model in self.worker.models}

    @property
    def avoided(self) -> bool:
        """It is up, but should get requests only if no other worker can take them."""
        busy = self.host is not None and self.host.health.condition is Condition.BUSY
        return busy or self.breaker.ejected_until is not None

    @property
    def arriving(self) -> bool:
        """Its models are not known yet. Its start time-out, or its first probe, bounds the wait."""
        return self.process == "starting" or bool(self.host and self.host.running and not self.host.probed)

    def entry(self, load: Mapping[str, Any]) -> dict[str, Any]:
        """The worker as `/workers` shows it. Fields are listed one by one, so that no secret can slip in."""
        worker = self.worker
        return {
            "id": worker.spec.id,
            "role": worker.spec.role,
            "state": worker.state,
            **load,
            "detail": self.detail,
            "kind": worker.spec.kind,
            "url": worker.spec.url or None,
            "dp_rank": worker.spec.dp_rank,
            "models": worker.models,
            "engine": worker.facts.engine if self.host else None,
            "version": worker.facts.version or None,
            "source": self.source,
            "incarnation": worker.incarnation,
        }


class Registry:
    """All workers by id, and the HTTP servers behind them. `previous` is the last coordinator's topology."""

    def __init__(self, on_change: Callable[[], None], loads: LoadSource, previous: Topology | None = None) -> None:
        self._loads = loads
        self._on_change = on_change
        self._previous = previous or Topology()
        self._sources: dict[str, tuple[tuple[WorkerSpec, ...], Mapping[str, ProcessState]]] = {}
        self._removed: Collection[str] = ()
        self._drained: Collection[str] = ()
        self._findings: dict[UpstreamHost, object] = {}
        self._ejected: set[str] = set()
        self._incarnation = max((worker.incarnation for worker in self._previous.workers), default=0)
        self.records = {
            w.spec.id: WorkerRecord(w, up=w.state in ("healthy", "draining")) for w in self._previous.workers
        }
        self.hosts: dict[str, UpstreamHost] = {}  # by base URL
        self.warnings: list[str] = []
        self.ejections = 0

    def replace(
        self, source: str, specs: Iterable[WorkerSpec], states: Mapping[str, ProcessState] | None = None
    ) -> None:
        """`states` is for a source that knows, by worker id, that a process is starting, down or draining.

        Where two sources declare one id or address, the source that came first wins.
        """
        self._sources[source] = tuple(specs), states or {}
        self._on_change()

    def override(self, removed: Collection[str], drained: Collection[str]) -> None:
        """Removes or drains workers by id, whatever their sources say."""
        self._removed = removed
        self._drained = drained
        self._on_change()

    def declared(self, source: str) -> tuple[WorkerSpec, ...]:
        return self._sources[source][0] if source in self._sources else ()

    def declaration(self, worker_id: str) -> WorkerSpec | None:
        """What some source declares under this id, or under the id of which this one is a rank."""
        specs = (spec for specs, _ in self._sources.values() for spec in specs)
        parent = worker_id.rpartition("@")[0]
        return next((spec for spec in specs if spec.id == worker_id or (spec.dp_aware and spec.id == parent)), None)

    def host_of(self, spec: WorkerSpec) -> UpstreamHost | None:
        """None if the worker has no host, or another declaration holds its address."""
        host = self.hosts.get(spec.url)
        return host if host and host.spec.id == spec.id else None

    def reassess(self, host: UpstreamHost, now: float) -> None:
        """Updates the engine's health, and reports a change if anything differs from the last `refresh`."""
        requests = sum(map(self._loads.in_flight, host.worker_ids))
        streams = sum(map(self._loads.streams, host.worker_ids))
        host.health.update(Load(requests, streams), now)
        if host.findings() != self._findings.get(host):
            self._on_change()

    def produced(self, worker_ids: Iterable[str], now: float, *, streamed: bool = True) -> None:
        for worker_id in worker_ids:
            if (record := self.records.get(worker_id)) and (host := record.host):
                host.health.produced(now, streamed=streamed)
                host.failures_in_a_row = 0
                if host.health.condition is not Condition.HEALTHY:
                    self.reassess(host, now)

    def succeeded(self, worker_ids: Collection[str], now: float) -> None:
        self.produced(worker_ids, now, streamed=False)
        for worker_id in worker_ids:
            if record := self.records.get(worker_id):
                if record.breaker.tripped:
                    self._on_change()
                record.breaker.succeeded()

    def failed(self, worker_id: str, outcome: Outcome, now: float) -> None:
        """Takes `FAILED` or `UNREACHABLE`."""
        record = self.records.get(worker_id)
        if record is None or not record.up:
            return
        host = record.host
        if outcome == Outcome.UNREACHABLE and host:
            host.health.probe_missed(Miss.REFUSED, "a frontend could not connect to it", now)
            self.reassess(host, now)
        elif record.breaker.failed(now):
            self._ejected.add(worker_id)
            self._on_change()

    def tick(self, now: float) -> None:
        for worker_id in list(self._ejected):
            record = self.records.get(worker_id)
            if record is None or record.breaker.ejected_until is None or record.breaker.release(now):
                self._ejected.remove(worker_id)
                self._on_change()

    def refresh(self, now: float) -> tuple[Worker, ...]:
        known = self.records
        hosts = self.hosts
        self.records = {}
        self.hosts = {}
        self.warnings = []
        before = {worker_id: record.worker.state for worker_id, record in known.items()}
        addresses: dict[tuple[Address, str], str] = {}
        needed: set[str] = set()
        for source, (specs, states) in self._sources.items():
            for declared in specs:
                if declared.id in self._removed:
                    continue
                process = states.get(declared.id, "ready")
                host = self._host(declared, process, hosts, now) if declared.kind == "http" else None
                for spec in host.expand(declared) if host else [declared]:
                    if spec.id not in self._removed and self._is_new(spec, source, addresses):
                        record = self.records[spec.id] = known.get(spec.id) or WorkerRecord(Worker(spec=spec))
                        record.source = source
                        record.declared_id = declared.id
                        record.process = process
                        record.host = host
                        self._update(record, spec)
                        needed.add(spec.url)
                        if host:
                            host.worker_ids.append(spec.id)
                    elif spec is not declared:
                        # Keep the host of a removed rank. Without its rank count it would return as one worker.
                        needed.add(spec.url)
        self.hosts = {url: host for url, host in self.hosts.items() if url in needed}
        self.warnings += (
            f"{host.spec.id}: {text}" for host in self.hosts.values() for text in host.description.warnings
        )
        self._findings = {host: host.findings() for host in self.hosts.values()}
        self._apply_ejections()
        self._log_changes(before)
        self._previous = Topology()
        return tuple(record.worker for record in self.records.values())

    def model_cards(self, models: Iterable[str], previous: Mapping[str, bytes], unix_time: int) -> dict[str, bytes]:
        """The fleet's `/v1/models`: an engine's own card where there is one, else a plain one that keeps its date."""
        listed = dict.fromkeys(models, b"")
        for record in self.records.values():
            for model in record.worker.models:
                listed[model] = listed.get(model) or (record.host.cards.get(model, b"") if record.host else b"")
        return {model: card or previous.get(model) or plain_card(model, unix_time) for model, card in listed.items()}

    def _is_new(self, spec: WorkerSpec, source: str, addresses: dict[tuple[Address, str], str]) -> bool:
        twin = spec.id if spec.id in self.records else None
        if twin is None and spec.kind == "http":
            twin = addresses.setdefault((Address(spec.url, spec.dp_rank).identity, spec.role), spec.id)
        if twin in self.records:
            self.warnings.append(f"{spec.id} ({source}) is ignored: it repeats {twin} ({self.records[twin].source})")
        return twin not in self.records

    def _host(
        self, spec: WorkerSpec, process: ProcessState, known: Mapping[str, UpstreamHost], now: float
    ) -> UpstreamHost:
        if spec.url in self.hosts:
            return self.hosts[spec.url]
        host = known.get(spec.url)
        if host is None or host.spec.spawn_serial != spec.spawn_serial:
            predecessor = host
            host = UpstreamHost(spec, now)
            if predecessor:
                host.cards = predecessor.cards
                host.adapters = predecessor.adapters
                host.description = predecessor.description
            elif workers := [worker for worker in self._previous.workers if worker.spec.url == spec.url]:
                host.restore(workers, self._previous.model_cards)
        host.spec = spec
        host.running = process not in _PROCESS_STATES
        if not host.running:
            host.reset_health(now)
        host.worker_ids = []
        self.hosts[spec.url] = host
        return host

    def _update(self, record: WorkerRecord, spec: WorkerSpec) -> None:
        host = record.host
        old = record.worker
        state = _PROCESS_STATES.get(record.process) or (
            _ENGINE_STATES.get(host.health.condition, "unhealthy") if host else "healthy"
        )
        record.detail = host.health.cause if host else ""
        models = spec.models
        facts = EngineFacts()
        adapters = {}
        if host:
            models = models or tuple(host.cards)
            adapters = {name: base for name, base in host.adapters.items() if name in models} | spec.adapters
            facts = host.description.facts_of(spec.dp_rank)
            spec = replace(spec, kv_events=spec.kv_events or host.description.event_source_of(spec.dp_rank))
            if spec.dp_rank is not None and PROFILES[facts.name].reports_ranks and spec.dp_rank >= facts.dp_size:
                state = "unhealthy"
                record.detail = f"it has no DP rank {spec.dp_rank}, only {facts.dp_size} ranks"
        up = state == "healthy"
        incarnation = old.incarnation
        if (up and not record.up) or (spec.url, spec.spawn_serial) != (old.spec.url, old.spec.spawn_serial):
            incarnation = self._incarnation = self._incarnation + 1
            record.breaker = CircuitBreaker()
        record.up = up
        if record.process == "draining" or spec.id in self._drained or record.declared_id in self._drained:
            state = "draining"
        record.worker = Worker(
            spec=spec,
            incarnation=incarnation,
            state=state,
            models=models,
            facts=facts,
            unresponsive=bool(host and host.health.condition in (Condition.HUNG, Condition.PAUSED)),
            adapters=adapters,
        )

    def _apply_ejections(self) -> None:
        """Ejects the avoided workers, but never a model's last: its errors say more than our 503, and busy ends."""
        healthy = [record for record in self.records.values() if record.worker.state == "healthy"]
        covered = {pool for record in healthy if not record.avoided for pool in record.pools}
        for record in healthy:
            if record.avoided and record.pools <= covered:
                record.worker = replace(record.worker, state="unhealthy")
                record.detail = record.detail or "its requests keep failing"
            elif record.breaker.tripped and not any(
                not other.breaker.tripped and other.pools & record.pools for other in healthy
            ):
                self.warnings.append(f"{record.worker.spec.id} fails every request, and no other worker can take them")

    def _log_changes(self, before: Mapping[str, WorkerState]) -> None:
        for worker_id, record in self.records.items():
            state = record.worker.state
            old = before.get(worker_id, "starting")
            if state == old:
                continue
            self.ejections += (old, state) == ("healthy", "unhealthy")
            level = logging.WARNING if state == "unhealthy" else logging.INFO
            log.log(level, "worker %s is %s%s", worker_id, state, record.detail and f": {record.detail}")
        for worker_id in before.keys() - self.records.keys():
            log.info("worker %s is gone", worker_id)
