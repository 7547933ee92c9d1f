"""What a proxy connection needs between machines: CURVE, an allow-list, and a way to notice a partition.

Both key pairs come from the cluster's secret, so nodes have no keys to exchange.
"""

import hashlib
import hmac
import ipaddress
import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import zmq
from zmq.utils import z85

from ipc.generation.connection import Context, Socket

SILENCE_SECONDS = 2.0
log = logging.getLogger(__name__)


class _KeyPair(NamedTuple):
    public: bytes
    secret: bytes


@lru_cache(maxsize=2)
def _keys(secret: str) -> tuple[_KeyPair, _KeyPair]:
    """Derives the proxies' and the frontends' key pairs. scrypt slows offline guessing from a recorded handshake."""
    material = hashlib.scrypt(secret.encode(), salt=b"fleet generation proxy", n=2**14, r=8, p=1, dklen=64)
    proxy = z85.encode(material[:32])
    frontend = z85.encode(material[32:])
    return _KeyPair(zmq.curve_public(proxy), proxy), _KeyPair(zmq.curve_public(frontend), frontend)


def _configure(socket: Socket, endpoint: str) -> None:
    socket.ipv6 = endpoint.startswith("tcp://[")
    socket.heartbeat_ivl = 500
    socket.heartbeat_timeout = socket.handshake_ivl = socket.connect_timeout = round(SILENCE_SECONDS * 1000)


def configure_client(socket: Socket, endpoint: str, secret: str) -> None:
    _configure(socket, endpoint)
    proxy, frontend = _keys(secret)
    socket.curve_serverkey = proxy.public
    socket.curve_publickey, socket.curve_secretkey = frontend


def configure_server(socket: Socket, endpoint: str, secret: str) -> None:
    """Requires CURVE on the addresses that are bound after this call. Make the `ZapAuthenticator` first."""
    _configure(socket, endpoint)
    socket.curve_server = True
    socket.curve_secretkey = _keys(secret)[0].secret
    socket.zap_domain = b"fleet"


class ZapAuthenticator:
    """Answers libzmq's authentication requests (ZAP). CURVE alone admits whoever knows the server's public key."""

    def __init__(self, context: Context, secret: str, networks: Sequence[str]) -> None:
        self._key = z85.decode(_keys(secret)[1].public)
        self._networks = [ipaddress.ip_network(network, strict=False) for network in networks]
        self.socket = context.socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self) -> None:
        version, request, _, address, _, mechanism, *credentials = self.socket.recv_multipart()
        known = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], self._key)
        admitted = known and self._allows(address.decode())
        if not admitted:
            log.warning("refused %s: %s", address.decode(), "not an allowed network" if known else "unknown key")
        self.socket.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])

    def _allows(self, host: str) -> bool:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        return not self._networks or any(address in network for network in self._networks)
