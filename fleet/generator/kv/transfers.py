"""The main loop's view of KV transfers: it turns their progress into scheduling, endings and metrics.

Decode dials once it has room for the sequence, and prefill computes nothing before that. A sequence stays
in the running set until its transfer ends, so the pages under way are bounded by the running memory.
"""

import logging
import threading
import time
from contextlib import closing
from functools import partial

from fleet.generator.engine import KvBytes, Page
from fleet.generator.kv import endpoints
from fleet.generator.kv.connection import Connection
from fleet.generator.kv.handoff import Handoff
from fleet.generator.kv.identity import Identity
from fleet.generator.kv.messages import PeerFailed
from fleet.generator.kv.path import make_pull, receive_pages
from fleet.generator.kv.server import PullServer
from fleet.generator.mailbox import Mailbox
from fleet.generator.scheduling.scheduler import Scheduler
from fleet.generator.scheduling.sequence import Sequence
from ipc import metrics
from ipc.counters import Counters
from ipc.generation.messages import End, Transfer
from ipc.rundir import RunDir
from ipc.settings.generator import KvTransferSettings

# In timeouts: how long prefill waits for a decode side that has not dialled, and may only be queueing.
_PATIENCE = 10
log = logging.getLogger(__name__)


class Transfers:
    def __init__(
        self,
        scheduler: Scheduler,
        mailbox: Mailbox,
        identity: Identity,
        settings: KvTransferSettings,
        run_dir: RunDir,
        counters: Counters,
    ) -> None:
        self._scheduler = scheduler
        self._mailbox = mailbox
        self._identity = identity
        self._settings = settings
        self._run_dir = run_dir
        self._counters = counters
        self._server: PullServer | None = None
        self._handoffs: dict[Sequence, Handoff] = {}
        self._unclaimed: dict[Handoff, float] = {}  # with their deadlines, the earliest first
        self._ended: list[Sequence] = []
        counters.add(metrics.KV_TRANSFER_BYTES, settings.transport, amount=0)

    def listen(self, name: str, slot: int) -> None:
        self._server = PullServer(
            endpoints.listen(self._settings, self._run_dir, name, slot),
            self._identity,
            self._settings.timeout,
            lambda handoff, held: self._mailbox.post(self._on_pull, handoff, held),
            lambda handoff, error: self._mailbox.post(self._on_end, handoff, error),
        )

    def add(self, sequence: Sequence, transfer: Transfer, now: float) -> None:
        handoff = self._handoffs[sequence] = Handoff(sequence, transfer)
        if transfer.leg == "decode":
            sequence.start_fetch = partial(self._start_fetch, handoff)
            self._scheduler.add(sequence)
        elif self._server is None:
            self._end(handoff, End.FAILED, "This is not a prefill generator.")
        elif len(self._unclaimed) >= self._scheduler.bounds.queued_sequences:
            self._end(handoff, End.BUSY, "The generator's queue is full.")
        elif not self._server.offer(handoff):
            self._end(handoff, End.REJECTED, "The transfer id is in use.")
        else:
            self._unclaimed[handoff] = now + _PATIENCE * self._settings.timeout

    def remove(self, sequence: Sequence) -> None:
        if handoff := self._handoffs.get(sequence):
            self._release(handoff, "cancelled")

    def take_ended(self, now: float) -> list[Sequence]:
        """The sequences whose streams a transfer has ended, those that ran out of time by `now` included."""
        while self._unclaimed and next(iter(self._unclaimed.values())) <= now:
            self._on_end(next(iter(self._unclaimed)), PeerFailed("it never asked for the KV"))
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _on_pull(self, handoff: Handoff, held: int) -> None:
        self._unclaimed.pop(handoff, None)
        if handoff.cancelled or held == handoff.length:
            return

        def send_page(start: int, page: Page) -> None:
            if start >= held:
                handoff.pages.put(page)

        del handoff.sequence.tokens[handoff.length :]
        handoff.sequence.send_page = send_page
        self._scheduler.add(handoff.sequence)

    def _start_fetch(self, handoff: Handoff, held: int) -> None:
        threading.Thread(target=self._fetch, args=(handoff, held), name="kv-fetch", daemon=True).start()

    def _fetch(self, handoff: Handoff, held: int) -> None:
        """Runs in the transfer's thread."""
        transfer, timeout = handoff.transfer, self._settings.timeout
        try:
            transport = endpoints.transport_to(self._settings, self._run_dir, transfer.peer, transfer.peer_endpoint)
            try:
                sock = transport.dial(timeout)
            except OSError as error:
                raise PeerFailed(f"it cannot be reached: {error.strerror or error}") from None
            with closing(Connection(sock, timeout)) as connection:
                handoff.attach(connection)
                transport.authenticate(connection, dialled=True)
                pull = make_pull(self._identity, handoff.key, handoff.tokens_hash, held, handoff.length)
                receive_pages(
                    connection, transport, pull, lambda data: self._mailbox.post(self._on_page, handoff, data)
                )
        except Exception as error:
            self._mailbox.post(self._on_end, handoff, error)
        else:
            self._mailbox.post(self._on_end, handoff, None)

    def _on_page(self, handoff: Handoff, data: KvBytes) -> None:
        handoff.first_page_at = handoff.first_page_at or time.monotonic()
        self._counters.add(metrics.KV_TRANSFER_BYTES, self._transport_name(handoff), amount=data.size)
        self._scheduler.deliver(handoff.sequence, Page(data))

    def _on_end(self, handoff: Handoff, error: Exception | None) -> None:
        if handoff.cancelled:
            return
        transfer = handoff.transfer
        if error is None and transfer.leg == "decode":
            self._release(handoff, "ok")
            handoff.sequence.fetching = False
        elif error is None:
            self._end(handoff, End.STOP, "")
        else:
            other = "prefill" if transfer.leg == "decode" else "decode"
            peer_failed = isinstance(error, PeerFailed)
            side = f"{other} side ({transfer.peer})" if peer_failed else f"{transfer.leg} side"
            message = f"The KV transfer failed on the {side}: {error}."
            # A peer that leaves is most often a client that hung up, whose cancel is still on its way here.
            log.log(logging.INFO if peer_failed else logging.ERROR, "transfer %d: %s", transfer.id, message)
            self._end(handoff, End.PEER_FAILED if peer_failed else End.FAILED, message)

    def _end(self, handoff: Handoff, end: End, error: str) -> None:
        self._release(handoff, "failed")
        handoff.sequence.stream.finish(end, error)
        self._ended.append(handoff.sequence)

    def _release(self, handoff: Handoff, outcome: str) -> None:
        """Every transfer leaves by this way. Only the decode side counts it, so that it counts once."""
        del self._handoffs[handoff.sequence]
        self._unclaimed.pop(handoff, None)
        if self._server:
            self._server.withdraw(handoff)
        handoff.cancel()
        if handoff.transfer.leg == "decode":
            transport = self._transport_name(handoff)
            self._counters.add(metrics.KV_TRANSFERS, transport, outcome)
            if outcome == "ok" and handoff.first_page_at:
                self._counters.observe(metrics.KV_TRANSFER_SECONDS, time.monotonic() - handoff.first_page_at, transport)

    def _transport_name(self, handoff: Handoff) -> str:
        return endpoints.transport_name(self._settings, handoff.transfer.peer_endpoint)
