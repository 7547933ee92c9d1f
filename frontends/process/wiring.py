"""Builds a frontend's proxy from its settings, and connects it to the coordinator, the workers and the timer."""

import socket
import time
from contextlib import ExitStack
from functools import partial

from frontends.disagg.attempt import PrefillDecodeAttempt
from frontends.generation.lazy_tokenizer import LazyTokenizer
from frontends.process.clock import SWEEP_TICKS, Clock
from frontends.proxy.ports import ProxyDeps
from frontends.proxy.proxy import Proxy
from frontends.proxy.retry_budget import RetryBudget
from frontends.proxy.stats import Telemetry, Tracer
from frontends.proxy.topology import TopologyView
from frontends.routing.coordinator_client import CoordinatorClient
from frontends.routing.first_topology import wait_for_topology
from frontends.routing.link import CoordinatorLink
from frontends.routing.node_use import NodeUse
from frontends.upstream.transport import WorkerTransport
from ipc.child import Child
from ipc.generation.messages import PROXY_SOCKET
from ipc.request_log import RequestLogWriter
from ipc.settings.frontend import FrontendSettings
from ipc.snowflake import IdGenerator

# A selection may take this much longer than the queue's limit, so that the queue's own refusal comes first.
_SELECTION_GRACE_SECONDS = 5.0


class Wiring:
    def __init__(self, child: Child[FrontendSettings]) -> None:
        """Raises `ValueError`, `OSError` or `ImportError` if the settings cannot be used."""
        settings = child.settings
        self.ids = IdGenerator(child.boot.node, child.boot.shard, child.counters.id_high_water)
        self.clock = Clock()
        self._child = child
        self._cleanup = ExitStack()
        topology = TopologyView(settings.aliases)
        local_proxy = child.run_dir.zmq_endpoint(PROXY_SOCKET)
        self._tokenizer = LazyTokenizer(local_proxy, settings.timeouts.worker_wait, settings.link.secret)
        self._cleanup.callback(self._tokenizer.close)
        transport = WorkerTransport(settings.timeouts.connect)
        node = NodeUse(child.boot.counters_fd, child.boot.shard)
        self._client = CoordinatorClient(
            topology, settings.limits, settings.key_limits, child.counters, time.monotonic, node
        )
        request_log = RequestLogWriter(child.boot.counters_fd, child.boot.shard)
        deps = ProxyDeps(
            now=time.monotonic,
            topology=topology,
            selector=self._client,
            transport=transport,
            tokenizer=self._tokenizer,
            start_prefill_decode=partial(
                PrefillDecodeAttempt, next_id=self.ids.next_id, max_local_prefill=settings.max_local_prefill
            ),
            telemetry=Telemetry(child.counters, request_log, self._tracer(), child.boot.log.access),
            retry_budget=RetryBudget(),
            timeouts=settings.timeouts,
            relay=settings.relay,
            selection_timeout=settings.limits.queue_timeout + _SELECTION_GRACE_SECONDS,
            load_timeout=settings.limits.load_timeout,
        )
        self.proxy = proxy = Proxy(deps)
        self.on_topology = self._client.on_topology
        self.on_topology += (transport.on_topology, proxy.on_topology)
        self.clock.every(SWEEP_TICKS, proxy.tick)
        self.clock.every(1, self._client.tick)
        self.clock.every(1, lambda _: proxy.telemetry.meters.flush())
        self.clock.every(SWEEP_TICKS, transport.tick)
        self.clock.every(2 * SWEEP_TICKS, lambda _: proxy.enforce_resume_budget())
        self.set_models(settings)

    def set_models(self, settings: FrontendSettings) -> None:
        """Takes the settings that can change in a running frontend."""
        self._tokenizer.set_models(settings.local_models)
        self.proxy.topology.set_names(settings.aliases, settings.weighted_aliases, settings.fallbacks)

    async def start(self) -> None:
        """Returns once there is a topology: the coordinator's or, if the coordinator is away, the last it wrote."""
        self._cleanup.callback(CoordinatorLink(self._client, self._child.run_dir).close)
        self.clock.start()
        await wait_for_topology(self._client, self._child)

    def close(self) -> None:
        self.proxy.telemetry.meters.flush()
        self._cleanup.close()

    def _tracer(self) -> Tracer | None:
        if not self._child.settings.tracing.endpoint:
            return None
        from frontends.process.tracing import OtlpTracer  # Imported late, since its library is an extra.

        boot = self._child.boot
        tracer = OtlpTracer(self._child.settings.tracing, f"{socket.gethostname()}/{boot.node}/{boot.name}")
        self._cleanup.callback(tracer.close)
        return tracer
