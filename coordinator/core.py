"""Joins the registry, the router and the links, and tells frontends and the supervisor what changed."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any

import aiohttp

from coordinator.cache_events.service import CacheEvents
from coordinator.routing.router import Router
from coordinator.server.link import FrontendLink
from coordinator.workers.cards import model_cards
from coordinator.workers.handover import any_arriving, irreplaceable, live_aliases
from coordinator.workers.listing import worker_entries
from coordinator.workers.overrides import OverrideStore
from coordinator.workers.prober import Prober
from coordinator.workers.readiness import Readiness, assess
from coordinator.workers.registry import Registry
from coordinator.workers.saved import load_topology, save_topology
from ipc import metrics
from ipc.child import Child, FleetState, ProcessState, ProcessTable
from ipc.link import Outcome
from ipc.settings.coordinator import CoordinatorSettings
from ipc.settings.routing import KeyLimits
from ipc.wire import frame
from ipc.workers import Topology, Worker, WorkerSpec

TICK_SECONDS = 0.2
# How long a new coordinator waits for live frontends to declare their load, and for engines' first answers.
GRACE_SECONDS = 2.0

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self, child: Child[CoordinatorSettings], process_table: ProcessTable, session: aiohttp.ClientSession
    ) -> None:
        self.child, self.process_table = child, process_table
        self._loop = asyncio.get_running_loop()
        self._grace_ends = time.monotonic() + GRACE_SECONDS
        self._stale = self._shut_down = self.stopping = False
        self._warnings: list[str] = []
        self._ejections = 0
        # Upstreams that the settings have dropped, and that serve on until their successors can.
        self._outgoing: tuple[WorkerSpec, ...] = ()
        self._outgoing_until = 0.0
        self.topology = load_topology(child.run_dir)
        self.state = FleetState(ready=False)
        self.readiness = Readiness(False, "starting")
        self.links: set[FrontendLink] = set()
        # The frontends, by pid, that may hold load which this coordinator has yet to hear of.
        self._undeclared = _serving_frontends(process_table)
        self.admission_paused = False  # Selections wait for those frontends, since limits are exact.
        self.admitting = asyncio.Event()
        self.succeeded: set[str] = set()  # workers with a good reply since the last tick

        self.router = Router(child.counters)
        self._cache_events = CacheEvents(self.router, child.run_dir, self.changed, session)
        self.registry = Registry(self.changed, self.topology)
        self._prober = Prober(session, self.registry)
        self.registry.replace("supervisor", process_table.workers, process_table.worker_states)
        self.registry.replace("settings", child.settings.upstreams)
        self.overrides = OverrideStore(self.registry, child.run_dir)
        self.configure(child.settings)
        self._update_hold()
        self.publish()
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)

    def configure(self, settings: CoordinatorSettings) -> None:
        self.router.configure(settings.policy, settings.routing, settings.limits, settings.key_limits, time.monotonic())
        self.settings = settings
        self._prober.tokenized_models = frozenset(settings.tokenized_models)
        kept = {name for spec in settings.upstreams for name in (spec.id, spec.url)}
        removed = [spec for spec in self.registry.declared("settings") if not {spec.id, spec.url} & kept]
        self._outgoing_until = time.monotonic() + TICK_SECONDS  # The process table that names a successor comes next.
        self._declare_upstreams(irreplaceable(removed, self.registry.records.values()))

    def _declare_upstreams(self, outgoing: tuple[WorkerSpec, ...]) -> None:
        self._outgoing = outgoing
        self._declare("settings", (*self.settings.upstreams, *outgoing))

    def _release_outgoing(self, now: float) -> None:
        records = self.registry.records.values()
        if any_arriving(records):  # One that fails gives the supervisor time to go back to the old settings.
            self._outgoing_until = now + 2 * TICK_SECONDS
        needed = irreplaceable(self._outgoing, records) if now < self._outgoing_until else ()
        if needed != self._outgoing:
            self._declare_upstreams(needed)

    def set_process_table(self, process_table: ProcessTable) -> None:
        self.process_table = process_table
        self._undeclared &= _serving_frontends(process_table)
        self._declare("supervisor", process_table.workers, process_table)
        self._update_hold()

    def _declare(self, source: str, specs: tuple[WorkerSpec, ...], process_table: ProcessTable | None = None) -> None:
        self.overrides.forget({spec.id for spec in self.registry.declared(source)} - {spec.id for spec in specs})
        self.registry.replace(source, specs, process_table.worker_states if process_table else None)

    def stop(self) -> None:
        self.stopping = True
        self.publish()

    def shutdown(self) -> None:
        """From here on a successor may be deciding, so this coordinator says and writes nothing."""
        self._shut_down = True
        self._timer.cancel()
        self._prober.close()
        self._cache_events.close()
        for link in list(self.links):
            link.close()

    async def close(self) -> None:
        """The last step before the process exits."""

    def new_link(self) -> FrontendLink:
        return FrontendLink(self)

    def link_opened(self, link: FrontendLink) -> None:
        self.links.add(link)
        link.write(frame([self.topology]))
        if self._shut_down:
            link.close()

    def link_declared(self, link: FrontendLink) -> None:
        self._undeclared.discard(link.pid)
        self._update_hold()

    def link_closed(self, link: FrontendLink) -> None:
        self.links.discard(link)

    def failed(self, worker_id: str, outcome: Outcome, now: float) -> None:
        self._count_successes(now)  # Only failures in a row count, so the order matters.
        if engine := self.registry.failed(worker_id, outcome, now):
            self._prober.probe_now(engine)

    def changed(self) -> None:
        """Publishes once for all the changes of this turn of the loop."""
        if not self._stale:
            self._stale = True
            self._loop.call_soon(self._publish_if_stale)

    def _publish_if_stale(self) -> None:
        if self._stale:
            self.publish()

    def publish(self) -> None:
        self._stale = False
        if self._shut_down:
            return
        now = time.monotonic()
        workers = self.registry.refresh(now)
        self._prober.follow()
        self.child.counters.add(metrics.EJECTIONS, amount=self.registry.ejections - self._ejections)
        self._ejections = self.registry.ejections
        self.readiness = assess(self.registry.records.values())
        topology = Topology(
            ready=not self.not_ready_reason(now),
            workers=workers,
            model_cards=model_cards(self.registry.records.values(), self.topology.model_cards, int(time.time())),
            token_blocks=self._cache_events.token_blocks(),
            frontends=max(1, self._frontend_count()),
            aliases=live_aliases(self.settings.aliases, self.topology.aliases, workers),
        )
        self._share(topology)
        # After the push, since it may admit waiting requests to a worker that frontends must know by then.
        self.router.set_workers(workers, now)
        self._follow_caches(workers)
        self._log_warnings()
        self._report(now)

    def _share(self, topology: Topology) -> None:
        if topology != self.topology:
            self.topology, pushed = topology, frame([topology])
            for link in list(self.links):
                link.write(pushed)
            save_topology(self.child.run_dir, topology)

    def _follow_caches(self, workers: tuple[Worker, ...]) -> None:
        self._cache_events.set_workers(workers, self.settings.tokenized_models)

    def _frontend_count(self) -> int:
        return sum(process.role == "frontend" and process.state == "ready" for process in self.process_table.processes)

    def worker_entries(self) -> list[dict[str, Any]]:
        return worker_entries(self.registry.records.values(), self.router, time.monotonic())

    def queued(self) -> int:
        return self.router.queue_length

    def cluster_status(self) -> dict[str, Any] | None:
        return None

    def warnings(self) -> list[str]:
        return [
            *self.readiness.problems,
            *self.registry.conflicts,
            *self.router.warnings(),
            *self._cache_events.warnings(),
        ]

    def not_ready_reason(self, now: float) -> str:
        """What keeps a frontend from serving; empty when nothing does."""
        if self.stopping or self.process_table.stopping:
            return "stopping"
        if not self.readiness.ready:
            return self.readiness.summary
        records = self.registry.records.values()
        # Otherwise the first requests would all go to whichever engine happened to answer first.
        unheard = any(engine.running and not engine.probed for engine in self.registry.hosts.values())
        if unheard and not self.topology.ready and now < self._grace_ends:
            return "waiting for the engines' first answers"
        proxies = [process.state for process in self.process_table.processes if process.role == "proxy"]
        if proxies and "ready" not in proxies and not any(record.host and record.up for record in records):
            return "the proxy is not ready"
        return ""

    def _report(self, now: float) -> None:
        reason = self.not_ready_reason(now)
        if not reason and not any(p.role == "frontend" and p.state == "ready" for p in self.process_table.processes):
            reason = "no frontend is ready"
        state = FleetState(ready=not reason, summary=reason or self.readiness.summary, drained=self._drained())
        if state != self.state:
            self.state = state
            self._tell_supervisor(state)

    def _tell_supervisor(self, state: FleetState) -> None:
        self.child.send(state)

    def _drained(self) -> tuple[str, ...]:
        return self._idle(self.process_table.worker_states)

    def _idle(self, states: Mapping[str, ProcessState]) -> tuple[str, ...]:
        """Of those workers, the draining ones that hold no request."""
        if self._undeclared or "draining" not in states.values():
            return ()
        busy = {record.declared_id for name, record in self.registry.records.items() if self.router.in_flight(name)}
        return tuple(name for name, state in states.items() if state == "draining" and name not in busy)

    def _update_hold(self) -> None:
        self.admission_paused = bool(self._undeclared) and self._has_limits()
        if self.admission_paused:
            self.admitting.clear()
        elif not self.admitting.is_set():
            self.admitting.set()
            for link in self.links:
                link.resume_admissions(time.monotonic())

    def _has_limits(self) -> bool:
        limits = self.settings.limits
        return (
            bool(limits.max_in_flight or limits.max_in_flight_per_worker)
            or any(key != KeyLimits() for key in self.settings.key_limits.values())
            or any(worker.spec.max_in_flight for worker in self.topology.workers)
        )

    def _count_successes(self, now: float) -> None:
        self.registry.succeeded(self.succeeded, now)
        self.succeeded.clear()

    def _log_warnings(self) -> None:
        warnings = [*self.readiness.problems, *self.registry.conflicts]
        for warning in warnings:
            if warning not in self._warnings:
                log.warning("%s", warning)
        self._warnings = warnings

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)
        now = time.monotonic()
        self._count_successes(now)
        self.router.tick(now)
        self.registry.tick(now)
        if self._outgoing:
            self._release_outgoing(now)
        if 0 < self._grace_ends <= now:
            self._grace_ends = 0
            self._undeclared.clear()
            self._update_hold()
            self.changed()
        # While a change is unpublished, the router may still choose a worker that has begun to drain.
        if "draining" in self.process_table.worker_states.values() and not self._stale:
            self._report(now)


def _serving_frontends(process_table: ProcessTable) -> set[int | None]:
    return {p.pid for p in process_table.processes if p.role == "frontend" and p.state in ("ready", "draining")}
