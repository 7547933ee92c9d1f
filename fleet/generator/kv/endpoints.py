"""Where a prefill generator listens, and how a decode generator finds it."""

import secrets
import socket
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from fleet.generator.errors import ModelError
from fleet.generator.kv.libraries import import_library
from fleet.generator.kv.links.transport import Links, LinkTransport
from fleet.generator.kv.messages import PeerFailed
from fleet.generator.kv.shared_memory import SharedMemoryTransport
from fleet.generator.kv.tcp import TcpTransport
from fleet.generator.kv.transport import KvTransport
from ipc.addresses import host_port, is_loopback
from ipc.rundir import RunDir
from ipc.settings.generator import KvTransferSettings

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class TcpAddress(Struct):
    """The content of `RUN_DIR/<name>.kv-address`. A local peer authenticates with the secret that it reads there."""

    host: str
    port: int
    secret: str


def _require_secret(settings: KvTransferSettings) -> None:
    if not settings.secret and not is_loopback(settings.host):
        raise ModelError(f"kv_transfer.host is {settings.host}, beyond loopback, so kv_transfer.secret must be set")


def open_links(settings: KvTransferSettings, page_bytes: int, page_device: str = "") -> Links:
    """Starts the transport's library. Under `nixl` and `nccl` a decode generator listens too."""
    _require_secret(settings)
    host = settings.host.strip("[]")
    try:
        address = str(socket.getaddrinfo(host, 0, socket.AF_INET6 if ":" in host else socket.AF_INET)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot resolve kv_transfer.host {settings.host}: {error}") from None
    # A library needs one address. Under a wildcard, loopback is the one that peers are given.
    address = _LOOPBACK_OF_WILDCARD.get(address, address)
    library = import_library(settings.transport)(address, on_cuda=page_device.startswith("cuda"))
    return Links(library, page_bytes, page_device, settings.timeout)


class Endpoints:
    """One generator's transports. `links` are those of `nixl` or `nccl`, if it uses either."""

    def __init__(self, settings: KvTransferSettings, run_dir: RunDir, links: Links | None = None) -> None:
        self._settings = settings
        self._run_dir = run_dir
        self._links = links

    def listen(self, name: str, slot: int) -> dict[socket.socket, KvTransport]:
        settings = self._settings
        _require_secret(settings)
        listeners: dict[socket.socket, KvTransport] = {}
        if settings.transport != "shm" or settings.secret:
            port = settings.port and settings.port + slot
            secret = settings.secret or secrets.token_hex(32)
            tcp = self._tcp(settings.host, port, secret)
            try:
                listener = tcp.listen()
            except (OSError, OverflowError) as error:
                place = host_port(settings.host, port)
                raise ModelError(f"cannot listen for KV transfers on {place}: {error}") from None
            host, port = listener.getsockname()[:2]
            address = TcpAddress(_LOOPBACK_OF_WILDCARD.get(host, host), port, secret)
            self._run_dir.write(f"{name}.kv-address", msgspec.json.encode(address))
            listeners[listener] = tcp
        if settings.transport == "shm":
            shared = SharedMemoryTransport(self._run_dir.socket_path(f"{name}.kv"))
            listeners[shared.listen()] = shared
        return listeners

    def transport_name(self, endpoint: str) -> str:
        return "tcp" if endpoint and self._settings.transport == "shm" else self._settings.transport

    def transport_to(self, peer: str, endpoint: str) -> KvTransport:
        """`endpoint` is `host:port` or `tcp://host:port`, and empty for a peer on this machine."""
        settings = self._settings
        if endpoint and not settings.secret:
            raise ValueError("a transfer between machines needs kv_transfer.secret")
        try:
            if endpoint:
                parts = urlsplit(endpoint if "://" in endpoint else f"tcp://{endpoint}")
                if not (parts.hostname and parts.port):
                    raise ValueError(f"{endpoint!r} is not host:port")
                return self._tcp(parts.hostname, parts.port, settings.secret or "")
            if settings.transport == "shm":
                return SharedMemoryTransport(self._run_dir.socket_path(f"{peer}.kv"))
            address = msgspec.json.decode((self._run_dir.path / f"{peer}.kv-address").read_bytes(), type=TcpAddress)
        except (FileNotFoundError, ValueError, msgspec.DecodeError) as error:
            raise PeerFailed(f"it has no usable address: {error}") from None
        return self._tcp(address.host, address.port, address.secret)

    def close(self) -> None:
        if self._links:
            self._links.close()

    def _tcp(self, host: str, port: int, secret: str) -> TcpTransport:
        return LinkTransport(host, port, secret, self._links) if self._links else TcpTransport(host, port, secret)
