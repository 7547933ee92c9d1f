"""Clients on blocking sockets. They send bytes that were made beforehand, so they take little of the CPU."""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.json import encode

from tests.benchmarks.memory.upstream import Script

CUT = 0  # stands for the status of a reply that did not come, or that ended early
OVERLOADED = 503
_TIMEOUT_SECONDS = 120
_KEPT_BYTES = 2048
_PROBE = Script(stream=True, gap=0.002, event_bytes=5, size=2**40)


class Call(NamedTuple):
    path: str
    body: bytes = b""
    script: Script = Script()
    method: str = "POST"
    content_type: str = "application/json"
    is_chunked: bool = False  # `body` has its framing already.
    read_after: float = 0  # seconds for which the client leaves the reply unread


class Result(NamedTuple):
    status: int
    start: bytes
    size: int


def _connect(port: int) -> socket.socket:
    return socket.create_connection(("127.0.0.1", port), _TIMEOUT_SECONDS)


def _request(connection: socket.socket, call: Call) -> http.client.HTTPResponse:
    framing = "transfer-encoding: chunked" if call.is_chunked else f"content-length: {len(call.body)}"
    lines = [f"{call.method} {call.path} HTTP/1.1", "host: localhost", f"content-type: {call.content_type}", framing]
    with contextlib.suppress(ConnectionError):  # A refusal may come before the body has been sent.
        connection.sendall("\r\n".join([*lines, f"x-script: {encode(call.script).decode()}", "", ""]).encode())
        connection.sendall(call.body)
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def send(port: int, call: Call) -> Result:
    """A stream that ends in an error event counts as that error."""
    try:
        with _connect(port) as connection, _request(connection, call) as reply:
            time.sleep(call.read_after)
            start = end = reply.read(_KEPT_BYTES)
            size = len(start)
            while data := reply.read(2**18):
                size += len(data)
                end = end[-_KEPT_BYTES:] + data[-_KEPT_BYTES:]
    except (OSError, http.client.HTTPException) as error:
        return Result(CUT, repr(error).encode(), 0)
    if reply.length:
        return Result(CUT, start, size)
    if reply.status == 200 and b'"error":{' in end:
        return Result(OVERLOADED if b"memory" in end else CUT, end[-300:], size)
    return Result(reply.status, start, size)


class Probe:
    """Another client's stream, which has an event every 2 ms."""

    def __init__(self) -> None:
        self.longest_gap = 0.0
        self._is_over = False

    @contextlib.contextmanager
    def running(self, port: int, body: bytes) -> Iterator[None]:
        with _connect(port) as connection, _request(connection, Call("/v1/chat/completions", body, _PROBE)) as reply:
            assert reply.status == 200, reply.read()
            reader = threading.Thread(target=self._read, args=(connection,))
            reader.start()
            try:
                yield
            finally:
                self._is_over = True
                reader.join()

    def _read(self, connection: socket.socket) -> None:
        heard_at = time.monotonic()
        while not self._is_over:
            if not connection.recv(2**16):
                self.longest_gap = float("inf")
                return
            now = time.monotonic()
            self.longest_gap = max(self.longest_gap, now - heard_at)
            heard_at = now
