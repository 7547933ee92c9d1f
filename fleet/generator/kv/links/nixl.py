"""Pages through NIXL's UCX back end. Decode reads prefill's buffer, and then says so on the link.

Each link has an agent of its own. Destroying the agent is the one sure way to end a read that is under way, and it
leaves nothing of a dead peer behind. NIXL's progress thread would spin on a core even when idle, so it is off, and
both sides poll while a page moves.
"""

import ipaddress
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec
import psutil

from fleet.generator.errors import ModelError
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.links.interfaces import interface_of
from fleet.generator.kv.messages import PageReceived, PeerFailed, Rendezvous

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")  # NIXL reads this as it is imported.

import nixl

_MIN_PAUSE_SECONDS = 20e-6
_MAX_PAUSE_SECONDS = 0.01
# The pause between polls, as a share of the time waited so far.
_PAUSE_SHARE = 0.05


class _Buffer(msgspec.Struct):
    """What a reader needs to know of the other side."""

    agent: bytes
    address: int
    device: int


class NixlLibrary:
    """Confines UCX to the address, and checks that it starts."""

    def __init__(self, address: str, on_cuda: bool) -> None:
        interface = interface_of(address, psutil.net_if_addrs())
        # Keep the RDMA ports that the operator has listed, such as mlx5_0:1. UCX opens no socket for those.
        listed = os.environ.get("UCX_NET_DEVICES", "")
        ports = [] if listed.startswith("^") else [device for device in listed.split(",") if ":" in device]
        os.environ["UCX_NET_DEVICES"] = ",".join([*ports, interface])
        os.environ["UCX_TCP_AF_PRIO"] = "inet6" if ipaddress.ip_address(address).version == 6 else "inet"
        try:
            _new_agent()
        except Exception as error:  # NIXL's errors have no common base.
            raise ModelError(f"NIXL cannot start UCX on {os.environ['UCX_NET_DEVICES']}: {error}") from None

    def communicator(self, connection: KvConnection, buffer: Any, sends: bool) -> "_NixlCommunicator":
        return _NixlCommunicator(connection, buffer, sends)


def _new_agent() -> Any:
    agent = nixl.nixl_agent(secrets.token_hex(8), nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
    agent.create_backend("UCX")
    return agent


class _NixlCommunicator:
    def __init__(self, connection: KvConnection, buffer: Any, sends: bool) -> None:
        self._connection = connection
        self._buffer = buffer
        self._sends = sends
        self._memory_type = "VRAM" if buffer.is_cuda else "DRAM"
        self._agent = _new_agent()
        self._read: Any = None

    def connect(self) -> None:
        self._agent.register_memory(self._buffer)
        if self._sends:
            ours = _Buffer(self._agent.get_agent_metadata(), self._buffer.data_ptr(), self._buffer.device.index or 0)
            self._connection.send(Rendezvous("buffer", msgspec.msgpack.encode(ours)))
        else:
            self._theirs = msgspec.msgpack.decode(self._connection.receive(Rendezvous).value, type=_Buffer)
            self._peer = self._agent.add_remote_agent(self._theirs.agent)

    def send(self, size: int) -> None:
        def answered() -> bool:
            self._agent.get_new_notifs()  # Drives UCX, which over TCP needs this side to answer the read.
            return self._connection.readable()

        self._poll(answered)
        self._connection.receive(PageReceived)

    def receive(self, size: int) -> None:
        agent = self._agent
        source = agent.get_xfer_descs([(self._theirs.address, size, self._theirs.device)], self._memory_type)
        self._read = agent.initialize_xfer("READ", agent.get_xfer_descs(self._buffer[:size]), source, self._peer)
        if not _is_done(agent.transfer(self._read)):
            self._poll(lambda: _is_done(agent.check_xfer_state(self._read)))
        self._read.release()
        self._read = None
        self._connection.send(PageReceived())

    def abort(self) -> None:
        pass  # `_poll` watches the link.

    def close(self) -> None:
        # The read's handle refers to the agent, and the agent to the buffer's memory, so they go in this order.
        self._read = None
        self._agent = None

    def _poll(self, done: Callable[[], bool]) -> None:
        started_at = time.monotonic()
        while not done():
            if self._connection.hung_up():
                raise PeerFailed("it closed the connection")
            waited = time.monotonic() - started_at
            if waited > self._connection.timeout:
                raise PeerFailed(f"it was silent for {self._connection.timeout:g} s")
            time.sleep(min(max(waited * _PAUSE_SHARE, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS))


def _is_done(state: str) -> bool:
    if state == "ERR":
        raise PeerFailed("NIXL could not read its memory")
    return state == "DONE"
