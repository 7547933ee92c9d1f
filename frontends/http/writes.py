"""Makes the small writes of one event-loop turn together, at its end.

A write to a socket runs much of the kernel's TCP stack, which pushes the interpreter out of the processor's caches.
Kept apart, both run faster. Writes to one connection also leave in one packet.
"""

import asyncio

SMALL_BYTES = 16384
_MAX_CONNECTIONS = 64  # More would gain little, and hold the first of them up.


class WriteBatch:
    __slots__ = ("_pending",)

    def __init__(self) -> None:
        self._pending: dict[asyncio.WriteTransport, bytes] = {}

    def write(self, transport: asyncio.WriteTransport, data: bytes) -> None:
        """The data is dropped if the transport is closing by the time that it is sent."""
        pending = self._pending
        if not pending:
            asyncio.get_running_loop().call_soon(self.flush)
        elif transport in pending:
            data = pending[transport] + data
        pending[transport] = data
        if len(data) > SMALL_BYTES or len(pending) >= _MAX_CONNECTIONS:
            self.flush()

    def flush(self) -> None:
        """Call it before writing to a transport directly, and before closing one that has been written to."""
        pending = self._pending
        for transport in tuple(pending):
            if (data := pending.pop(transport, None)) and not transport.is_closing():
                transport.write(data)
