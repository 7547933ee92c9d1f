"""KV through shared memory, between generators on one machine.

The reader makes a segment for each transfer and passes its descriptor over a Unix socket. The segment has no
name, so nobody else can open it, and the kernel frees it when both sides have closed it or died. A write
that comes after the reader gave up lands in memory that nothing uses again.
"""

import contextlib
import fcntl
import mmap
import os
import socket
import struct

import numpy as np

from fleet.generator.engine import KvBytes, Page
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.messages import PeerFailed

SEGMENT_NAME = "fleet-kv"
_CREDENTIALS = struct.Struct("iII")


class SharedMemoryTransport:
    """The `shm` transport. Peers must run as the same user."""

    def __init__(self, path: str) -> None:
        self._path = path

    def listen(self) -> socket.socket:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        listener = socket.create_server(self._path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        os.chmod(self._path, 0o600)
        return listener

    def dial(self, timeout: float) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(timeout)
            sock.connect(self._path)
        except OSError:
            sock.close()
            raise
        return sock

    def authenticate(self, connection: KvConnection, dialled: bool) -> None:
        credentials = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
            raise PeerFailed("it runs as another user")

    def open_reader(self, connection: KvConnection, slots: int, slot_bytes: int) -> "_Segment":
        descriptor = os.memfd_create(SEGMENT_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, slots * slot_bytes)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            with connection.raising_peer_failed():
                socket.send_fds(connection.socket, [b"\0"], [descriptor])
            return _Segment(connection, descriptor, slots, slot_bytes)
        finally:
            os.close(descriptor)

    def open_writer(self, connection: KvConnection, slots: int, slot_bytes: int) -> "_Segment":
        with connection.raising_peer_failed():
            descriptors = socket.recv_fds(connection.socket, 1, 1)[1]
        if not descriptors:
            raise PeerFailed("it sent no segment")
        try:
            if os.fstat(descriptors[0]).st_size != slots * slot_bytes:
                raise PeerFailed("its segment has the wrong size")
            return _Segment(connection, descriptors[0], slots, slot_bytes)
        finally:
            os.close(descriptors[0])


class _Segment:
    def __init__(self, connection: KvConnection, descriptor: int, slots: int, slot_bytes: int) -> None:
        self._connection = connection
        # Populate the whole mapping now, which costs far less than a page fault for every 4 KiB.
        self._memory = mmap.mmap(descriptor, slots * slot_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._slot_bytes = slot_bytes

    def write(self, slot: int, data: KvBytes, announcement: bytes) -> None:
        self._slot(slot, data.size)[:] = data
        self._connection.send_bytes(announcement)

    def read(self, slot: int, size: int) -> Page:
        return Page(self._slot(slot, size).copy())

    def close(self) -> None:
        self._memory.close()

    def _slot(self, slot: int, size: int) -> KvBytes:
        # numpy copies without the interpreter's lock, so the main loop goes on meanwhile.
        return np.frombuffer(self._memory, np.uint8, size, slot * self._slot_bytes)
