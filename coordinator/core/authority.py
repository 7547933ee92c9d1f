"""Who decides for this node's frontends: this coordinator or, in a cluster, another node's."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from coordinator.core.gate import GRACE_SECONDS, AdmissionGate
from coordinator.core.link import FrontendLink, LinkHandler
from coordinator.routing.router import Router, Session
from coordinator.workers.prober import Prober
from coordinator.workers.registry import Registry
from ipc.child import ProcessState
from ipc.link import Declare, Finish, FirstToken, Outcome, Ping, Pong, Select, ToCoordinator
from ipc.workers import Role, Topology

_OK = Outcome.OK
_FAILED = Outcome.FAILED


class Authority(LinkHandler, Protocol):
    """The party that selects workers, and so the only one that knows their load."""

    def frontend_topology(self, own: Topology) -> Topology:
        """What frontends are told, given this coordinator's own view of the workers."""

    def drained(self, states: Mapping[str, ProcessState], now: float) -> tuple[str, ...]:
        """The draining workers in `states` that hold no request, and so can be stopped."""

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
        self._load_unknown_until = 0.0
        gate.on_open = self._select_postponed

    def link_opened(self, link: FrontendLink) -> None:
        self._links[link] = _LinkState(self._router.open(link.send))

    def link_closed(self, link: FrontendLink) -> None:
        self._router.drop(self._links.pop(link).session, time.monotonic())

    def calls_received(self, link: FrontendLink, calls: list[ToCoordinator]) -> None:
        state = self._links[link]
        router = self._router
        session = state.session
        now = time.monotonic()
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
                    elif call.outcome >= _FAILED:
                        self._failed(worker_id, call.outcome, now)
            elif type(call) is FirstToken:
                router.first_token(session, call.req_id, call.role, now)
            elif type(call) is Ping:
                self._registry.produced(call.active, now)
                link.outbox.append(Pong(call.serial))
            elif type(call) is Declare:
                state.postponed.clear()
                router.declare(session, call.held, now)
                self._gate.declared(link.frontend)
        link.flush()

    def frontend_topology(self, own: Topology) -> Topology:
        return own

    def drained(self, states: Mapping[str, ProcessState], now: float) -> tuple[str, ...]:
        if self._gate.undeclared or now < self._load_unknown_until or "draining" not in states.values():
            return ()
        busy = {record.declared_id for name, record in self._registry.records.items() if self._router.in_flight(name)}
        return tuple(name for name, state in states.items() if state == "draining" and name not in busy)

    def postpone_drains(self, now: float) -> None:
        """Reports no worker as drained for a while, because requests have left the books that may still run."""
        self._load_unknown_until = now + GRACE_SECONDS

    def worker_entries(self) -> list[dict[str, Any]]:
        now = time.monotonic()
        return [record.entry(self._router.worker_stats(name, now)) for name, record in self._registry.records.items()]

    def queue_length(self) -> int:
        return self._router.queue_length

    def report_successes(self, now: float) -> None:
        self._registry.succeeded(self._succeeded, now)
        self._succeeded.clear()

    def _failed(self, worker_id: str, outcome: Outcome, now: float) -> None:
        self.report_successes(now)  # The circuit breaker counts failures in a row, so earlier successes go first.
        if host := self._registry.failed(worker_id, outcome, now):
            self._prober.probe_now(host)

    def _select_postponed(self) -> None:
        now = time.monotonic()
        for link, state in self._links.items():
            for select in state.postponed.values():
                if answer := self._router.select(state.session, select, now):
                    link.send(answer)
            state.postponed.clear()
