"""The proxy's `Transport`: it sends a request to a worker of either kind."""

from msgspec import Struct
from msgspec.structs import replace

from frontends.http import json_body
from frontends.http.writes import WriteBatch
from frontends.proxy.request import Attempt, ProxyRequest, Receiver
from frontends.proxy.topology import meets
from frontends.upstream.kv_fields import strip_kv_fields
from frontends.upstream.pool import ConnectionPool
from frontends.upstream.ranks import pin_rank
from frontends.upstream.refused_fields import without_refused_fields
from frontends.upstream.request import HttpRequest, UpgradeRequest
from ipc.addresses import Endpoint
from ipc.engines import TOKEN_API, profile_of
from ipc.workers import Worker


class _Target(Struct, frozen=True):
    """What every request to one HTTP worker needs."""

    worker: Worker
    pool: ConnectionPool
    prefix: bytes
    headers: bytes
    edits_every_request: bool


class WorkerTransport:
    def __init__(self, connect_seconds: float) -> None:
        self._connect_seconds = connect_seconds
        self._writes = WriteBatch()
        self._targets: dict[str, _Target] = {}
        self._pools: dict[tuple[str, str | None], ConnectionPool] = {}

    def fit(self, request: ProxyRequest, worker: Worker) -> ProxyRequest:
        target = self._targets.get(worker.spec.id)
        if target and target.worker is worker and not (request.may_have_kv_fields or target.edits_every_request):
            return request
        return replace(_for_engine(request, worker), is_fitted=True)

    def send(self, request: ProxyRequest, worker: Worker, receiver: Receiver) -> Attempt:
        if request.tokenized and meets(worker, TOKEN_API):
            return request.tokenized.send(request, worker, receiver)
        spec = worker.spec
        target = self._targets.get(spec.id)
        if target is None or target.worker is not worker:
            target = self._targets[spec.id] = self._target(worker)
        if (request.may_have_kv_fields or target.edits_every_request) and not request.is_fitted:
            request = _for_engine(request, worker)
        body = request.body
        length = len(body)
        rest = None
        if request.shared_fields:
            body = body.removesuffix(b"}")
            rest = json_body.continuation(body, request.shared_fields)
            length = len(body) + sum(map(len, rest))
        head = b"%b %b%b%b HTTP/1.1\r\n%b%b%bcontent-length: %d\r\n\r\n" % (
            request.method,
            target.prefix,
            request.path,
            request.query,
            target.headers,
            request.client_key if spec.forward_client_key else b"",
            request.headers,
            length,
        )
        kind = UpgradeRequest if request.endpoint.is_websocket else HttpRequest
        return kind(target.pool, head, body, receiver, self._connect_seconds, request.non_idempotent, rest)

    def on_topology(self) -> None:
        self._targets.clear()

    def tick(self, now: float) -> None:
        for key, pool in tuple(self._pools.items()):
            pool.expire(now)
            if pool.unused:
                del self._pools[key]
                self._targets = {name: target for name, target in self._targets.items() if target.pool is not pool}

    def _target(self, worker: Worker) -> _Target:
        spec = worker.spec
        address = Endpoint.of(spec.url)
        key = (spec.url, spec.ca_file)
        pool = self._pools[key] = self._pools.get(key) or ConnectionPool(address, spec.ca_file, self._writes)
        is_default_port = address.port == (443 if address.tls else 80)
        headers = f"host: {address.authority.rpartition(':')[0] if is_default_port else address.authority}\r\n"
        if spec.api_key and not spec.forward_client_key:
            headers += f"authorization: Bearer {spec.api_key}\r\n"
        profile = profile_of(worker)
        edits = bool(profile.refused_fields or profile.fractional_priority or spec.dp_rank is not None)
        return _Target(worker, pool, address.prefix.encode(), headers.encode(), edits)


def _for_engine(request: ProxyRequest, worker: Worker) -> ProxyRequest:
    spec = worker.spec
    profile = profile_of(worker)
    if request.may_have_kv_fields and spec.role == "any" and profile.obeys_transfer_fields:
        request = strip_kv_fields(request)
    if profile.refused_fields or profile.fractional_priority:
        request = without_refused_fields(request, profile)
    if spec.dp_rank is not None:
        request = pin_rank(request, worker, spec.dp_rank)
    return request
