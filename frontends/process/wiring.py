"""The parts of a frontend that every request shares, wired together."""

import asyncio
from typing import TYPE_CHECKING

import msgspec

from frontends.process.clock import SWEEP_TICKS, Clock
from frontends.proxy.exchange import Exchange
from frontends.proxy.meters import MetersByModel
from frontends.proxy.retention import enforce_budget
from frontends.proxy.retry_budget import RetryBudget
from frontends.proxy.topology import TopologyView
from frontends.routing.coordinator_client import SILENCE_SECONDS, CoordinatorClient
from frontends.routing.fallback import Fallback
from frontends.routing.link import CoordinatorLink
from frontends.upstream.transport import WorkerTransport
from ipc import metrics
from ipc.child import Child
from ipc.rundir import COORDINATOR_SOCKET, TOPOLOGY_FILE
from ipc.settings.frontend import FrontendSettings
from ipc.snowflake import IdGenerator
from ipc.workers import Topology

if TYPE_CHECKING:
    from frontends.generation.backend import GeneratorBackend
    from frontends.process.tracing import Tracer


class Services:
    def __init__(self, child: Child[FrontendSettings]) -> None:
        self.child = child
        self.settings = settings = child.settings
        self.counters = counters = child.counters
        self.ids = IdGenerator(child.boot.node, child.boot.shard, counters.id_high_water)
        self.log_access = child.boot.log.access
        self.meters = MetersByModel(counters)
        self.retry_budget = RetryBudget()
        self.exchanges: set[Exchange] = set()
        self.clock = Clock()
        self.view = TopologyView(settings.aliases)
        self.generators = _generators(child)
        self.tracer = _tracer(child)
        self.backend = WorkerTransport(self.view, self.generators, settings.timeouts.connect)
        fallback = Fallback(
            self.view, settings.limits, settings.key_limits, lambda: counters.add(metrics.LOCAL_SELECTIONS)
        )
        self.dispatcher = CoordinatorClient(self.view, fallback)
        self.dispatcher.on_topology += (self.backend.on_topology, self._wake_exchanges)
        self.clock.every(SWEEP_TICKS, self._tick_exchanges)
        self.clock.every(1, self.dispatcher.tick)
        self.clock.every(1, lambda _: self.meters.flush())
        self.clock.every(SWEEP_TICKS, self.backend.tick)
        self.clock.every(2 * SWEEP_TICKS, lambda _: enforce_budget(self.exchanges, settings.relay.resume_budget_bytes))

    async def start(self) -> None:
        """Returns once there is a topology: the coordinator's or, if it is away, the last that it wrote."""
        loop, run_dir = asyncio.get_running_loop(), self.child.run_dir
        learnt = asyncio.Event()
        self.dispatcher.on_topology.append(learnt.set)
        path = run_dir.socket_path(COORDINATOR_SOCKET)
        self._link = CoordinatorLink(self.dispatcher, lambda protocol: loop.create_unix_connection(protocol, path))
        self.dispatcher.send = self._link.send
        if self.generators:
            self.generators.start()
        self.clock.start()
        try:
            await asyncio.wait_for(learnt.wait(), SILENCE_SECONDS)
        except TimeoutError:
            saved = run_dir.path / TOPOLOGY_FILE
            if saved.exists():
                self.dispatcher.learn(msgspec.msgpack.decode(saved.read_bytes(), type=Topology))

    def close(self) -> None:
        self.meters.flush()
        self._link.close()
        if self.generators:
            self.generators.close()
        if self.tracer:
            self.tracer.close()

    def _tick_exchanges(self, now: float) -> None:
        for exchange in tuple(self.exchanges):
            exchange.tick(now)

    def _wake_exchanges(self) -> None:
        for exchange in tuple(self.exchanges):
            exchange.wake()


def _generators(child: Child[FrontendSettings]) -> "GeneratorBackend | None":
    if not child.settings.local_models:
        return None
    from frontends.generation.backend import GeneratorBackend

    return GeneratorBackend(child, child.settings)


def _tracer(child: Child[FrontendSettings]) -> "Tracer | None":
    if not child.settings.tracing.endpoint:
        return None
    from frontends.process.tracing import Tracer

    return Tracer(child.settings.tracing, child.boot.name)
