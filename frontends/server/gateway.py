"""What all of a frontend's connections share: the checks on a request, and the choice of who serves it."""

import time
from email.utils import formatdate

from starlette.types import ASGIApp

from frontends.api.errors import ApiError
from frontends.http.headers import CONVERSATION_IDS, CREDENTIALS
from frontends.process.clock import SWEEP_TICKS
from frontends.process.wiring import Services
from frontends.proxy.exchange import Exchange
from frontends.proxy.ports import ProxyRequest
from frontends.server.access import Cors, Keys
from frontends.server.asgi import AsgiCycle
from frontends.server.connection import ClientConnection
from frontends.server.reply import Reply
from frontends.server.request import IncomingRequest
from ipc.settings.cluster import REGISTRATION_PATHS

# Nothing else reaches an engine: engines have unauthenticated admin routes on the same port.
RELAYED_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/messages", "/v1/messages/count_tokens"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/tokenize", "/detokenize", "/generate"),
    *("/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/translations", "/v1/videos/generations"),
)
_CONVERSATION_IDS = frozenset(CONVERSATION_IDS)


class Gateway:
    def __init__(self, services: Services, app: ASGIApp) -> None:
        settings = services.settings
        self.timeouts = settings.timeouts
        self.max_body_bytes = settings.http.max_body_bytes
        self.body_room = max(settings.http.body_budget_bytes, self.max_body_bytes)
        self.connections: set[ClientConnection] = set()
        self.cycles: set[AsgiCycle] = set()
        self.draining = False
        self.common_headers = b""
        self._services = services
        self._app = app
        self._routes = {route.encode(): route for route in (*RELAYED_ROUTES, *settings.relay.extra_routes)}
        self._keys = Keys(settings.api_keys) if settings.api_keys else None
        # TensorRT-LLM's workers register with no credentials; the settings allow that on loopback only.
        registration = set(settings.link.forwarded_paths).intersection(REGISTRATION_PATHS)
        self._open_paths = {path.encode() for path in ("/health", *registration)}
        self._cors = Cors(settings.http.cors_origins) if settings.http.cors_origins else None
        self._second = 0
        self._tick(time.monotonic())
        services.clock.every(SWEEP_TICKS, self._tick)

    def check_head(self, request: IncomingRequest) -> ApiError | None:
        """Judges a request by its head, before any of its body is kept."""
        special_headers = request.special_headers
        if self._keys and request.path not in self._open_paths and (error := self._keys.check(request)):
            return None if self._is_preflight(request) else error
        if (size := int(special_headers.get(b"content-length", 0))) > self.max_body_bytes or size > self.body_room:
            return self.body_refusal(size)
        if (
            b"content-encoding" in special_headers
            and special_headers[b"content-encoding"].strip().lower() != b"identity"
        ):
            return ApiError(415, "Compressed request bodies are not supported; send it without `Content-Encoding`.")
        return None

    def body_refusal(self, size: int) -> ApiError:
        if size > self.max_body_bytes:
            return ApiError(
                413, f"The request body is over the limit of {self.max_body_bytes} bytes.", code="too_large"
            )
        return ApiError(503, "The frontend holds too many request bodies.", code="overloaded", retry_after=1)

    def serve(self, reply: Reply) -> None:
        request, services = reply.request, self._services
        special_headers, number = request.special_headers, services.ids.next_id()
        digits = b"%d" % number
        id_line = b"x-request-id: %b\r\n" % (special_headers.get(b"x-request-id") or digits)
        reply.own_headers = b"%bx-fleet-request-id: %b\r\n" % (id_line, digits)
        if self._cors:
            reply.own_headers += self._cors.headers(request)
            if self._is_preflight(request):
                reply.reply(204, b"", b"")
                return
        lines, body = request.lines + id_line, request.take_body()
        call = ProxyRequest(number, request.method, request.path, request.query, lines, body, request.tenant)
        if services.backend.forwards_keys:
            call.client_key = b"".join(
                b"%b: %b\r\n" % (name, special_headers[name]) for name in CREDENTIALS if name in special_headers
            )
        if not _CONVERSATION_IDS.isdisjoint(special_headers):
            names = (special_headers.get(name, b"").strip() for name in CONVERSATION_IDS)
            call.conversation = next((name.decode("latin-1") for name in names if name), None)
        route, error = self._routes.get(request.path), request.rejection
        if route and request.method == b"POST":
            reply.handler = exchange = Exchange(services, call, route, reply)
            if error:
                exchange.give_up(error)
            else:
                exchange.begin()
        elif error:
            reply.reply(error.status, error.headers(), error.body())
        elif route:
            error = ApiError(405, f"{route} takes POST.")
            reply.reply(error.status, error.headers() + b"allow: POST\r\n", error.body())
        else:
            reply.handler = AsgiCycle(self._app, call, reply, self.cycles)

    def _is_preflight(self, request: IncomingRequest) -> bool:
        return self._cors is not None and request.method == b"OPTIONS"

    def _tick(self, now: float) -> None:
        if (second := int(time.time())) != self._second:
            self._second = second
            date, slot = formatdate(second, usegmt=True).encode(), self._services.child.boot.slot
            self.common_headers = b"date: %b\r\nx-fleet-frontend: %d\r\n" % (date, slot)
        for connection in tuple(self.connections):
            connection.tick(now)
