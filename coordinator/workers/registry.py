"""Turns what sources declare, probes find and requests show into the fleet's list of workers. No I/O.

A source (the settings, the supervisor's roster, admin calls, discovery) hands over its whole list with
`replace`. Anything that may alter the list calls `on_change`, and the owner then calls `refresh` once.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from coordinator.workers.engine import Engine
from coordinator.workers.health import Breaker, Liveness
from ipc.addresses import Address
from ipc.child import ProcessState
from ipc.link import Outcome
from ipc.workers import EngineFacts, Topology, Worker, WorkerSpec, WorkerState

_PROCESS_STATES: dict[ProcessState, WorkerState] = {"starting": "starting", "backoff": "unhealthy"}

log = logging.getLogger(__name__)


@dataclass
class Member:
    """A worker, with what only the coordinator needs to know of it."""

    worker: Worker
    source: str = ""
    declared_id: str = ""  # differs from the worker's id when `dp_aware` made it
    process: ProcessState = "ready"
    engine: Engine | None = None
    detail: str = ""  # why it is not healthy
    up: bool = False  # it answers, even if it is draining or benched
    breaker: Breaker = field(default_factory=Breaker)


class Registry:
    def __init__(self, on_change: Callable[[], None], previous: Topology | None = None) -> None:
        self._on_change = on_change
        self._previous = previous or Topology()
        self._sources: dict[str, tuple[tuple[WorkerSpec, ...], Mapping[str, ProcessState]]] = {}
        self._removed: Collection[str] = ()
        self._drained: Collection[str] = ()
        self._findings: dict[Engine, object] = {}
        self._benched: set[str] = set()
        self._incarnation = max((worker.incarnation for worker in self._previous.workers), default=0)
        self.members = {w.spec.id: Member(w, up=w.state in ("healthy", "draining")) for w in self._previous.workers}
        self.engines: dict[str, Engine] = {}  # by base URL
        self.conflicts: list[str] = []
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
        """The operator's word on workers, by id, whatever their sources say."""
        self._removed, self._drained = removed, drained
        self._on_change()

    def declared(self, source: str) -> tuple[WorkerSpec, ...]:
        return self._sources[source][0] if source in self._sources else ()

    def declaration(self, worker_id: str) -> WorkerSpec | None:
        """What some source declares under this id, or under the id of which this one is a rank."""
        specs = (spec for specs, _ in self._sources.values() for spec in specs)
        parent = worker_id.rpartition("@")[0]
        return next((spec for spec in specs if spec.id == worker_id or (spec.dp_aware and spec.id == parent)), None)

    def probed(self, engine: Engine) -> None:
        """Compares with the last `refresh`, which may have come while the probe was on its way."""
        engine.probed = True
        if engine.findings() != self._findings.get(engine):
            self._on_change()

    def produced(self, worker_ids: Iterable[str], now: float) -> None:
        for worker_id in worker_ids:
            if (member := self.members.get(worker_id)) and member.engine:
                member.engine.liveness.produced(now)
                if not member.up and member.engine.liveness.state == "healthy":
                    self._on_change()

    def succeeded(self, worker_ids: Collection[str], now: float) -> None:
        self.produced(worker_ids, now)
        for worker_id in worker_ids:
            if member := self.members.get(worker_id):
                member.breaker.succeeded()

    def failed(self, worker_id: str, outcome: Outcome, now: float) -> Engine | None:
        """Takes `FAILED` or `UNREACHABLE`. Returns the engine that is now worth a prompt probe."""
        member = self.members.get(worker_id)
        if member is None or not member.up:
            return None
        if outcome == Outcome.UNREACHABLE and member.engine:
            member.engine.liveness.refused("a frontend could not connect to it")
            self._on_change()
        elif member.breaker.failed(now):
            self._benched.add(worker_id)
            self._on_change()
        return member.engine

    def tick(self, now: float) -> None:
        for worker_id in list(self._benched):
            member = self.members.get(worker_id)
            if member is None or member.breaker.benched_until is None or member.breaker.release(now):
                self._benched.remove(worker_id)
                self._on_change()

    def refresh(self, now: float) -> tuple[Worker, ...]:
        known, self.members = self.members, {}
        engines, self.engines, self.conflicts = self.engines, {}, []
        before = {worker_id: member.worker.state for worker_id, member in known.items()}
        addresses: dict[tuple[Address, str], str] = {}
        needed: set[str] = set()
        for source, (specs, states) in self._sources.items():
            for declared in specs:
                if declared.id in self._removed:
                    continue
                process = states.get(declared.id, "ready")
                engine = self._engine(declared, process, engines, now) if declared.kind == "http" else None
                for spec in engine.expand(declared) if engine else [declared]:
                    if spec.id not in self._removed and self._is_new(spec, source, addresses):
                        member = self.members[spec.id] = known.get(spec.id) or Member(Worker(spec=spec))
                        member.source, member.declared_id = source, declared.id
                        member.process, member.engine = process, engine
                        self._update(member, spec)
                        needed.add(spec.url)
                    elif spec is not declared:  # Forgetting its ranks would bring it back as a whole.
                        needed.add(spec.url)
        self.engines = {url: engine for url, engine in self.engines.items() if url in needed}
        self._findings = {engine: engine.findings() for engine in self.engines.values()}
        self._bench()
        self._report(before)
        self._previous = Topology()
        return tuple(member.worker for member in self.members.values())

    def _is_new(self, spec: WorkerSpec, source: str, addresses: dict[tuple[Address, str], str]) -> bool:
        twin = spec.id if spec.id in self.members else None
        if twin is None and spec.kind == "http":
            twin = addresses.setdefault((Address(spec.url, spec.dp_rank).identity, spec.role), spec.id)
        if twin in self.members:
            self.conflicts.append(f"{spec.id} ({source}) is ignored: it repeats {twin} ({self.members[twin].source})")
        return twin not in self.members

    def _engine(self, spec: WorkerSpec, process: ProcessState, known: Mapping[str, Engine], now: float) -> Engine:
        if spec.url in self.engines:
            return self.engines[spec.url]
        engine = known.get(spec.url)
        if engine is None or engine.spec.spawn_serial != spec.spawn_serial:
            predecessor, engine = engine, Engine(spec, now)
            if predecessor:
                engine.cards, engine.description = predecessor.cards, predecessor.description
            elif workers := [worker for worker in self._previous.workers if worker.spec.url == spec.url]:
                engine.restore(workers, self._previous.model_cards, now)
                if workers[0].spec.spawn_serial != spec.spawn_serial:
                    engine.liveness = Liveness("starting", now)
        engine.spec, engine.running = spec, process not in _PROCESS_STATES
        if not engine.running:
            engine.liveness = Liveness("starting", now)
        self.engines[spec.url] = engine
        return engine

    def _update(self, member: Member, spec: WorkerSpec) -> None:
        engine, old = member.engine, member.worker
        state = _PROCESS_STATES.get(member.process) or (engine.liveness.state if engine else "healthy")
        member.detail = engine.liveness.cause if engine else ""
        models, facts = spec.models, EngineFacts()
        if engine:
            models, facts = models or tuple(engine.cards), engine.description.facts_of(spec.dp_rank)
            spec = replace(spec, kv_events=spec.kv_events or engine.description.event_source_of(spec.dp_rank))
            if spec.dp_rank is not None and facts.name == "sglang" and spec.dp_rank >= facts.dp_size:
                state, member.detail = "unhealthy", f"it has no DP rank {spec.dp_rank}, only {facts.dp_size} ranks"
        up, incarnation = state == "healthy", old.incarnation
        if (up and not member.up) or (spec.url, spec.spawn_serial) != (old.spec.url, old.spec.spawn_serial):
            incarnation = self._incarnation = self._incarnation + 1
            member.breaker = Breaker()
        member.up = up
        if member.process == "draining" or spec.id in self._drained or member.declared_id in self._drained:
            state = "draining"
        member.worker = Worker(
            spec=spec,
            incarnation=incarnation,
            state=state,
            models=models,
            facts=facts,
            unresponsive=bool(engine and engine.liveness.unresponsive),
        )

    def _bench(self) -> None:
        """A worker stays in while some model has no other: its errors tell a client more than our 503 would."""
        healthy = [member for member in self.members.values() if member.worker.state == "healthy"]
        sound = [member.worker for member in healthy if member.breaker.benched_until is None]
        covered = {(model, worker.spec.role) for worker in sound for model in worker.models}
        for member in healthy:
            worker = member.worker
            if member.breaker.benched_until is not None and {(m, worker.spec.role) for m in worker.models} <= covered:
                member.worker, member.detail = replace(worker, state="unhealthy"), "its requests keep failing"

    def _report(self, before: Mapping[str, WorkerState]) -> None:
        for worker_id, member in self.members.items():
            state, old = member.worker.state, before.get(worker_id, "starting")
            if state == old:
                continue
            self.ejections += (old, state) == ("healthy", "unhealthy")
            level = logging.WARNING if state == "unhealthy" else logging.INFO
            log.log(level, "worker %s is %s%s", worker_id, state, member.detail and f": {member.detail}")
        for worker_id in before.keys() - self.members.keys():
            log.info("worker %s is gone", worker_id)
