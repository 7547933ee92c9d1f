"""Sends a leg to a worker of either kind."""

from typing import TYPE_CHECKING, NamedTuple

from frontends.proxy.ports import ProxyRequest, Receiver, UpstreamRequest
from frontends.proxy.topology import TopologyView
from frontends.upstream.kv_fields import TRANSFER_ENGINES, strip_transfer
from frontends.upstream.pool import ConnectionPool
from frontends.upstream.ranks import engine_of, pin_rank
from frontends.upstream.request import HttpRequest
from ipc.addresses import Endpoint
from ipc.workers import Worker

if TYPE_CHECKING:
    from frontends.generation.backend import GeneratorBackend


class _Target(NamedTuple):
    worker: Worker
    pool: ConnectionPool
    prefix: bytes
    headers: bytes
    strips_transfer: bool


class WorkerTransport:
    """A `Transport`."""

    def __init__(self, view: TopologyView, generators: "GeneratorBackend | None", connect_seconds: float) -> None:
        self.forwards_keys = False  # whether any worker gets clients' keys
        self._view = view
        self._generators = generators
        self._connect_seconds = connect_seconds
        self._targets: dict[str, _Target] = {}
        self._pools: dict[tuple[str, str | None], ConnectionPool] = {}

    def send(self, call: ProxyRequest, worker: Worker, receiver: Receiver) -> UpstreamRequest:
        spec = worker.spec
        if spec.kind == "generator":
            assert self._generators
            return self._generators.send(call, worker, receiver)
        target = self._targets.get(spec.id)
        if target is None or target.worker is not worker:
            target = self._targets[spec.id] = self._target(worker)
        if call.may_have_kv_fields and target.strips_transfer:
            call = strip_transfer(call)
        if spec.dp_rank is not None:
            call = pin_rank(call, worker)
        credentials = call.client_key if spec.forward_client_key else b""
        head = b"%b %b%b%b HTTP/1.1\r\n%b%b%bcontent-length: %d\r\n\r\n" % (
            *(call.method, target.prefix, call.path, call.query),
            *(target.headers, credentials, call.headers, len(call.body)),
        )
        return HttpRequest(target.pool, head, call.body, receiver, self._connect_seconds, call.non_idempotent)

    def on_topology(self) -> None:
        self._targets.clear()
        self.forwards_keys = any(worker.spec.forward_client_key for worker in self._view.workers.values())

    def tick(self, now: float) -> None:
        for key, pool in tuple(self._pools.items()):
            pool.expire(now)
            if pool.unused:
                del self._pools[key]
                self._targets = {name: target for name, target in self._targets.items() if target.pool is not pool}

    def _target(self, worker: Worker) -> _Target:
        spec, endpoint = worker.spec, Endpoint.of(worker.spec.url)
        key = (spec.url, spec.ca_file)
        pool = self._pools[key] = self._pools.get(key) or ConnectionPool(endpoint, spec.ca_file)
        default_port = endpoint.port == (443 if endpoint.tls else 80)
        headers = f"host: {endpoint.authority.rpartition(':')[0] if default_port else endpoint.authority}\r\n"
        if spec.api_key and not spec.forward_client_key:
            headers += f"authorization: Bearer {spec.api_key}\r\n"
        strips = spec.role == "any" and engine_of(worker) in TRANSFER_ENGINES
        return _Target(worker, pool, endpoint.prefix.encode(), headers.encode(), strips)
