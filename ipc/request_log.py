"""Records of recent requests in shared memory, for `explain` and the page. A record holds no prompt and no secret.

The log follows the counters in the supervisor's memory, so it outlasts frontends and coordinators, and needs no
message. Each process id has a region with one writer at a time. A region holds:

- three rings of ended requests, so that a flood of one kind does not push the other kinds out;
- a table of open requests. An entry whose process has died is a request that was lost with that process.

A record lies in a cell of a fixed size, behind its checksum, so a reader skips a cell that is being written.
"""

import mmap
import os
import struct
from collections.abc import Callable, Iterator
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ipc.causes import CLIENT_LEFT
from ipc.snowflake import PROCESS_IDS, Snowflake

RUNNING = 0  # the status of a request that has not ended
RING_CELLS = 512
OPEN_SLOTS = 2**14
MAX_CLIENT_ID_BYTES = 200

_START = 2**30  # past the counters
_REGION_BYTES = 2**25
_CELL_BYTES = 1024
_CELL_HEAD = struct.Struct("IH")  # the checksum and the length of the record
_MAX_RECORD_BYTES = _CELL_BYTES - _CELL_HEAD.size
_HEADER_BYTES = 64
# The header counts the records that each ring has had, and then the slots that have ever been used.
_SUCCEEDED, _REFUSED, _FAILED, _SLOTS_USED = range(4)
_FIRST_OPEN_CELL = 3 * RING_CELLS
_NO_SLOT = 0  # for the requests that a full table has no room for; never read


class RequestRecord(Struct, array_like=True, gc=False):
    """A request as its frontend saw it. Times are seconds from its arrival, which its id holds."""

    id: int
    client_id: str = ""
    route: str = ""
    model: str = ""
    key: str = ""
    worker: str = ""
    status: int = RUNNING
    cause: str = ""  # one of `CAUSES`, if it failed
    message: str = ""  # its error or, if it succeeded in the end, that of its last failed attempt
    failed_attempts: int = 0
    placed_after: float | None = None
    first_token_after: float | None = None
    seconds: float | None = None
    counts: tuple[int, int, int] = (-1, -1, -1)  # prompt, cached and completion tokens
    is_stream: bool = False

    @property
    def arrived_at(self) -> float:
        return Snowflake.parse(self.id).unix_ms / 1000


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(RequestRecord).decode


def _shortened(record: RequestRecord) -> RequestRecord:
    """Cuts a quarter off the longest text."""
    longest = max(("message", "model", "key", "worker", "route"), key=lambda name: len(getattr(record, name).encode()))
    text = getattr(record, longest)
    return replace(record, **{longest: text[: len(text) * 3 // 4 - 1] + "…"})


def map_memory(descriptor: int, start: int, size: int) -> memoryview:
    """Maps a part of the supervisor's memory that lies past the counters. Each mapping holds a descriptor."""
    # Each process grows the memory itself, since the supervisor may be of an earlier release.
    end = _START + PROCESS_IDS * _REGION_BYTES
    if os.fstat(descriptor).st_size < end:
        os.ftruncate(descriptor, end)
    return memoryview(mmap.mmap(descriptor, size, offset=start))


class _Region:
    def __init__(self, memory: memoryview) -> None:
        owners_start = _HEADER_BYTES + 8 * OPEN_SLOTS
        cells_start = owners_start + 8 * OPEN_SLOTS
        self.header = memory[:_HEADER_BYTES].cast("Q")
        self.open_ids = memory[_HEADER_BYTES:owners_start].cast("Q")  # 0: the slot is free
        self.owners = memory[owners_start:cells_start].cast("Q")  # the pid that last used each slot
        self._cells = memory[cells_start:]

    def write(self, cell: int, record: RequestRecord) -> None:
        encoded = _encode(record)
        while len(encoded) > _MAX_RECORD_BYTES:
            record = _shortened(record)
            encoded = _encode(record)
        content = _CELL_HEAD.pack(crc32(encoded), len(encoded)) + encoded
        start = cell * _CELL_BYTES
        self._cells[start : start + len(content)] = content

    def read(self, cell: int) -> RequestRecord | None:
        content = bytes(self._cells[cell * _CELL_BYTES : (cell + 1) * _CELL_BYTES])
        checksum, length = _CELL_HEAD.unpack_from(content)
        encoded = content[_CELL_HEAD.size : _CELL_HEAD.size + length]
        return _decode(encoded) if length and crc32(encoded) == checksum else None

    def ring(self, ring: int) -> Iterator[RequestRecord]:
        first = ring * RING_CELLS
        return filter(None, map(self.read, range(first, first + min(self.header[ring], RING_CELLS))))

    def open_slots(self) -> Iterator[tuple[int, int]]:
        """Each slot that is in use, with its request's id."""
        ids = self.open_ids[1 : self.header[_SLOTS_USED] + 1].tolist()
        return ((slot, request_id) for slot, request_id in enumerate(ids, 1) if request_id)

    def open_record(self, slot: int, request_id: int) -> RequestRecord:
        """Only the id is known of a request that has not been described yet."""
        record = self.read(_FIRST_OPEN_CELL + slot)
        return record if record and record.id == request_id else RequestRecord(request_id)


class RequestLogWriter:
    """One process id's region, for the process that holds that id."""

    def __init__(self, descriptor: int, process: int) -> None:
        self._region = _Region(map_memory(descriptor, _START + process * _REGION_BYTES, _REGION_BYTES))
        self._open_ids = self._region.open_ids
        self._free: list[int] = []
        self._next_slot = 1

    def open(self, request_id: int) -> int:
        """Returns the request's slot."""
        slot = self._free.pop() if self._free else self._claim_slot()
        self._open_ids[slot] = request_id
        return slot

    def describe(self, slot: int, record: RequestRecord) -> None:
        self._region.write(_FIRST_OPEN_CELL + slot, record)

    def close(self, slot: int) -> None:
        if slot != _NO_SLOT:
            self._open_ids[slot] = 0
            self._free.append(slot)

    def add(self, record: RequestRecord) -> None:
        """Keeps a request that has ended."""
        status = record.status
        ring = _SUCCEEDED if status < 400 or status == CLIENT_LEFT else _REFUSED if status < 500 else _FAILED
        region = self._region
        region.write(ring * RING_CELLS + region.header[ring] % RING_CELLS, record)
        region.header[ring] += 1

    def _claim_slot(self) -> int:
        """Passes over the slots that a dead writer left in use, which are for `take_lost`."""
        region = self._region
        while self._next_slot < OPEN_SLOTS:
            slot = self._next_slot
            self._next_slot += 1
            if not region.open_ids[slot]:
                region.owners[slot] = os.getpid()
                region.header[_SLOTS_USED] = max(region.header[_SLOTS_USED], slot)
                return slot
        return _NO_SLOT


class RequestLogReader:
    """Every region, for the coordinator. Records come in no order."""

    def __init__(self, descriptor: int) -> None:
        memory = map_memory(descriptor, _START, PROCESS_IDS * _REGION_BYTES)
        starts = range(0, len(memory), _REGION_BYTES)
        self._regions = [_Region(memory[start : start + _REGION_BYTES]) for start in starts]

    def failures(self) -> Iterator[RequestRecord]:
        for region in self._regions:
            yield from region.ring(_REFUSED)
            yield from region.ring(_FAILED)

    def open_records(self) -> Iterator[RequestRecord]:
        for region in self._regions:
            yield from (region.open_record(slot, request_id) for slot, request_id in region.open_slots())

    def records(self) -> Iterator[RequestRecord]:
        """The open requests, and then those that have ended."""
        yield from self.open_records()
        for region in self._regions:
            yield from region.ring(_SUCCEEDED)
        yield from self.failures()

    def count_open(self) -> int:
        return sum(1 for region in self._regions for _ in region.open_slots())

    def take_lost(self, is_alive: Callable[[int], bool]) -> list[RequestRecord]:
        """Removes and returns the open requests of the pids that have died."""
        lost = []
        for region in self._regions:
            slots = list(region.open_slots())
            dead = {pid for pid in {region.owners[slot] for slot, _ in slots} if not is_alive(pid)}
            for slot, request_id in slots:
                # The id is read again, because the process may have ended the request just before its exit.
                if region.owners[slot] in dead and region.open_ids[slot] == request_id:
                    lost.append(region.open_record(slot, request_id))
                    region.open_ids[slot] = 0
        return lost
