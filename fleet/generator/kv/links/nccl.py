"""Pages through a torch process group of two: NCCL for pages on a CUDA device, and Gloo for those in host memory.

The groups are made directly, not by `init_process_group`, since peers come and go. They meet over the link, as
torch's `TCPStore` would listen on every address and trust whoever connects.
"""

import ipaddress
import os
import time
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from fleet.generator.errors import ModelError
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.links.interfaces import interface_of
from fleet.generator.kv.messages import PeerFailed, Rendezvous

_SENDER = 0
_RECEIVER = 1
# For each of Gloo's few tries to connect, once both sides listen. It is short because nothing can abort that wait.
_GLOO_CONNECT_TIMEOUT = timedelta(seconds=1)
_NCCL_ENVIRONMENT = {
    # By default torch ends the whole process when a peer fails. Here the link aborts only that peer's group.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "NCCL_RAS_ENABLE": "0",  # NCCL's diagnostics would listen on a port of their own.
}


class NcclLibrary:
    """Makes the process groups, which listen only on the address."""

    def __init__(self, address: str, on_cuda: bool) -> None:
        self._address = address
        if on_cuda:
            if not dist.is_nccl_available():
                raise ModelError("this build of torch has no NCCL: install another, or change kv_transfer.transport")
            os.environ.update(_NCCL_ENVIRONMENT)
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface_of(address, psutil.net_if_addrs())}"
            os.environ["NCCL_SOCKET_FAMILY"] = "AF_INET6" if ipaddress.ip_address(address).version == 6 else "AF_INET"

    def communicator(self, connection: KvConnection, buffer: Any, sends: bool) -> "_GroupCommunicator":
        return _GroupCommunicator(connection, buffer, sends, self._address)


class _GroupCommunicator:
    def __init__(self, connection: KvConnection, buffer: Any, sends: bool, address: str) -> None:
        self._buffer = buffer
        self._sends = sends
        self._address = address
        self._timeout = timedelta(seconds=connection.timeout)
        self._store = _LinkStore(connection)
        self._group: Any = None

    def connect(self) -> None:
        rank = _SENDER if self._sends else _RECEIVER
        if self._buffer.is_cuda:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            backend = dist.ProcessGroupNCCL
        else:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._address)]
            options._threads = 1
            options._timeout = _GLOO_CONNECT_TIMEOUT
            backend = dist.ProcessGroupGloo
        self._group = backend(self._store, rank, 2, options)
        # Move one byte, because NCCL connects only at the first send, and needs the store for that.
        (self.send if self._sends else self.receive)(1)
        self._store.finish()

    def send(self, size: int) -> None:
        self._wait(self._group.send([self._buffer[:size]], _RECEIVER, 0))

    def receive(self, size: int) -> None:
        self._wait(self._group.recv([self._buffer[:size]], _SENDER, 0))

    def abort(self) -> None:
        if (group := self._group) is not None:
            group.abort()

    def close(self) -> None:
        self.abort()
        self._group = None

    def _wait(self, work: Any) -> None:
        seconds = self._timeout.total_seconds()
        # torch has no error type for a timeout, and rounds the wait down to milliseconds.
        deadline = time.monotonic() + seconds - 0.001
        try:
            work.wait(self._timeout)
        except RuntimeError:
            if time.monotonic() < deadline:
                raise
            raise PeerFailed(f"it was silent for {seconds:g} s") from None


class _LinkStore(dist.Store):  # type: ignore[misc]
    """The key-value store of two ranks. Each sends the other what it sets."""

    def __init__(self, connection: KvConnection) -> None:
        super().__init__()
        self._connection: KvConnection | None = connection
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        if self._connection:
            self._connection.send(Rendezvous(key, value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        while self._connection and not self.check(keys):
            entry = self._connection.receive(Rendezvous)
            self._values[entry.key] = entry.value

    def finish(self) -> None:
        """Reads all that the other rank has sent, and leaves the connection to the link."""
        assert self._connection
        self._connection.send(Rendezvous("finished", b""))
        self.wait(["finished"])
        self._connection = None
