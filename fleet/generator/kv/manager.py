"""The main loop's view of KV transfers: it turns their progress into scheduling, endings and metrics.

Decode dials once it has room for the sequence, and prefill computes nothing before that. A sequence stays
in the running set until its transfer ends, so the pages under way are bounded by the running memory.
"""

import logging
import threading
import time
from contextlib import closing
from functools import partial

from fleet.generator.call_queue import CallQueue
from fleet.generator.engine import Page
from fleet.generator.kv.endpoints import Endpoints, open_links
from fleet.generator.kv.identity import KvIdentity
from fleet.generator.kv.libraries import LIBRARIES
from fleet.generator.kv.messages import PeerFailed
from fleet.generator.kv.protocol import make_pull, receive_pages
from fleet.generator.kv.server import PullServer
from fleet.generator.kv.transfer_state import TransferState
from fleet.generator.kv.transport import connect
from fleet.generator.scheduling.scheduler import Scheduler
from fleet.generator.scheduling.sequence import Sequence
from ipc import metrics
from ipc.counters import Counters
from ipc.generation.messages import End, Transfer
from ipc.rundir import RunDir
from ipc.settings.generator import KvTransferSettings

# Prefill waits this many times `kv_transfer.timeout` for decode to dial, since decode may only be queueing.
_PULL_WAIT_TIMEOUTS = 10
log = logging.getLogger(__name__)


class TransferManager:
    """This generator's transfers. Only the main loop calls it; their threads post their progress there."""

    def __init__(
        self,
        scheduler: Scheduler,
        main_loop: CallQueue,
        identity: KvIdentity,
        settings: KvTransferSettings,
        run_dir: RunDir,
        counters: Counters,
        page_device: str = "",
    ) -> None:
        self._scheduler = scheduler
        self._main_loop = main_loop
        self._identity = identity
        self._settings = settings
        links = open_links(settings, identity.page_bytes, page_device) if identity.transport in LIBRARIES else None
        self._endpoints = Endpoints(settings, run_dir, links)
        self._counters = counters
        self._server: PullServer | None = None
        self._states: dict[Sequence, TransferState] = {}
        self._awaiting_pull: dict[TransferState, float] = {}  # with their deadlines, the earliest first
        self._ended: list[Sequence] = []
        counters.add(metrics.KV_TRANSFER_BYTES, settings.transport, amount=0)

    def listen(self, name: str, slot: int) -> None:
        self._server = PullServer(
            self._endpoints.listen(name, slot),
            self._identity,
            self._settings.timeout,
            lambda state, cached_tokens: self._main_loop.post(self._on_pull, state, cached_tokens),
            lambda state, error: self._main_loop.post(self._on_end, state, error),
        )

    def add(self, sequence: Sequence, transfer: Transfer, now: float) -> None:
        state = self._states[sequence] = TransferState(sequence, transfer)
        if transfer.leg == "decode":
            sequence.start_fetch = partial(self._start_fetch, state)
            self._scheduler.add(sequence)
        elif self._server is None:
            self._end(state, End.FAILED, "This is not a prefill generator.")
        elif len(self._awaiting_pull) >= self._scheduler.limits.queued_sequences:
            self._end(state, End.BUSY, "The generator's queue is full.")
        elif not self._server.offer(state):
            self._end(state, End.REJECTED, "The transfer id is in use.")
        else:
            self._awaiting_pull[state] = now + _PULL_WAIT_TIMEOUTS * self._settings.timeout

    def remove(self, sequence: Sequence) -> None:
        if state := self._states.get(sequence):
            self._release(state, "cancelled")

    def take_ended(self, now: float) -> list[Sequence]:
        """Fails the transfers that nobody pulled in time. Returns the sequences that transfers have ended."""
        while self._awaiting_pull and next(iter(self._awaiting_pull.values())) <= now:
            self._on_end(next(iter(self._awaiting_pull)), PeerFailed("it never asked for the KV"))
        ended = self._ended
        self._ended = []
        return ended

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._endpoints.close()

    def _on_pull(self, state: TransferState, cached_tokens: int) -> None:
        self._awaiting_pull.pop(state, None)
        if state.cancelled or cached_tokens == state.length:
            return

        def send_page(start: int, page: Page) -> None:
            if start >= cached_tokens:
                state.pages.put(page)

        del state.sequence.tokens[state.length :]
        state.sequence.send_page = send_page
        self._scheduler.add(state.sequence)

    def _start_fetch(self, state: TransferState, cached_tokens: int) -> None:
        threading.Thread(target=self._fetch, args=(state, cached_tokens), name="kv-fetch", daemon=True).start()

    def _fetch(self, state: TransferState, cached_tokens: int) -> None:
        """Runs in the transfer's thread."""
        transfer = state.transfer
        try:
            transport = self._endpoints.transport_to(transfer.peer, transfer.peer_endpoint)
            with closing(connect(transport, self._settings.timeout)) as connection:
                state.attach(connection)
                pull = make_pull(self._identity, state.key, state.tokens_hash, cached_tokens, state.length)
                receive_pages(
                    connection, transport, pull, lambda page: self._main_loop.post(self._on_page, state, page)
                )
        except Exception as error:
            self._main_loop.post(self._on_end, state, error)
        else:
            self._main_loop.post(self._on_end, state, None)

    def _on_page(self, state: TransferState, page: Page) -> None:
        state.first_page_at = state.first_page_at or time.monotonic()
        self._counters.add(metrics.KV_TRANSFER_BYTES, self._transport_name(state), amount=page.size)
        self._scheduler.deliver(state.sequence, page)

    def _on_end(self, state: TransferState, error: Exception | None) -> None:
        if state.cancelled:
            return
        transfer = state.transfer
        if error is None and transfer.leg == "decode":
            self._release(state, "ok")
            state.sequence.fetching = False
        elif error is None:
            self._end(state, End.STOP, "")
        else:
            other = "prefill" if transfer.leg == "decode" else "decode"
            peer_failed = isinstance(error, PeerFailed)
            side = f"{other} side ({transfer.peer})" if peer_failed else f"{transfer.leg} side"
            message = f"The KV transfer failed on the {side}: {error}."
            # Log a peer's failure as info. Most often the client hung up, and the peer got the cancel first.
            log.log(logging.INFO if peer_failed else logging.ERROR, "transfer %d: %s", transfer.id, message)
            self._end(state, End.PEER_FAILED if peer_failed else End.FAILED, message)

    def _end(self, state: TransferState, end: End, error: str) -> None:
        self._release(state, "failed")
        state.sequence.stream.finish(end, error)
        self._ended.append(state.sequence)

    def _release(self, state: TransferState, outcome: str) -> None:
        """Frees a transfer, however it ended. Only the decode side adds to the metrics, so it is counted once."""
        del self._states[state.sequence]
        self._awaiting_pull.pop(state, None)
        if self._server:
            self._server.withdraw(state)
        state.cancel()
        if state.transfer.leg == "decode":
            transport = self._transport_name(state)
            self._counters.add(metrics.KV_TRANSFERS, transport, outcome)
            if outcome == "ok" and state.first_page_at:
                self._counters.observe(metrics.KV_TRANSFER_SECONDS, time.monotonic() - state.first_page_at, transport)

    def _transport_name(self, state: TransferState) -> str:
        return self._endpoints.transport_name(state.transfer.peer_endpoint)
