"""The steps of a transfer, which are the same over every transport. Each side blocks, in a thread of its own."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from fleet.generator.engine import Page
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.identity import KvIdentity
from fleet.generator.kv.messages import VERSION, Accepted, Grant, KeepAlive, PageSent, PeerFailed, Pull
from fleet.generator.kv.transport import KvTransport
from ipc.wire import frame

T = TypeVar("T")

_STAGING_BYTES = 4 * 2**20
_MAX_SLOTS = 64
# How soon a sender that waits for a page notices that the transfer is over.
_POLL_SECONDS = 0.1


def make_pull(identity: KvIdentity, transfer: tuple[int, int], tokens_hash: int, start: int, end: int) -> Pull:
    pages = len(range(start, end, identity.page_tokens))
    slots = max(1, min(max(2, _STAGING_BYTES // identity.page_bytes), pages, _MAX_SLOTS))
    return Pull(identity=identity, transfer=transfer, tokens_hash=tokens_hash, start=start, end=end, slots=slots)


def refusal_reason(pull: Pull, identity: KvIdentity, tokens_hash: int, length: int) -> str:
    """Why the prefill side cannot serve this pull; empty if it can."""
    if pull.version != VERSION:
        return f"the two sides have the transfer versions {VERSION} and {pull.version}"
    if differences := identity.differences(pull.identity):
        return f"the prefill and decode generators differ in {differences}"
    if (pull.tokens_hash, pull.end) != (tokens_hash, length):
        return "the two sides were given different prompts"
    if not 0 <= pull.start <= pull.end or pull.start % identity.page_tokens or not 1 <= pull.slots <= _MAX_SLOTS:
        return "the pull is malformed"
    return ""


def _pages(pull: Pull) -> list[PageSent]:
    page_tokens = pull.identity.page_tokens
    token_bytes = pull.identity.kv_bytes_per_token
    return [
        PageSent(start, min(page_tokens, pull.end - start) * token_bytes)
        for start in range(pull.start, pull.end, page_tokens)
    ]


def receive_pages(
    connection: KvConnection, transport: KvTransport, pull: Pull, deliver: Callable[[Page], None]
) -> None:
    connection.send(pull)
    connection.receive(Accepted)
    with closing(transport.open_reader(connection, pull.slots, pull.identity.page_bytes)) as buffer:
        for number, expected in enumerate(_pages(pull)):
            if (announced := connection.receive(PageSent)) != expected:
                raise PeerFailed(f"it sent {announced} in place of {expected}")
            page = buffer.read(number % pull.slots, expected.size)
            connection.send(Grant())
            deliver(page)


class PageSender:
    """The prefill side of one pull."""

    def __init__(self, connection: KvConnection, transport: KvTransport, pull: Pull) -> None:
        self._connection = connection
        self._transport = transport
        self._pull = pull
        self._unconfirmed = 0
        self._last_sent_at = time.monotonic()

    def send_pages(self, pages: SimpleQueue[Page]) -> None:
        """Sends the pages as the engine puts them in `pages`. Returns once the peer has confirmed them all."""
        connection = self._connection
        pull = self._pull
        connection.send(Accepted())
        with closing(self._transport.open_writer(connection, pull.slots, pull.identity.page_bytes)) as buffer:
            for number, announcement in enumerate(_pages(pull)):
                page = self.wait_for(lambda timeout: _next(pages, timeout))
                # Wait until the engine has written the page. Doing it here means that no transport can skip it.
                data = self.wait_for(page.read, connection.timeout)
                if page.size != announcement.size:
                    raise ValueError(f"the engine saved {page.size} bytes for a page of {announcement.size}")
                while self._unconfirmed >= pull.slots:
                    self._take_grant()
                buffer.write(number % pull.slots, data, frame(announcement))
                self._unconfirmed += 1
                self._last_sent_at = time.monotonic()
            while self._unconfirmed:
                self._take_grant()

    def wait_for(self, attempt: Callable[[float], T | None], limit: float | None = None) -> T:
        """Repeats `attempt` until it has a result. Meanwhile sends keep-alives, and raises if the peer leaves."""
        connection = self._connection
        started_at = time.monotonic()
        while (result := attempt(min(_POLL_SECONDS, connection.timeout / 4))) is None:
            while connection.readable():
                self._take_grant()
            now = time.monotonic()
            if limit is not None and now - started_at > limit:
                raise TimeoutError(f"it was not ready within {limit:g} s")
            if now - self._last_sent_at > connection.timeout / 4:
                self._last_sent_at = now
                connection.send(KeepAlive())
        return result

    def _take_grant(self) -> None:
        self._connection.receive(Grant)
        if not self._unconfirmed:
            raise PeerFailed("it granted a slot twice")
        self._unconfirmed -= 1


def _next(pages: SimpleQueue[Page], timeout: float) -> Page | None:
    with suppress(Empty):
        return pages.get(timeout=timeout)
    return None
