"""What a transport provides: a trusted connection, and a way for bytes to reach a slot.

KvIdentity, ordering, back-pressure, deadlines and the wait for a page's write all live above it, in `protocol`.
"""

import socket
from typing import Protocol

from fleet.generator.engine import KvBytes
from fleet.generator.kv.connection import KvConnection


class SlotBuffer(Protocol):
    """One side's view of one transfer's slots. A `write` goes with the `read` of the same slot and size."""

    def write(self, slot: int, data: KvBytes, announcement: bytes) -> None:
        """Fills the slot and sends `announcement`. A peer that has read the announcement can `read` the slot."""

    def read(self, slot: int, into: KvBytes) -> None: ...

    def close(self) -> None: ...


class KvTransport(Protocol):
    """A way to move pages. Prefill listens and writes; decode dials and reads."""

    name: str

    def listen(self) -> socket.socket: ...

    def dial(self, timeout: float) -> socket.socket: ...

    def authenticate(self, connection: KvConnection, dialled: bool) -> None: ...

    def open_reader(self, connection: KvConnection, slots: int, slot_bytes: int) -> SlotBuffer: ...

    def open_writer(self, connection: KvConnection, slots: int, slot_bytes: int) -> SlotBuffer: ...
