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
    """The proxy's answer to `Register`."""


class Directory(_Message, tag=3):
    """Each generator's address, by name. Frontends get it before `Registered`, and again at every change."""

    generators: dict[str, bytes]


class Gone(_Message, tag=4):
    """A peer has disconnected. Generators get it about frontends, and frontends about generators."""

    address: bytes


class Ping(_Message, tag=5):
    """Checks that a peer is connected. It needs no answer, since sending to a closed connection fails."""


class Reset(_Message, tag=6):
    """The proxy does not know this connection, or no longer does."""

    reason: str


FromProxy = Registered | Directory | Gone | Ping | Reset
