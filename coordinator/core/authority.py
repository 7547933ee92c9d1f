"""Who decides for this node's frontends: this coordinator or, in a cluster, another node's."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, Protocol

from coordinator.core.gate import GRACE_SECONDS, AdmissionGate
from coordinator.core.link import FrontendLink, LinkHandler
from coordinator.routing.router import Router, Session
from coordinator.workers.attribution import FailureAttribution
from coordinator.workers.prober import Prober
from coordinator.workers.registry import Registry
from ipc.child import EngineVerdict, ProcessState
from ipc.link import SILENCE_SECONDS, Declare, Finish, FirstToken, Outcome, Ping, Pong, Select, ToCoordinator
from ipc.replicas import Demand
from ipc.workers import Role, Topology, WorkerSpec

_OK = Outcome.OK
_FAILED = Outcome.FAILED
# After this long with no tick, some frontend may have begun to route by itself.
_STALL_SECONDS = 0.9 * SILENCE_SECONDS

_RequestName = tuple[Session, int, Role]

log = logging.getLogger(__name__)


class Authority(LinkHandler, Protocol):
    """The party that selects workers, and so the only one that knows their load."""

    def frontend_topology(self, own: Topology) -> Topology:
        """What frontends are told, given this coordinator's own view of the workers."""

    def drained(self, states: Mapping[str, ProcessState], now: float) -> tuple[str, ...]:
        """The draining workers in `states` that hold no request, and so can be stopped."""

    def verdicts(self, workers: Iterable[WorkerSpec]) -> tuple[EngineVerdict, ...]:
        """What the supervisor of these workers must know about their health."""

    def demand(self, now: float) -> Demand:
        """The load that replicas follow, without `peers`. Each call starts a new sample."""

    def worker_entries(self) -> list[dict[str, Any]]:
        """The workers as `/workers` and `/status` show them."""

    def queue_length(self) -> int: ...


@dataclass
class _LinkState:
    session: Session
    # Selections that arrived while the gate was paused.
    postponed: dict[tuple[int, Role], Select] = field(default_factory=dict)


class LocalAuthority:
    """Answers frontends from this coordinator's router, and tells the registry how their requests end."""

    def __init__(self, router: Router, registry: Registry, prober: Prober, gate: AdmissionGate) -> None:
        self._router = router
        self._registry = registry
        self._prober = prober
        self._gate = gate
        self._links: dict[FrontendLink, _LinkState] = {}
        # Workers with a good reply since the last tick. The registry gets them in bulk, off the hot path.
        self._succeeded: set[str] = set()
        self._attribution = FailureAttribution(_is_active, self._blame)
        self._load_unknown_until = 0.0
        self._stalled_at = inf  # when it counts as stalled, unless there is a tick first
        self.on_declared: Callable[[float], None] = lambda now: None
        gate.on_open = self._select_postponed

    def link_opened(self, link: FrontendLink) -> None:
        self._links[link] = _LinkState(self._router.open(link.send))

    def link_closed(self, link: FrontendLink) -> None:
        self._router.drop(self._links.pop(link).session, time.monotonic())

    def calls_received(self, link: FrontendLink, calls: list[ToCoordinator]) -> None:
        state = self._links[link]
        router = self._router
        session = state.session
        undecided = self._attribution.undecided
        now = time.monotonic()
        if now > self._stalled_at:
            self._recover_from_stall(now)
        for call in calls:
            if type(call) is Select:
                if self._gate.paused:
                    state.postponed[call.req_id, call.role] = call
                elif answer := router.select(session, call, now):
                    link.outbox.append(answer)
            elif type(call) is Finish:
                if state.postponed:
                    state.postponed.pop((call.req_id, call.role), None)
                if worker_id := router.finish(session, call, now):
                    if call.outcome is _OK:
                        self._succeeded.add(worker_id)
                        if undecided:
                            self._served((session, call.req_id, call.role), now)
                    elif call.outcome >= _FAILED:
                        self._failed((session, call.req_id, call.role), worker_id, call.outcome, now)
            elif type(call) is FirstToken:
                router.first_token(session, call.req_id, call.role, now)
                if undecided:
                    self._served((session, call.req_id, call.role), now)
            elif type(call) is Ping:
                self._registry.produced(call.active, now)
                link.outbox.append(Pong(call.serial))
            elif type(call) is Declare:
                state.postponed.clear()
                router.declare(session, call.held, now)
                self.on_declared(now)
                self._gate.declared(link.frontend)
        link.flush()

    def frontend_topology(self, own: Topology) -> Topology:
        return own

    def drained(self, states: Mapping[str, ProcessState], now: float) -> tuple[str, ...]:
        if self._gate.undeclared or now < self._load_unknown_until or "draining" not in states.values():
            return ()
        busy = {record.declared_id for name, record in self._registry.records.items() if self._router.in_flight(name)}
        return tuple(name for name, state in states.items() if state == "draining" and name not in busy)

    def verdicts(self, workers: Iterable[WorkerSpec]) -> tuple[EngineVerdict, ...]:
        hosts = (self._registry.host_of(spec) for spec in workers)
        return tuple(verdict for host in hosts if host and (verdict := host.verdict))

    def demand(self, now: float) -> Demand:
        return Demand(awaited=self._router.awaited_models(), pools=self._router.sample_loads(now))

    def postpone_drains(self, now: float) -> None:
        """Reports no worker as drained for a while, because requests have left the books that may still run."""
        self._load_unknown_until = now + GRACE_SECONDS

    def worker_entries(self) -> list[dict[str, Any]]:
        now = time.monotonic()
        return [record.entry(self._router.worker_stats(name, now)) for name, record in self._registry.records.items()]

    def queue_length(self) -> int:
        return self._router.queue_length

    def tick(self, now: float) -> None:
        """Tells the registry of the successes since the last call, and of the failures that turn out to count."""
        if now > self._stalled_at:
            self._recover_from_stall(now)
        self._stalled_at = now + _STALL_SECONDS
        self._report_successes(now)
        self._attribution.tick(now)

    def _recover_from_stall(self, now: float) -> None:
        """If there are limits, admits nothing until every frontend has declared what it admitted meanwhile.

        Selections that have not been answered are postponed, since their frontends may have placed them by now.
        """
        log.warning("this process stalled for %.1f s", now - self._stalled_at + _STALL_SECONDS)
        self._stalled_at = now + _STALL_SECONDS
        self._gate.expect({link.frontend for link in self._links if link.frontend}, now)
        if not self._gate.paused:
            return
        for link, state in self._links.items():
            for name, reservation in list(state.session.held.items()):
                if reservation.worker is None:
                    state.postponed[name] = reservation.select
                    self._router.finish(state.session, Finish(*name, Outcome.CANCELLED), now)
            link.send(Pong(0, asks_to_declare=True))

    def _report_successes(self, now: float) -> None:
        self._registry.succeeded(self._succeeded, now)
        self._attribution.workers_succeeded(self._succeeded)
        self._succeeded.clear()

    def _served(self, request: _RequestName, now: float) -> None:
        if request in self._attribution.undecided:
            self._report_successes(now)
            self._attribution.blame_workers(request, now)

    def _failed(self, request: _RequestName, worker_id: str, outcome: Outcome, now: float) -> None:
        self._report_successes(now)  # The circuit breaker counts failures in a row, so earlier successes go first.
        record = self._registry.records.get(worker_id)
        if record is None or not record.up:
            return
        if outcome is _FAILED:
            self._attribution.failed(request, worker_id, record.worker.incarnation, now)
        else:
            self._registry.failed(worker_id, outcome, now)  # No request can make a worker unreachable.
        if record.host:
            # Counted whoever is to blame: when all replicas are broken, a request fails on each and blames none.
            record.host.failures_in_a_row += outcome is _FAILED
            self._prober.probe_now(record.host)

    def _blame(self, worker_id: str, incarnation: int, now: float) -> None:
        record = self._registry.records.get(worker_id)
        if record and record.worker.incarnation == incarnation:  # A restarted worker starts with a clean record.
            self._registry.failed(worker_id, _FAILED, now)

    def _select_postponed(self) -> None:
        now = time.monotonic()
        for link, state in self._links.items():
            for select in state.postponed.values():
                if answer := self._router.select(state.session, select, now):
                    link.send(answer)
            state.postponed.clear()


def _is_active(request: _RequestName) -> bool:
    session, req_id, role = request
    return (req_id, role) in session.held
