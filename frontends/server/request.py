"""A client's request, and the parser that builds it."""

from typing import Protocol

import httptools

from frontends.api.errors import ApiError
from frontends.http.headers import CONVERSATION_IDS, STRIPPED_REQUEST_HEADERS, without_named
from frontends.memory.budget import Claim
from frontends.proxy.key_rules import RequestRules

MAX_HEAD_BYTES = 2**16
_SPECIAL_HEADERS = STRIPPED_REQUEST_HEADERS | {*CONVERSATION_IDS, b"content-encoding"}


class IncomingRequest:
    __slots__ = (
        "method",
        "path",
        "query",
        "lines",
        "special_headers",
        "keep_alive",
        "is_http_10",
        "head_bytes",
        "body",
        "claim",
        "tenant",
        "rules",
        "rejection",
    )
    claim: Claim  # set by the connection

    def __init__(self, method: bytes, target: bytes, lines: bytes, special_headers: dict[bytes, bytes]) -> None:
        self.method = method
        self.path, mark, query = target.partition(b"?")
        self.query = mark + query
        self.lines = lines  # the headers that may travel to an engine
        self.special_headers = special_headers  # those that Fleet acts on
        self.keep_alive = True
        self.is_http_10 = False  # HTTP/1.0, which has no chunks
        self.head_bytes = len(target) + len(lines) + sum(map(len, special_headers.values()))
        self.body = b""
        self.tenant = ""
        self.rules: RequestRules | None = None
        self.rejection: ApiError | None = None


class RequestListener(Protocol):
    def on_request_head(self, request: IncomingRequest) -> None: ...

    def on_request_body(self, data: bytes) -> None:
        """Called once for each read, however many chunks the read holds."""

    def on_request_end(self, data: bytes) -> None:
        """`data` is the last part of the body, or all of it."""


class RequestParser:
    __slots__ = (
        "on_body",
        "in_head",
        "pending_bytes",
        "_parts",
        "_in_body",
        "_listener",
        "_parser",
        "_target",
        "_lines",
        "_special_headers",
        "_upgrade",
    )

    def __init__(self, listener: RequestListener) -> None:
        self.in_head = False
        self.pending_bytes = 0  # of the reads that have held nothing but a part of a head, or of trailers
        self._in_body = False
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._listener = listener
        self._parser = httptools.HttpRequestParser(self)
        self._upgrade = b""

    def feed(self, data: bytes) -> None:
        """Raises `ApiError`, after which the connection's bytes can no longer be trusted."""
        if self.in_head or self._in_body:
            self.pending_bytes += len(data)
        try:
            while True:  # One read may hold thousands of requests that offer an upgrade.
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._upgrade + data[upgrade.args[0] :]
                    self._upgrade = b""
                    self._parser = httptools.HttpRequestParser(self)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None
        except httptools.HttpParserError as error:
            hint = "it is TLS, and this port is plain HTTP" if data[:2] == b"\x16\x03" else error
            raise ApiError(400, f"The request is not valid HTTP: {hint}.") from None
        if parts := self._parts:
            self.pending_bytes = 0
            body = b"".join(parts)
            parts.clear()
            self._listener.on_request_body(body)
        elif self.pending_bytes > MAX_HEAD_BYTES:
            raise _head_too_large()

    def close(self) -> None:
        del self._parser, self._listener  # Breaks the reference cycles.

    def on_message_begin(self) -> None:
        self._target = b""
        self._lines = b""
        self._special_headers: dict[bytes, bytes] = {}
        self.in_head = True

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:  # a trailer
            return
        name = name.lower()
        if name in _SPECIAL_HEADERS:
            self._special_headers[name] = value
            if name in STRIPPED_REQUEST_HEADERS:
                return
        self._lines += b"%b: %b\r\n" % (name, value)
        if len(self._lines) > MAX_HEAD_BYTES:
            raise _head_too_large()

    def on_headers_complete(self) -> None:
        self.in_head = False
        self.pending_bytes = 0
        parser = self._parser
        target = self._target
        lines = self._lines
        special_headers = self._special_headers
        if parser.should_upgrade():
            self._read_again_without_upgrade()
            return
        if not target.startswith(b"/") and b"://" in target:  # the absolute form that a client sends to a proxy
            target = b"/" + target.partition(b"://")[2].partition(b"/")[2]
        if connection := special_headers.get(b"connection"):
            lines = without_named(lines, connection)
        request = IncomingRequest(parser.get_method(), target, lines, special_headers)
        if request.head_bytes > MAX_HEAD_BYTES:
            raise _head_too_large()
        self._in_body = True
        # Skip the version check for an ordinary request: HTTP/1.0 is kept alive only with a `Connection` header.
        if connection or not parser.should_keep_alive():
            request.is_http_10 = parser.get_http_version() != "1.1"
            request.keep_alive = parser.should_keep_alive() and not request.is_http_10
        self._listener.on_request_head(request)

    def on_message_complete(self) -> None:
        if not self._upgrade:
            self._in_body = False
            self.pending_bytes = 0
            body = b"".join(self._parts)
            self._parts.clear()
            self._listener.on_request_end(body)

    def _read_again_without_upgrade(self) -> None:
        """The parser skips the body of a request that offers an upgrade, as Java's do.

        The `Upgrade` header stays for the gateway. The parser ignores it unless `Connection` names it too.
        """
        method = self._parser.get_method()
        if method == b"CONNECT":
            raise ApiError(405, "This server is not a proxy.")
        self._special_headers.pop(b"proxy-connection", None)
        options = self._special_headers.get(b"connection", b"").lower().split(b",")
        self._special_headers[b"connection"] = b",".join(option for option in options if b"upgrade" not in option)
        lines = b"".join(
            b"%b: %b\r\n" % pair for pair in self._special_headers.items() if pair[0] in STRIPPED_REQUEST_HEADERS
        )
        version = self._parser.get_http_version().encode()
        self._upgrade = b"%b %b HTTP/%b\r\n%b%b\r\n" % (method, self._target, version, self._lines, lines)


def _head_too_large() -> ApiError:
    return ApiError(431, f"The request's URL and headers are over the limit of {MAX_HEAD_BYTES} bytes.")
