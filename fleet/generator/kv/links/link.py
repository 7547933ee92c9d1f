"""The two ends of a link. Each has one thread that calls the library, and one that waits for the link to go down.

Only one page is under way at a time, and prefill sends it only when decode asks. So sends and receives always
pair up, as NCCL requires, and a transfer that is cancelled leaves nothing behind in the communicator.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from coordinator.net.keepalive import keep_alive
from fleet.generator.engine import Page
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.links.communicator import Communicator
from fleet.generator.kv.messages import Fetch, FetchReply, PeerFailed

# How soon a transfer that waits for a page notices that it, or the link, is over.
_POLL_SECONDS = 0.1
log = logging.getLogger(__name__)


class Staging(Protocol):
    """`staging.StagingBuffer`, which imports torch."""

    def put(self, data: Any) -> None: ...

    def take(self, size: int) -> Page: ...


# Takes the link's connection, and whether this side sends.
OpenCommunicator = Callable[[KvConnection, bool], tuple[Communicator, Staging]]


class _Link:
    sends: bool

    def __init__(self, open_communicator: OpenCommunicator) -> None:
        self.failure = ""  # why the link is down
        self._open_communicator = open_communicator
        self._connection: KvConnection | None = None
        self._communicator: Communicator | None = None

    def run(self, connect: Callable[[], KvConnection]) -> None:
        """Serves until the link is down, and frees all that it holds."""
        try:
            connection = self._connection = connect()
        except PeerFailed as error:
            self.drop(str(error))
            return
        watcher = threading.Thread(target=self._watch, args=(connection,), name="kv-link-watch", daemon=True)
        watcher.start()
        try:
            keep_alive(connection.socket, idle=10, interval=5, timeout=60)
            self._communicator, staging = self._open_communicator(connection, self.sends)
            self._communicator.connect()
            while not self.failure:
                self._move_page(connection, self._communicator, staging)
        except PeerFailed as error:
            self.drop(str(error))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            log.log(logging.INFO if connection.hung_up() else logging.WARNING, "a KV link failed: %s", cause)
            self.drop("the link to it failed")
        connection.abort()
        watcher.join()
        if self._communicator:
            self._communicator.close()
        connection.close()

    def drop(self, reason: str) -> None:
        """Takes the link down, from any thread."""
        self.failure = self.failure or reason
        if self._connection:
            self._connection.abort()

    def _watch(self, connection: KvConnection) -> None:
        connection.hung_up(wait=True)
        self.drop("it closed the connection")
        if self._communicator:
            self._communicator.abort()

    def _move_page(self, connection: KvConnection, communicator: Communicator, staging: Staging) -> None:
        raise NotImplementedError


class SendingLink(_Link):
    """Prefill's end. `find` gives the data that a `Fetch` names, or None once its transfer has ended."""

    sends = True

    def __init__(self, open_communicator: OpenCommunicator, find: Callable[[Fetch], Any]) -> None:
        super().__init__(open_communicator)
        self._find = find

    def _move_page(self, connection: KvConnection, communicator: Communicator, staging: Staging) -> None:
        connection.readable(wait=True)
        data = self._find(connection.receive(Fetch))
        if data is None:
            connection.send(FetchReply(size=0))
            return
        staging.put(data)
        connection.send(FetchReply(size=len(data)))
        communicator.send(len(data))


class _Request(NamedTuple):
    fetch: Fetch
    size: int
    page: Future[Page | None]


class ReceivingLink(_Link):
    """Decode's end. Each transfer has one request in the queue at most."""

    sends = False

    def __init__(self, open_communicator: OpenCommunicator) -> None:
        super().__init__(open_communicator)
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()

    def fetch(self, fetch: Fetch, size: int, transfer: KvConnection) -> Page:
        """Runs in the transfer's thread, which so never waits inside the library, where nothing could wake it."""
        request = _Request(fetch, size, Future())
        self._requests.put(request)
        deadline = time.monotonic() + transfer.timeout
        while not wait([request.page], _POLL_SECONDS).done:
            if time.monotonic() > deadline:
                self.drop(f"it was silent for {transfer.timeout:g} s")
            if self.failure:
                raise PeerFailed(self.failure)
            if transfer.hung_up():
                raise PeerFailed("it closed the connection")
        if (page := request.page.result()) is None:
            raise PeerFailed("it ended the transfer")
        return page

    def drop(self, reason: str) -> None:
        super().drop(reason)
        self._requests.put(None)

    def _move_page(self, connection: KvConnection, communicator: Communicator, staging: Staging) -> None:
        if (request := self._requests.get()) is None:
            return
        connection.send(request.fetch)
        size = connection.receive(FetchReply).size
        if not size:
            request.page.set_result(None)
            return
        if size != request.size:
            raise PeerFailed(f"it offered {size} bytes for a page of {request.size}")
        communicator.receive(size)
        if not self.failure:  # An aborted receive may return as if it had finished.
            request.page.set_result(staging.take(size))
