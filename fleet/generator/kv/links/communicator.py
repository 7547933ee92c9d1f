"""What a link needs from a library."""

from typing import Any, Protocol

from fleet.generator.kv.connection import KvConnection


class Communicator(Protocol):
    """One side of a pair. A `send` goes with the other side's `receive`, and both use the start of the buffer.

    One thread makes every call but `abort`. After any error the communicator is only closed.
    """

    def connect(self) -> None: ...

    def send(self, size: int) -> None: ...

    def receive(self, size: int) -> None: ...

    def abort(self) -> None:
        """Called from another thread once the link is down. It ends a call that would not notice that by itself."""

    def close(self) -> None: ...


class Library(Protocol):
    """Constructed once in a process, from the `address` to listen on and whether the pages are `on_cuda`."""

    def communicator(self, connection: KvConnection, buffer: Any, sends: bool) -> Communicator:
        """`buffer` is a torch tensor of bytes."""
