"""What the proxy and its peers say to each other.

Every ZMQ message has two frames, an address and a payload. On the way to the proxy the address names the
recipient, and on the way from it the sender. The empty address is the proxy's own.

An address names one connection and is never used again. So whatever was under way when a connection broke is
void on both sides, and nothing can arrive twice.
"""

from msgspec import Struct

PROXY = b""
MAX_MESSAGE_BYTES = 64 * 2**20


class _Message(Struct, array_like=True):
    pass


class Register(_Message, tag=1):
    """A connection's first message."""

    version: int
    generator: str | None = None  # its name; None for a frontend
    spawn_serial: int = 0  # Of two generators with one name, the higher gets the new work.


class Registered(_Message, tag=2):
    pass


class Directory(_Message, tag=3):
    """To frontends, before `Registered` and at every change: where each generator's name leads."""

    generators: dict[str, bytes]


class Gone(_Message, tag=4):
    """To generators about a frontend, and to frontends about a generator. Nothing more will come from it."""

    address: bytes


class Ping(_Message, tag=5):
    """Needs no answer: the proxy learns whether a peer is there from whether it can be sent."""


class Reset(_Message, tag=6):
    """The proxy does not know this connection, or no longer does."""

    reason: str


FromProxy = Registered | Directory | Gone | Ping | Reset
