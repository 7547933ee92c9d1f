"""Where a prefill generator listens, and how a decode generator finds it."""

import secrets
import socket
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from fleet.generator.errors import ModelError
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


def listen(settings: KvTransferSettings, run_dir: RunDir, name: str, slot: int) -> dict[socket.socket, KvTransport]:
    shared = SharedMemoryTransport(run_dir.socket_path(f"{name}.kv"))
    listeners: dict[socket.socket, KvTransport] = {}
    if not settings.secret and not is_loopback(settings.host):
        raise ModelError(f"kv_transfer.host is {settings.host}, beyond loopback, so kv_transfer.secret must be set")
    if settings.transport == "tcp" or settings.secret:
        port = settings.port and settings.port + slot
        secret = settings.secret or secrets.token_hex(32)
        tcp = TcpTransport(settings.host, port, secret)
        try:
            listener = tcp.listen()
        except (OSError, OverflowError) as error:
            raise ModelError(f"cannot listen for KV transfers on {host_port(settings.host, port)}: {error}") from None
        host, port = listener.getsockname()[:2]
        address = TcpAddress(_LOOPBACK_OF_WILDCARD.get(host, host), port, secret)
        run_dir.write(f"{name}.kv-address", msgspec.json.encode(address))
        listeners[listener] = tcp
    if settings.transport == "shm":
        listeners[shared.listen()] = shared
    return listeners


def transport_name(settings: KvTransferSettings, endpoint: str) -> str:
    return "tcp" if endpoint else settings.transport


def transport_to(settings: KvTransferSettings, run_dir: RunDir, peer: str, endpoint: str) -> KvTransport:
    """`endpoint` is `host:port` or `tcp://host:port`, and empty for a peer on this machine."""
    if endpoint and not settings.secret:
        raise ValueError("a transfer between machines needs kv_transfer.secret")
    try:
        if endpoint:
            parts = urlsplit(endpoint if "://" in endpoint else f"tcp://{endpoint}")
            if not (parts.hostname and parts.port):
                raise ValueError(f"{endpoint!r} is not host:port")
            return TcpTransport(parts.hostname, parts.port, settings.secret or "")
        if settings.transport == "shm":
            return SharedMemoryTransport(run_dir.socket_path(f"{peer}.kv"))
        address = msgspec.json.decode((run_dir.path / f"{peer}.kv-address").read_bytes(), type=TcpAddress)
    except (FileNotFoundError, ValueError, msgspec.DecodeError) as error:
        raise PeerFailed(f"it has no usable address: {error}") from None
    return TcpTransport(address.host, address.port, address.secret)
