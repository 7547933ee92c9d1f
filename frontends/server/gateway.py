"""Checks each request, and hands it to the proxy or to the ASGI app."""

from collections.abc import Callable

from starlette.types import ASGIApp

from frontends.api.endpoint import Endpoint
from frontends.api.errors import ApiError
from frontends.api.registry import relayed_endpoints
from frontends.http.headers import CONVERSATION_IDS, CREDENTIALS, lines_of
from frontends.http.messages import WholeReply
from frontends.memory.budget import REQUEST_BYTES
from frontends.proxy.proxy import Proxy
from frontends.proxy.request import ProxyRequest
from frontends.server.access import Cors, Keys
from frontends.server.asgi import AsgiCycle
from frontends.server.reply import Reply
from frontends.server.request import IncomingRequest
from frontends.server.state import ServerState
from ipc.settings.cluster import REGISTRATION_PATHS
from ipc.settings.frontend import FrontendSettings

_CONVERSATION_IDS = frozenset(CONVERSATION_IDS)
# For a request that the ASGI app gets. A handler that sends it on names its real endpoint.
_NOT_RELAYED = Endpoint("")


class Gateway:
    def __init__(
        self, settings: FrontendSettings, state: ServerState, proxy: Proxy, app: ASGIApp, next_id: Callable[[], int]
    ) -> None:
        self.state = state
        self.timeouts = settings.timeouts
        self.cycles: set[AsgiCycle] = set()
        self._proxy = proxy
        self._app = app
        self._next_id = next_id
        self._scheme = "https" if settings.http.tls_cert else "http"
        self._endpoints = relayed_endpoints(settings.relay.extra_routes)
        self.keys = Keys(settings)
        # Workers that register themselves send no credentials. The settings allow that on loopback only.
        registration = set(settings.link.forwarded_paths).intersection(REGISTRATION_PATHS)
        self._open_paths = {path.encode() for path in ("/health", *registration)}
        self._cors = Cors(settings.http.cors_origins) if settings.http.cors_origins else None

    def admit(self, request: IncomingRequest) -> None:
        """Judges a request by its head, before any of its body is kept. Raises `ApiError`."""
        headers = request.special_headers
        state = self.state
        needs_key = self.keys.are_required and request.path not in self._open_paths
        if needs_key and (error := self.keys.check(request)) and not self._is_preflight(request):
            raise error
        size = int(headers.get(b"content-length", 0))
        if size > state.max_body_bytes or (size and size > state.budget.room):
            raise state.body_refusal(size)
        if b"content-encoding" in headers and headers[b"content-encoding"].strip().lower() != b"identity":
            raise ApiError(415, "Compressed request bodies are not supported; send it without `Content-Encoding`.")
        if size or request.path != b"/health":  # A probe is answered even when the budget is used up.
            request.claim.require(REQUEST_BYTES + 2 * request.head_bytes)

    def serve(self, reply: Reply) -> None:
        incoming = reply.request
        headers = incoming.special_headers
        request_id = self._next_id()
        digits = b"%d" % request_id
        id_line = b"x-request-id: %b\r\n" % (headers.get(b"x-request-id") or digits)
        reply.own_headers = b"%bx-fleet-request-id: %b\r\n" % (id_line, digits)
        if self._cors:
            reply.own_headers += self._cors.headers(incoming)
            if self._is_preflight(incoming):
                reply.reply(204, b"", b"")
                return
        endpoint = self._endpoints.get(incoming.path, _NOT_RELAYED)
        request = ProxyRequest(
            request_id,
            endpoint,
            endpoint.route,
            incoming.method,
            incoming.path,
            incoming.query,
            incoming.lines + id_line,
            incoming.body,
            incoming.tenant,
            _credentials(headers) if self._proxy.topology.forwards_keys else b"",
            None if _CONVERSATION_IDS.isdisjoint(headers) else _conversation(headers),
            incoming.rules,
            incoming.claim,
        )
        incoming.body = b""  # The request may give its body up before the reply ends.
        error = incoming.rejection
        if endpoint is not _NOT_RELAYED and incoming.method == endpoint.method:
            if endpoint.is_websocket:
                error = error or self._check_handshake(incoming)
                reply.producer = exchange = self._proxy.open_websocket(request, reply)
            else:
                reply.producer = exchange = self._proxy.open(request, reply)
            if error:
                exchange.fail(error.reply())
            else:
                exchange.begin()
        elif error:
            self._refuse(request, reply, error.reply())
        elif endpoint is _NOT_RELAYED:
            reply.producer = AsgiCycle(self._app, self._scheme, request, reply, self.cycles)
        else:
            error = ApiError(405, f"{endpoint.route} takes {endpoint.method.decode()}.")
            self._refuse(request, reply, error.reply(b"allow: %b\r\n" % endpoint.method))

    def _refuse(self, request: ProxyRequest, reply: Reply, error: WholeReply) -> None:
        self._proxy.telemetry.count_refusal(request, error)
        reply.reply(*request.endpoint.error_reply(error))

    def _check_handshake(self, request: IncomingRequest) -> ApiError | None:
        headers = request.special_headers
        if headers.get(b"upgrade", b"").strip().lower() != b"websocket":
            return ApiError(400, f"{request.path.decode()} is a WebSocket, and needs `Upgrade: websocket`.")
        # A browser lets any page open a WebSocket, and leaves the check of its origin to the server.
        origin = headers.get(b"origin")
        is_foreign = origin and origin.partition(b"://")[2].lower() != headers.get(b"host", b"").lower()
        if origin and is_foreign and not (self._cors and self._cors.allows(origin)):
            return ApiError(403, "The request's origin is not in `http.cors_origins`.")
        return None

    def _is_preflight(self, request: IncomingRequest) -> bool:
        return self._cors is not None and request.method == b"OPTIONS"


def _credentials(headers: dict[bytes, bytes]) -> bytes:
    return lines_of((name, headers[name]) for name in CREDENTIALS if name in headers)


def _conversation(headers: dict[bytes, bytes]) -> str | None:
    names = (headers.get(name, b"").strip() for name in CONVERSATION_IDS)
    return next((name.decode("latin-1") for name in names if name), None)
