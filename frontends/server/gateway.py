"""Checks each request, and hands it to the proxy or to the ASGI app."""

from collections.abc import Callable

from starlette.types import ASGIApp

from frontends.api.endpoint import Endpoint
from frontends.api.errors import ApiError
from frontends.api.registry import relayed_endpoints
from frontends.http.headers import CREDENTIALS, lines_of
from frontends.http.messages import WholeReply
from frontends.memory.budget import REQUEST_BYTES
from frontends.proxy.proxy import Proxy
from frontends.proxy.request import ProxyRequest
from frontends.server.access import Cors, Keys
from frontends.server.asgi import AsgiCycle
from frontends.server.reply import Reply
from frontends.server.request import IncomingRequest, RequestHead
from frontends.server.state import ServerState
from ipc.settings.cluster import REGISTRATION_PATHS
from ipc.settings.frontend import FrontendSettings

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

    def admit(self, request: IncomingRequest, length: int) -> None:
        """Judges a request by its head, before any of its body is kept. Raises `ApiError`."""
        head = request.head
        state = self.state
        needs_key = self.keys.are_required and head.path not in self._open_paths
        if needs_key and (error := self.keys.check(request)) and not self._is_preflight(head):
            raise error
        if length or b"transfer-encoding" in head.special_headers:
            budget = state.budget
            if length > state.max_body_bytes or budget.held + length > budget.limit:
                raise state.body_refusal(length)
            request.claim.require(REQUEST_BYTES + 2 * head.size)
        elif head.path != b"/health":  # A probe is answered even when the budget is used up.
            request.claim.grow(REQUEST_BYTES + 2 * head.size)  # It may be a cancellation, which frees memory.
        if head.is_compressed:
            raise ApiError(415, "Compressed request bodies are not supported; send it without `Content-Encoding`.")

    def serve(self, reply: Reply) -> None:
        incoming = reply.request
        head = incoming.head
        request_id = self._next_id()
        digits = b"%d" % request_id
        id_line = b"x-request-id: %b\r\n" % (head.client_id or digits)
        reply.own_headers = b"%bx-fleet-request-id: %b\r\n" % (id_line, digits)
        if self._cors:
            reply.own_headers += self._cors.headers(head)
            if self._is_preflight(head):
                reply.reply(204, b"", b"")
                return
        proxy = self._proxy
        endpoint = self._endpoints.get(head.path, _NOT_RELAYED)
        request = ProxyRequest(
            request_id,
            endpoint,
            endpoint.route,
            head.method,
            head.path,
            head.query,
            head.lines + id_line,
            incoming.body,
            incoming.tenant,
            _credentials(head.special_headers) if proxy.topology.forwards_keys else b"",
            head.conversation,
            incoming.rules,
            incoming.claim,
            head.client_id,
        )
        incoming.body = b""  # The request may give its body up before the reply ends.
        error = incoming.rejection
        if endpoint is not _NOT_RELAYED and head.method == endpoint.method:
            if endpoint.is_websocket:
                error = error or self._check_handshake(head)
                reply.producer = exchange = proxy.open_websocket(request, reply)
            else:
                reply.producer = exchange = proxy.open(request, reply)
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

    def _check_handshake(self, head: RequestHead) -> ApiError | None:
        headers = head.special_headers
        if headers.get(b"upgrade", b"").strip().lower() != b"websocket":
            return ApiError(400, f"{head.path.decode()} is a WebSocket, and needs `Upgrade: websocket`.")
        # A browser lets any page open a WebSocket, and leaves the check of its origin to the server.
        origin = headers.get(b"origin")
        is_foreign = origin and origin.partition(b"://")[2].lower() != headers.get(b"host", b"").lower()
        if origin and is_foreign and not (self._cors and self._cors.allows(origin)):
            return ApiError(403, "The request's origin is not in `http.cors_origins`.")
        return None

    def _is_preflight(self, head: RequestHead) -> bool:
        return self._cors is not None and head.method == b"OPTIONS"


def _credentials(headers: dict[bytes, bytes]) -> bytes:
    return lines_of((name, headers[name]) for name in CREDENTIALS if name in headers)
