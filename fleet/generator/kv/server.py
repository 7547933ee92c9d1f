"""The prefill side's listeners. They match each pull with its request, which may come earlier or later."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from fleet.generator.kv.acceptor import Acceptor
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.identity import KvIdentity
from fleet.generator.kv.messages import PeerFailed, Pull, PullRefused
from fleet.generator.kv.protocol import PageSender, refusal_reason
from fleet.generator.kv.transfer_state import TransferState
from fleet.generator.kv.transport import KvTransport, accept

log = logging.getLogger(__name__)


class PullServer:
    """Serves each pull in a thread of its own, which calls `on_pull` and `on_end`."""

    def __init__(
        self,
        listeners: dict[socket.socket, KvTransport],
        identity: KvIdentity,
        timeout: float,
        on_pull: Callable[[TransferState, int], None],
        on_end: Callable[[TransferState, Exception | None], None],
    ) -> None:
        self._identity = identity
        self._timeout = timeout
        self._on_pull = on_pull
        self._on_end = on_end
        self._offers: dict[tuple[int, int], TransferState] = {}
        self._offered = threading.Condition()  # Guards every use of `_offers`.
        self._acceptors = [
            Acceptor(listener, partial(self._serve, transport)) for listener, transport in listeners.items()
        ]

    def offer(self, state: TransferState) -> bool:
        """Makes the transfer available to a pull. Returns False if another one has the same key."""
        with self._offered:
            self._offered.notify_all()
            return self._offers.setdefault(state.key, state) is state

    def withdraw(self, state: TransferState) -> None:
        with self._offered:
            if self._offers.get(state.key) is state:
                del self._offers[state.key]

    def close(self) -> None:
        for acceptor in self._acceptors:
            acceptor.close()

    def _serve(self, transport: KvTransport, sock: socket.socket) -> None:
        try:
            with closing(accept(transport, sock, self._timeout)) as connection:
                pull = connection.receive(Pull)
                sender = PageSender(connection, transport, pull)
                try:
                    state = sender.wait_for(partial(self._claim, pull.transfer), self._timeout)
                except TimeoutError:
                    _refuse(connection, "it never got that request")
                else:
                    self._on_end(state, self._send(connection, sender, pull, state))
        except PeerFailed as error:
            log.debug("dropped a KV connection: %s", error)

    def _claim(self, key: tuple[int, int], timeout: float) -> TransferState | None:
        with self._offered:
            self._offered.wait_for(lambda: key in self._offers, timeout)
            return self._offers.pop(key, None)

    def _send(self, connection: KvConnection, sender: PageSender, pull: Pull, state: TransferState) -> Exception | None:
        try:
            state.attach(connection)
            if reason := refusal_reason(pull, self._identity, state.tokens_hash, state.length):
                raise ValueError(reason)
            self._on_pull(state, pull.start)
            sender.send_pages(state.pages)
        except PeerFailed as error:
            return error
        except Exception as error:
            _refuse(connection, str(error))
            return error
        return None


def _refuse(connection: KvConnection, reason: str) -> None:
    with suppress(PeerFailed):
        connection.send(PullRefused(reason))
