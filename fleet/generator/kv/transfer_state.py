"""One side of one transfer, as the main loop and the transfer's thread share it."""

import threading
from array import array
from queue import SimpleQueue

from xxhash import xxh3_64_intdigest

from fleet.generator.engine import Page
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.messages import PeerFailed
from fleet.generator.scheduling.sequence import Sequence
from ipc.generation.messages import Transfer


class TransferState:
    """What the transfer moves, and the means to cancel it."""

    def __init__(self, sequence: Sequence, transfer: Transfer) -> None:
        self.sequence = sequence
        self.transfer = transfer
        self.key = (transfer.id, transfer.part)
        # Decode computes the last token itself, as it needs the logits.
        self.length = len(sequence.tokens) - 1
        self.tokens_hash = xxh3_64_intdigest(array("q", sequence.tokens).tobytes())
        self.pages: SimpleQueue[Page] = SimpleQueue()  # on the prefill side
        self.first_page_at: float | None = None  # on the decode side
        self.cancelled = False
        self._connection: KvConnection | None = None
        self._lock = threading.Lock()

    def attach(self, connection: KvConnection) -> None:
        with self._lock:
            if self.cancelled:
                raise PeerFailed("the transfer was cancelled")
            self._connection = connection

    def cancel(self) -> None:
        """Aborts the connection, which wakes the transfer's thread. That thread frees what the transfer holds."""
        with self._lock:
            self.cancelled = True
            if self._connection:
                self._connection.abort()
