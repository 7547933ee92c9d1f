"""Wires the registry, the router and the links together, and tells frontends and the supervisor what changed."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import final

import aiohttp
from msgspec.structs import replace

from coordinator.cache_events.service import CacheEvents
from coordinator.core import frontends
from coordinator.core.authority import Authority, LocalAuthority
from coordinator.core.gate import AdmissionGate
from coordinator.core.link import FrontendLink, open_link
from coordinator.core.publisher import TopologyPublisher
from coordinator.core.routing_store import RoutingStore
from coordinator.keys.service import KeyService
from coordinator.routing.router import Router
from coordinator.workers import handover
from coordinator.workers.load_poller import LoadPoller
from coordinator.workers.models import model_statuses, unlisted_status
from coordinator.workers.overrides import OverrideStore
from coordinator.workers.prober import Prober
from coordinator.workers.readiness import Readiness, assess
from coordinator.workers.registry import SUPERVISOR, Registry
from ipc import metrics, shortage
from ipc.child import Child, EngineReport, FleetState, ProcessState, ProcessTable
from ipc.replicas import SAMPLE_SECONDS, Demand, GroupStatus
from ipc.settings.coordinator import CoordinatorSettings
from ipc.workers import Topology, WorkerSpec

TICK_SECONDS = SAMPLE_SECONDS

log = logging.getLogger(__name__)


class WorkerNaming:
    """Translates between the supervisor's names for its workers and the fleet's. On one machine they are the same."""

    def qualify(self, table: ProcessTable) -> ProcessTable:
        return table

    def local_name(self, worker_id: str) -> str:
        return worker_id


@final
class Coordinator:
    """One coordinator, with or without a cluster. Discovery and nodes attach to it before `start`."""

    def __init__(
        self,
        child: Child[CoordinatorSettings],
        process_table: ProcessTable,
        session: aiohttp.ClientSession,
        naming: WorkerNaming,
    ) -> None:
        self.child = child
        self._naming = naming
        self._loop = asyncio.get_running_loop()
        self.process_table = naming.qualify(process_table)
        self.state = FleetState(ready=False)
        self._state_sent = self.state
        self.readiness = Readiness(False, "starting")
        self.demand = Demand()  # the latest sample
        self._demand_sent: Demand | None = None
        self._demand_is_due = False
        self.stale = False  # A change has not been published yet.
        self.stopping = False
        self.shut_down = False
        self.fenced = ""  # why this node must not serve at all
        self._logged_warnings: set[str] = set()

        self.publisher = TopologyPublisher(child.run_dir)
        self.router = Router(child.counters)
        self.keys = KeyService(child, self.router, self._keys_changed, self.changed)
        self.cache_events = CacheEvents(self.router, child.run_dir, self.changed, session)
        self.registry = Registry(self.changed, self.router, self.topology)
        self.prober = Prober(session, self.registry)
        self._load_poller = LoadPoller(session, self.registry, self.router)
        self._routing_store = RoutingStore(self.router, child.run_dir)
        self.gate = AdmissionGate(self._has_limits)
        self.local_authority = LocalAuthority(self.router, self.registry, self.prober, self.gate)
        self.local_authority.on_declared = self.keys.count_local_admissions
        # Sources take precedence in the order of their first declarations.
        self.registry.replace(SUPERVISOR, self.process_table.workers, self.process_table.worker_states)
        self.registry.replace(handover.SOURCE, child.settings.upstreams)
        self.overrides = OverrideStore(self.registry, child.run_dir)
        self._upstreams = handover.StaticUpstreams(self.registry, self.declare_workers)

        # What discovery and nodes replace or add to.
        self.authority: Authority = self.local_authority
        self.remote_frontends = 0
        self.remote_groups: tuple[GroupStatus, ...] = ()
        self.follows_cache_of: Callable[[WorkerSpec], bool] = lambda spec: True
        self.readiness_checks: list[Callable[[], str]] = [self._not_ready_reason]  # Each returns "" or a reason.
        self.warning_sources: list[Callable[[], Iterable[str]]] = []
        self.on_configure: list[Callable[[], None]] = []
        self.on_publish: list[Callable[[], None]] = []
        self.on_shutdown: list[Callable[[], None]] = []

        self.router.on_model_awaited = self._report_awaited_model
        self.configure(child.settings)
        self._find_engine_processes()
        self.gate.expect(frontends.serving(self.process_table), time.monotonic())

    @property
    def topology(self) -> Topology:
        return self.publisher.topology

    @property
    def groups(self) -> tuple[GroupStatus, ...]:
        return self.process_table.groups + self.remote_groups

    async def start(self) -> None:
        await self.keys.start()
        self.publish()
        self._routing_store.start()
        self._load_poller.start()
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)

    def configure(self, settings: CoordinatorSettings) -> None:
        now = time.monotonic()
        self.settings = settings
        self.keys.configure(settings)
        self._keys_changed()
        self.prober.tokenized_models = frozenset(settings.tokenized_models)
        self._upstreams.configure(settings.upstreams, now)
        for callback in self.on_configure:
            callback()

    def _keys_changed(self) -> None:
        settings = self.settings
        self.router.configure(settings.policy, settings.routing, settings.limits, self.keys.limits, time.monotonic())
        self.changed()

    def set_process_table(self, table: ProcessTable) -> None:
        self.process_table = self._naming.qualify(table)
        self.declare_workers(SUPERVISOR, self.process_table.workers, self.process_table.worker_states)
        self._find_engine_processes()
        self.gate.set_local_frontends(frontends.serving(self.process_table))

    def declare_workers(
        self, source: str, specs: Iterable[WorkerSpec], states: Mapping[str, ProcessState] | None = None
    ) -> None:
        """Replaces all the workers of a source, and forgets the operator's overrides of those that have left it."""
        specs = tuple(specs)
        self.overrides.forget({spec.id for spec in self.registry.declared(source)} - {spec.id for spec in specs})
        self.registry.replace(source, specs, states)

    def accept_link(self, transport: asyncio.Transport) -> FrontendLink:
        link = open_link(self.authority, transport)
        self.publisher.subscribe(link)
        if self.shut_down:
            link.close()
        return link

    def fence(self, reason: str) -> None:
        """Takes all workers away from this node's frontends, for good."""
        self.fenced = reason
        self.changed()

    def stop(self) -> None:
        """The fleet is stopping. The coordinator reports that it is not ready, and serves on while frontends drain."""
        self.stopping = True
        self.publish()

    def shutdown(self) -> None:
        """Stops all output and all writes to files, because a successor may be deciding from here on."""
        self.shut_down = True
        self._timer.cancel()
        self.prober.close()
        self._load_poller.close()
        self._routing_store.close()
        self.cache_events.close()
        self.publisher.close_links()
        for callback in self.on_shutdown:
            callback()

    def changed(self) -> None:
        """Publishes once for all the changes of this turn of the loop."""
        if not self.stale:
            self.stale = True
            self._loop.call_soon(self._publish_if_stale)

    def _publish_if_stale(self) -> None:
        if self.stale:
            self.publish()

    def publish(self) -> None:
        self.stale = False
        if self.shut_down:
            return
        now = time.monotonic()
        ejections = self.registry.ejections
        workers = self.registry.refresh(now)
        self.child.counters.add(metrics.EJECTIONS, amount=self.registry.ejections - ejections)
        self.prober.sync_tasks()
        records = self.registry.records.values()
        models = model_statuses(records, self.groups)
        self.readiness = assess(records, models)
        own_frontends = frontends.count_ready(self.process_table)
        topology = Topology(
            ready=not self.not_ready_reason(),
            workers=workers,
            model_cards=self.registry.model_cards(models, self.topology.model_cards, int(time.time())),
            token_blocks=self.cache_events.token_blocks(),
            frontends=max(1, own_frontends + self.remote_frontends),
            aliases=handover.live_aliases(self.settings.aliases, self.topology.aliases, models),
            models=models,
            unlisted=unlisted_status(records, self.groups),
            spent_keys=self.keys.spent,
        )
        for_frontends = Topology() if self.fenced else self.authority.frontend_topology(topology)
        self.publisher.publish(replace(for_frontends, added_keys=self.keys.store.keys))
        self.keys.set_frontends(own_frontends, for_frontends.frontends)
        for callback in self.on_publish:
            callback()
        # The router hears last. It may admit queued requests to a new worker, which frontends must know by then.
        self.router.set_workers(workers, now, models, self.groups)
        followed = [worker for worker in workers if self.follows_cache_of(worker.spec)]
        self.cache_events.set_workers(followed, self.settings.tokenized_models)
        self._log_new_warnings()
        self._report_state(now)

    def not_ready_reason(self) -> str:
        """What keeps a frontend from serving; empty when nothing does."""
        return self.fenced or next(filter(None, (check() for check in self.readiness_checks)), "")

    def warnings(self) -> list[str]:
        return [
            *(f"the coordinator is out of {lack}" for lack in shortage.recent()),
            *self._worker_warnings(),
            *self.router.warnings(),
            *self.cache_events.warnings(),
            *self.keys.warnings(),
        ]

    def _not_ready_reason(self) -> str:
        if self.stopping or self.process_table.stopping:
            return "stopping"
        if not self.readiness.ready:
            return self.readiness.summary
        # Wait for every engine's first probe, or the first requests would all go to the engine that answered first.
        unprobed = any(host.running and not host.probed for host in self.registry.hosts.values())
        if unprobed and not self.topology.ready and self.gate.in_grace_period:
            return "waiting for the engines' first answers"
        proxies = [process.state for process in self.process_table.processes if process.role == "proxy"]
        needs_proxy = not any(record.host and record.up for record in self.registry.records.values())
        if proxies and "ready" not in proxies and needs_proxy:
            return "the proxy is not ready"
        return ""

    def _report_state(self, now: float) -> None:
        reason = self.not_ready_reason()
        if not reason and not self._has_live_frontend():
            reason = "no frontend is ready"
        drained = self.authority.drained(self.process_table.worker_states, now)
        state = FleetState(
            ready=not reason,
            summary=reason or self.readiness.summary,
            drained=tuple(map(self._naming.local_name, drained)),
            verdicts=self.authority.verdicts(self.process_table.workers),
            engines=self._engine_reports(),
        )
        self.state = state
        self._send_state()

    def _send_state(self) -> None:
        if self.state != self._state_sent and self.child.has_room():
            self._state_sent = self.state
            self.child.send(self.state)

    def _engine_reports(self) -> dict[int, EngineReport]:
        """Those of this node's healthy engines. Until an engine is healthy, its facts are its predecessor's."""
        own = {(spec.url, spec.spawn_serial) for spec in self.process_table.workers if spec.kind == "http"}
        return {
            worker.spec.spawn_serial: EngineReport(worker.facts.version, worker.models)
            for worker in self.topology.workers
            if worker.state == "healthy" and (worker.spec.url, worker.spec.spawn_serial) in own
        }

    def report_demand(self) -> None:
        """Takes a sample of the load, and passes it on. A supervisor that reports no groups could not read it."""
        self._demand_is_due = False
        if self.shut_down or not self.groups:
            return
        self.demand = self.authority.demand(time.monotonic())
        demand = replace(self.demand, peers=self.remote_groups)
        if self.process_table.groups and demand != self._demand_sent and self.child.has_room():
            self._demand_sent = demand
            self.child.send(demand)

    def _report_awaited_model(self) -> None:
        """Starts a load without waiting for the next tick."""
        if not self._demand_is_due:
            self._demand_is_due = True
            self._loop.call_soon(self.report_demand)

    def _worker_warnings(self) -> list[str]:
        attached = [warning for source in self.warning_sources for warning in source()]
        return [*attached, *self.readiness.problems, *self.registry.warnings]

    def _log_new_warnings(self) -> None:
        # A cause in brackets may change from try to try, so the text before it identifies a warning.
        warnings = {warning.partition(" (")[0]: warning for warning in self._worker_warnings()}
        for key, warning in warnings.items():
            if key not in self._logged_warnings:
                log.warning("%s", warning)
        self._logged_warnings = set(warnings)

    def _find_engine_processes(self) -> None:
        table = self.process_table
        pids = {process.name: process.pid for process in table.processes if process.role == "engine"}
        self.prober.activity.pids = {
            spec.id: pid for spec in table.workers if (pid := pids.get(self._naming.local_name(spec.id)))
        }

    def _has_live_frontend(self) -> bool:
        return frontends.any_alive(self.process_table, self.publisher.links)

    def _has_limits(self) -> bool:
        limits = self.settings.limits
        return (
            bool(limits.max_in_flight or limits.max_in_flight_per_worker)
            or bool(self.keys.limits)
            or any(worker.spec.max_in_flight for worker in self.topology.workers)
        )

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)
        now = time.monotonic()
        self.local_authority.tick(now)
        self.router.tick(now)
        self.registry.tick(now)
        self._upstreams.tick(now)
        self.keys.tick(now)
        self.publisher.keep_saved()
        self.overrides.keep_saved()
        shortage.report(shortage.at_present())
        self._send_state()
        self.report_demand()
        if self.gate.expire(now) or (self.state.ready and not self._has_live_frontend()):
            self.changed()
        # Report drains only when nothing is unpublished: until then the router may still choose a draining worker.
        if "draining" in self.process_table.worker_states.values() and not self.stale:
            self._report_state(now)
