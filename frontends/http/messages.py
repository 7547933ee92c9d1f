"""The two ends of a reply that travels by callbacks.

Headers are raw lines (`name: value\\r\\n`, names in lower case), because the relay never needs them parsed.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Protocol

JSON_HEADERS = b"content-type: application/json\r\n"
SSE_HEADERS = b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n"
# Tells nginx and its like to pass each event on at once.
UNBUFFERED_HEADER = b"x-accel-buffering: no\r\n"
# After a read this large the event loop would go on reading, up to 8 MB, before it serves anyone else.
FULL_READ_BYTES = 250_000


class WholeReply(NamedTuple):
    status: int
    headers: bytes
    body: bytes


class Sink(Protocol):
    """Where a reply goes: one `reply`, or else `start`, any number of `write`, and `end` or `abort`."""

    def reply(self, status: int, headers: bytes, body: bytes) -> None: ...

    def start(self, status: int, headers: bytes, length: int | None) -> None: ...

    def write(self, data: bytes) -> None:
        """The head may wait for the first `write`, which may be empty."""

    def end(self) -> None: ...

    def abort(self) -> None:
        """Ends a reply so that its reader cannot take it as whole."""


# Takes the client's side, to hold it back while the worker is not reading. Returns what sends its bytes on.
ConnectTunnel = Callable[[asyncio.ReadTransport], Callable[[bytes], None]]


class UpgradableSink(Sink, Protocol):
    def upgrade(self, headers: bytes, connect: ConnectTunnel) -> None:
        """Like `start` with the status 101. From here on the connection carries another protocol, both ways."""


class Producer(Protocol):
    """What makes a reply. `pause` and `resume` carry back-pressure, and `cancel` is harmless after the end."""

    def cancel(self) -> None: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...
