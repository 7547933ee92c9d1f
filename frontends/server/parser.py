"""Turns the bytes of a client's connection into requests.

A client sends the same head again and again, with another `Content-Length`. The parser makes a call for
each header, so a head that repeats the last one byte for byte, but for those digits, is not parsed again.
"""

import re
from typing import Protocol

import httptools

from frontends.api.errors import ApiError
from frontends.http.headers import CONVERSATION_IDS, STRIPPED_REQUEST_HEADERS, without_named
from frontends.server.request import RequestHead

MAX_HEAD_BYTES = 2**16
_SPECIAL_HEADERS = STRIPPED_REQUEST_HEADERS | {*CONVERSATION_IDS, b"content-encoding"}
_CONVERSATION_IDS = frozenset(CONVERSATION_IDS)
_MAX_REMEMBERED_BYTES = 2048  # An idle connection keeps this much.
_MAX_LENGTH_DIGITS = 15
_find_length = re.compile(rb"\r\ncontent-length: (\d+)\r\n", re.IGNORECASE).search


class RequestListener(Protocol):
    def on_request_head(self, head: RequestHead, length: int) -> None:
        """`length` is 0 for a chunked body."""

    def on_request_body(self, data: bytes) -> None:
        """Called once for each read, however many chunks the read holds."""

    def on_request_end(self, data: bytes) -> None:
        """`data` is the last part of the body, or all of it."""


class RequestParser:
    __slots__ = (
        "on_body",
        "in_head",
        "_is_idle",
        "_pending_bytes",
        "_parts",
        "_listener",
        "_parser",
        "_target",
        "_lines",
        "_special_headers",
        "_upgrade",
        "_first_read",
        "_last",
        "_missing_bytes",
    )

    def __init__(self, listener: RequestListener) -> None:
        self.in_head = False
        self._is_idle = True  # The next byte begins a request.
        self._pending_bytes = 0  # of the reads that have held nothing but a part of a head, or of trailers
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._listener = listener
        self._parser = httptools.HttpRequestParser(self)
        self._upgrade = b""
        self._first_read = b""  # the read in hand, if it begins with the head that is being parsed
        self._last: tuple[bytes, bytes, RequestHead] | None = None  # the bytes before and after the length's digits
        self._missing_bytes = 0  # of the body that follows a repeated head

    def feed(self, data: bytes) -> None:
        """Raises `ApiError`, after which the connection's bytes can no longer be trusted."""
        if self._is_idle and self._last:
            before, after, head = self._last
            start = len(before)
            end = data.find(after, start, start + _MAX_LENGTH_DIGITS + len(after))
            if end > start and data.startswith(before) and (digits := data[start:end]).isdigit():
                length = int(digits)
                self._listener.on_request_head(head, length)
                data = data[end + len(after) :]
                if len(data) == length:
                    self._listener.on_request_end(data)
                    return
                self._missing_bytes = length
                data = self._take_body(data)
        elif self._missing_bytes:
            data = self._take_body(data)
        if data:
            self._parse(data)

    def close(self) -> None:
        del self._parser, self._listener  # Breaks the reference cycles.

    def _take_body(self, data: bytes) -> bytes:
        """Returns what follows the body."""
        missing = self._missing_bytes
        self._is_idle = len(data) >= missing
        if self._is_idle:
            self._missing_bytes = 0
            self._listener.on_request_end(data[:missing])
        elif data:
            self._missing_bytes -= len(data)
            self._listener.on_request_body(data)
        return data[missing:]

    def _parse(self, data: bytes) -> None:
        if self._is_idle:
            self._first_read = data
        else:
            self._pending_bytes += len(data)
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
        finally:
            self._first_read = b""
        if self._parts:
            self._listener.on_request_body(self._take_parts())
        elif self._pending_bytes > MAX_HEAD_BYTES:
            raise _head_too_large()

    def _take_parts(self) -> bytes:
        self._pending_bytes = 0
        body = b"".join(self._parts)
        self._parts.clear()
        return body

    # The callbacks of httptools.

    def on_message_begin(self) -> None:
        self._target = b""
        self._lines = b""
        self._special_headers: dict[bytes, bytes] = {}
        self.in_head = True
        self._is_idle = False

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.in_head:  # a trailer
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
        self._pending_bytes = 0
        first_read = self._first_read
        self._first_read = b""
        if self._parser.should_upgrade():
            self._read_again_without_upgrade()
            return
        length = int(self._special_headers.pop(b"content-length", 0))
        head = self._head()
        del self._target, self._lines, self._special_headers
        if head.size > MAX_HEAD_BYTES:
            raise _head_too_large()
        if not head.keep_alive:  # Nothing may follow it.
            self._last = None
        elif length:
            self._remember(first_read, head, length)
        self._listener.on_request_head(head, length)

    def on_message_complete(self) -> None:
        if not self._upgrade:
            self._is_idle = True
            self._listener.on_request_end(self._take_parts())

    def _head(self) -> RequestHead:
        parser = self._parser
        target = self._target
        lines = self._lines
        headers = self._special_headers
        size = len(target) + len(lines) + sum(map(len, headers.values()))
        if not target.startswith(b"/") and b"://" in target:  # the absolute form that a client sends to a proxy
            target = b"/" + target.partition(b"://")[2].partition(b"/")[2]
        path, mark, query = target.partition(b"?")
        head = RequestHead(
            parser.get_method(), path, mark + query, lines, headers, size, headers.get(b"x-request-id", b"")
        )
        # Skip the version check for an ordinary request: HTTP/1.0 is kept alive only with a `Connection` header.
        if (connection := headers.get(b"connection", b"")) or not parser.should_keep_alive():
            head.lines = without_named(lines, connection)
            head.is_http_10 = parser.get_http_version() != "1.1"
            head.keep_alive = parser.should_keep_alive() and not head.is_http_10
        if not _CONVERSATION_IDS.isdisjoint(headers):
            names = (headers.get(name, b"").strip() for name in CONVERSATION_IDS)
            head.conversation = next((name.decode("latin-1") for name in names if name), None)
        if b"content-encoding" in headers:
            head.is_compressed = headers[b"content-encoding"].strip().lower() != b"identity"
        head.expects_continue = b"expect" in headers and not head.is_http_10
        return head

    def _remember(self, read: bytes, head: RequestHead, length: int) -> None:
        raw, blank_line, _ = read[:_MAX_REMEMBERED_BYTES].partition(b"\r\n\r\n")
        raw += blank_line
        match = _find_length(raw) if blank_line else None
        # With any other line end, the head that httptools has read could end before that blank line.
        if match and match[1] == b"%d" % length and raw.count(b"\r") == raw.count(b"\n") == raw.count(b"\r\n"):
            self._last = raw[: match.start(1)], raw[match.end(1) :], head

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
