"""What has been used of the limits, in the supervisor's shared memory, so that they hold without the coordinator.

Each process id has a region with one writer at a time, and the coordinator's is the first. A region holds:

- the per-minute windows of what that process has admitted. They outlast the process.
- one note, behind its checksum. The coordinator's holds the `Terms`. A frontend's holds its `Load`, and is
  written only while the coordinator does not answer.
"""

import fcntl
import logging
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar
from zlib import crc32

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from ipc.admission.window import WINDOW_CELLS, Cells, Quantity, Use, private_cells, recent_uses
from ipc.keys import Allowance
from ipc.request_log import map_memory
from ipc.snowflake import PROCESS_IDS

COORDINATOR = 0  # its region
# A frontend renews its `Load` four times a second. An older one is of a frontend that has died or has a coordinator.
LOAD_SECONDS = 2.0

_START = 2**29  # between the counters and the request log
_REGION_BYTES = 2**23
_HEADER_BYTES = 64
_WINDOW_COUNT, _NOTE_TIME = range(2)  # the header's cells
_MAX_WINDOWS = 7000
_NOTE_HEAD = struct.Struct("II")  # the checksum and the length of the note
_NOTE_BYTES = 2**20
_LOCK_SECONDS = 0.04
_LOCK_RETRY_SECONDS = 0.0002

T = TypeVar("T")
log = logging.getLogger(__name__)


class Load(Struct):
    """One frontend's requests in flight."""

    running: int = 0  # as the fleet's limit counts them
    by_worker: dict[str, int] = {}
    by_key: dict[str, int] = {}
    has_waiters: bool = False


class Terms(Struct):
    """What the coordinator leaves for the frontends of its node."""

    # The node's part of each limit is its part of the cluster's frontends.
    node_frontends: int = 1
    cluster_frontends: int = 1
    # By key. `tokens` is the count in `metrics.USAGE` at which the budget is used up.
    budgets: dict[str, tuple[Allowance, ...]] = {}


class _Region:
    def __init__(self, memory: memoryview) -> None:
        note_start = _HEADER_BYTES + 8 * _MAX_WINDOWS
        cells_start = note_start + _NOTE_BYTES
        self.header = memory[:_HEADER_BYTES].cast("d")
        self._names = memory[_HEADER_BYTES:note_start].cast("Q")  # the hash of each window's name
        self._note = memory[note_start:cells_start]
        self._cells = memory[cells_start:].cast("d")
        self._places: dict[int, int] = {}

    def find_window(self, name: int) -> "Cells | None":
        for new in range(len(self._places), int(self.header[_WINDOW_COUNT])):
            self._places[self._names[new]] = new
        place = self._places.get(name)
        return None if place is None else self._cells[place * WINDOW_CELLS : (place + 1) * WINDOW_CELLS]

    def open_window(self, name: int) -> "Cells | None":
        """None if the region is full."""
        count = int(self.header[_WINDOW_COUNT])
        if self.find_window(name) is None and count < _MAX_WINDOWS:
            self._names[count] = name
            self.header[_WINDOW_COUNT] = count + 1.0
        return self.find_window(name)

    def write_note(self, note: Load | Terms, now: float) -> None:
        """A note that does not fit is cut short, and so fails its checksum."""
        encoded = msgspec.msgpack.encode(note)
        content = (_NOTE_HEAD.pack(crc32(encoded), len(encoded)) + encoded)[:_NOTE_BYTES]
        self._note[: len(content)] = content
        self.header[_NOTE_TIME] = now

    def read_note(self, kind: type[T]) -> T | None:
        checksum, length = _NOTE_HEAD.unpack_from(self._note)
        encoded = bytes(self._note[_NOTE_HEAD.size : _NOTE_HEAD.size + length])
        return msgspec.msgpack.decode(encoded, type=kind) if length and crc32(encoded) == checksum else None


class SharedLimits:
    """The whole node's regions, for the process that writes to one of them."""

    def __init__(self, descriptor: int, process: int) -> None:
        memory = map_memory(descriptor, _START, PROCESS_IDS * _REGION_BYTES)
        regions = [_Region(memory[start : start + _REGION_BYTES]) for start in range(0, len(memory), _REGION_BYTES)]
        self._descriptor = descriptor
        self._own = regions[process]
        self._coordinator = regions[COORDINATOR]
        self._other_frontends = [region for region in regions if region not in (self._own, self._coordinator)]
        self._is_full = False
        self._lock_is_stuck = False

    def open_window(self, key: str, quantity: Quantity) -> Cells:
        """This process's own, with what the region's earlier writers have counted."""
        cells = self._own.open_window(_name(key, quantity))
        if cells is None and not self._is_full:
            self._is_full = True
            log.warning("over %d keys have limits; the rest count afresh without the coordinator", _MAX_WINDOWS // 2)
        return private_cells() if cells is None else cells

    def frontends_uses(self, key: str, quantity: Quantity, now: float) -> list[Use]:
        """What the other frontends have admitted by themselves in the last minute."""
        name = _name(key, quantity)
        windows = (region.find_window(name) for region in self._other_frontends if region.header[_WINDOW_COUNT])
        return [use for cells in windows if cells for use in recent_uses(cells, now)]

    def coordinators_uses(self, key: str, quantity: Quantity, now: float) -> list[Use]:
        cells = self._coordinator.find_window(_name(key, quantity))
        return recent_uses(cells, now) if cells else []

    def write(self, note: Load | Terms, now: float) -> None:
        self._own.write_note(note, now)

    def terms(self) -> Terms:
        return self._coordinator.read_note(Terms) or Terms()

    def loads(self, now: float) -> list[Load]:
        """Of the other frontends."""
        recent = (region for region in self._other_frontends if now - region.header[_NOTE_TIME] < LOAD_SECONDS)
        return [load for region in recent if (load := region.read_note(Load))]

    def last_load_at(self) -> float:
        """It rises whenever another frontend may have admitted a request by itself."""
        return max(region.header[_NOTE_TIME] for region in self._other_frontends)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lets one frontend decide at a time. The work goes on without the lock if its holder is frozen."""
        deadline = time.monotonic() + (0 if self._lock_is_stuck else _LOCK_SECONDS)
        while not (has_lock := self._try_lock()) and time.monotonic() < deadline:
            time.sleep(_LOCK_RETRY_SECONDS)
        self._lock_is_stuck = not has_lock
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _try_lock(self) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def _name(key: str, quantity: Quantity) -> int:
    return xxh3_64_intdigest(f"{quantity}/{key}".encode())
