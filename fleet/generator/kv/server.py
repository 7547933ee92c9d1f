"""The prefill side's listeners. They match each pull with its request, which may come earlier or later."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.identity import KvIdentity
from fleet.generator.kv.messages import PeerFailed, Pull, PullRefused
from fleet.generator.kv.protocol import PageSender, refusal_reason
from fleet.generator.kv.transfer_state import TransferState
from fleet.generator.kv.transport import KvTransport

_MAX_CONNECTIONS = 1024
_HANDSHAKE_SECONDS = 10
_ACCEPT_PAUSE_SECONDS = 0.1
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
        self._listeners = listeners
        self._identity = identity
        self._timeout = timeout
        self._on_pull = on_pull
        self._on_end = on_end
        self._offers: dict[tuple[int, int], TransferState] = {}
        self._offered = threading.Condition()  # Guards every use of `_offers`.
        self._free_connections = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        self._closed = False
        for listener, transport in listeners.items():
            threading.Thread(target=self._accept, args=(listener, transport), name="kv-accept", daemon=True).start()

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
        self._closed = True
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket, transport: KvTransport) -> None:
        with listener:
            while not self._closed and self._free_connections.acquire():
                try:
                    sock, _ = listener.accept()
                except OSError:  # The listener was closed, or descriptors ran out.
                    self._free_connections.release()
                    time.sleep(_ACCEPT_PAUSE_SECONDS)
                else:
                    threading.Thread(target=self._serve, args=(sock, transport), name="kv-send", daemon=True).start()

    def _serve(self, sock: socket.socket, transport: KvTransport) -> None:
        with closing(KvConnection(sock, self._timeout)) as connection:
            try:
                sock.settimeout(min(self._timeout, _HANDSHAKE_SECONDS))
                transport.authenticate(connection, dialled=False)
                pull = connection.receive(Pull)
                sock.settimeout(self._timeout)
                sender = PageSender(connection, transport, pull)
                state = sender.wait_for(partial(self._claim, pull.transfer), self._timeout)
            except TimeoutError:
                _refuse(connection, "it never got that request")
            except PeerFailed as error:
                log.debug("dropped a KV connection: %s", error)
            else:
                self._on_end(state, self._send(connection, sender, pull, state))
            finally:
                self._free_connections.release()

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
