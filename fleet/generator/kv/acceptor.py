"""Accepts connections, and serves each in a thread of its own."""

import socket
import threading
import time
from collections.abc import Callable

_MAX_CONNECTIONS = 1024
_ACCEPT_PAUSE_SECONDS = 0.1


class Acceptor:
    """Owns the listener. At `_MAX_CONNECTIONS`, further peers wait in its backlog."""

    def __init__(self, listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self._listener = listener
        self._serve = serve
        self._free_connections = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        self._closed = False
        threading.Thread(target=self._accept, name="kv-accept", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener:
            while self._free_connections.acquire():
                try:
                    sock, _ = self._listener.accept()
                except OSError:  # The listener was closed, or descriptors ran out.
                    if self._closed:
                        return
                    self._free_connections.release()
                    time.sleep(_ACCEPT_PAUSE_SECONDS)
                else:
                    threading.Thread(target=self._run, args=(sock,), name="kv-serve", daemon=True).start()

    def _run(self, sock: socket.socket) -> None:
        try:
            self._serve(sock)
        finally:
            self._free_connections.release()
