"""A generator's links, and the transport that moves its transfers' pages over them."""

import secrets
import socket
import threading
from functools import partial
from itertools import count
from typing import Any

from fleet.generator.engine import KvBytes, Page
from fleet.generator.kv.acceptor import Acceptor
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.links.communicator import Communicator, Library
from fleet.generator.kv.links.link import ReceivingLink, SendingLink, Staging
from fleet.generator.kv.messages import Fetch, LinkOffer
from fleet.generator.kv.tcp import TcpTransport
from fleet.generator.kv.transport import accept, connect


class Links:
    """All the links of one process. Any thread may call it."""

    def __init__(self, library: Library, page_bytes: int, page_device: str, timeout: float) -> None:
        self._library = library
        self._page_bytes = page_bytes
        self._page_device = page_device
        self._timeout = timeout
        # On the prefill side. Decode knows this process by `_id`, as a successor may get the same address.
        self._id = secrets.token_hex(16)
        self._acceptor: Acceptor | None = None
        self._port = 0
        self._numbers = count()
        self._slots: dict[int, dict[int, KvBytes]] = {}  # by the transfer's number
        # On the decode side.
        self._by_peer: dict[str, ReceivingLink] = {}
        self._lock = threading.Lock()  # Guards `_by_peer`.

    def listen(self, tcp: TcpTransport) -> None:
        listener = tcp.listen()
        self._port = listener.getsockname()[1]
        self._acceptor = Acceptor(listener, partial(self._serve, tcp))

    def offer(self, slots: dict[int, KvBytes]) -> LinkOffer:
        """Lets decode fetch what is put in `slots`, until `withdraw`."""
        number = next(self._numbers)
        self._slots[number] = slots
        return LinkOffer(self._id, self._port, number)

    def withdraw(self, offer: LinkOffer) -> None:
        del self._slots[offer.transfer]

    def link_to(self, peer: str, tcp: TcpTransport) -> ReceivingLink:
        """The pair's one link. A new one connects in its own thread, so a slow peer delays no other peer's."""
        with self._lock:
            link = self._by_peer.get(peer)
            if link is None or link.failure:
                link = self._by_peer[peer] = ReceivingLink(self._open_communicator)
                threading.Thread(target=self._receive, args=(link, peer, tcp), name="kv-link", daemon=True).start()
            return link

    def close(self) -> None:
        if self._acceptor:
            self._acceptor.close()
        with self._lock:
            for link in self._by_peer.values():
                link.drop("this side is stopping")

    def _serve(self, tcp: TcpTransport, sock: socket.socket) -> None:
        SendingLink(self._open_communicator, self._find).run(partial(accept, tcp, sock, self._timeout))

    def _find(self, fetch: Fetch) -> Any:
        return self._slots.get(fetch.transfer, {}).get(fetch.slot)

    def _receive(self, link: ReceivingLink, peer: str, tcp: TcpTransport) -> None:
        link.run(partial(connect, tcp, self._timeout))
        with self._lock:
            if self._by_peer.get(peer) is link:
                del self._by_peer[peer]

    def _open_communicator(self, connection: KvConnection, sends: bool) -> tuple[Communicator, Staging]:
        from fleet.generator.kv.links.staging import StagingBuffer  # It imports torch, which is an extra.

        staging = StagingBuffer(self._page_bytes, self._page_device)
        return self._library.communicator(connection, staging.tensor, sends), staging


class LinkTransport(TcpTransport):
    """`tcp` for a transfer's messages, and a link for its pages."""

    def __init__(self, host: str, port: int, secret: str, links: Links) -> None:
        super().__init__(host, port, secret)
        self._links = links

    def listen(self) -> socket.socket:
        listener = super().listen()
        self._links.listen(self.at_port(0))
        return listener

    def open_reader(self, connection: KvConnection, slots: int, slot_bytes: int) -> "_LinkReader":
        offer = connection.receive(LinkOffer)
        return _LinkReader(connection, self._links.link_to(offer.peer, self.at_port(offer.port)), offer.transfer)

    def open_writer(self, connection: KvConnection, slots: int, slot_bytes: int) -> "_LinkWriter":
        writer = _LinkWriter(connection, self._links)
        try:
            connection.send(writer.offer)
        except BaseException:
            writer.close()
            raise
        return writer


class _LinkWriter:
    """A slot only refers to its page, which never changes. The link copies the page when decode asks for it."""

    def __init__(self, connection: KvConnection, links: Links) -> None:
        self._connection = connection
        self._links = links
        self._slots: dict[int, KvBytes] = {}
        self.offer = links.offer(self._slots)

    def write(self, slot: int, data: KvBytes, announcement: bytes) -> None:
        self._slots[slot] = data
        self._connection.send_bytes(announcement)

    def close(self) -> None:
        self._links.withdraw(self.offer)


class _LinkReader:
    def __init__(self, connection: KvConnection, link: ReceivingLink, transfer: int) -> None:
        self._connection = connection
        self._link = link
        self._transfer = transfer

    def read(self, slot: int, size: int) -> Page:
        return self._link.fetch(Fetch(self._transfer, slot), size, self._connection)

    def close(self) -> None:
        pass
