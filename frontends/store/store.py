"""The records that all frontends share. A write is durable when its call returns.

A record that a frontend is still working on has a lease. Whoever removes the lease decides how the record
ends, which settles every race between completion, cancel, delete and a frontend's death.

A file is kept as a chain of hidden records, of which the last is the parent of the file's own record. Retention
removes hidden parents with their last child, so the file goes whenever its record does.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, TypeVar

import msgspec

from frontends.api.errors import ApiError
from frontends.memory.budget import Claim
from frontends.store import retention
from frontends.store.database import StoreDatabase, StoreError, damaged
from ipc.database.interface import Sql
from ipc.database.opening import database_thread
from ipc.settings.store import StoreSettings

Kind = Literal["response", "video", "image"]
T = TypeVar("T")

LEASE_SECONDS = 15.0
WRITE_COPIES = 2  # of a record, which the database makes while it writes it
_SWEEP_SECONDS = 600
_SWEEP_SHARE = 256  # A frontend also sweeps whenever it has written this part of the size bound.
_ROW_BYTES = 256  # a record's keys and index entries, roughly
FILE_PART_BYTES = 2**20
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,199}")

_COLUMNS = "kind, tenant, id, body, worker, worker_job, parent, r.serial"  # in the order of `Record`
_TABLES = "fleet_records r LEFT JOIN fleet_leases l ON l.serial = r.serial"
# The serials of a record that is not deleted, and of all its ancestors.
_CHAIN = """WITH RECURSIVE chain (serial, parent) AS (
    SELECT serial, parent FROM fleet_records WHERE serial = ? AND deleted = 0
    UNION SELECT p.serial, p.parent FROM fleet_records p JOIN chain ON p.serial = chain.parent
) SELECT serial FROM chain"""
_VISIBLE = "tenant = ? AND kind = ? AND deleted = 0 AND created_at >= ?"


@dataclass(frozen=True, slots=True)
class Record:
    kind: Kind
    tenant: str
    id: str
    body: bytes  # the object that clients see, as JSON
    worker: str = ""  # the worker that owns a job
    worker_job: str = ""  # that worker's id for it
    parent: int | None = None  # the serial of the response that this one continues, or of its file's last part
    serial: int = 0  # set by the store
    input: bytes = b""  # a response's own input items, or a video's request; read only on request
    _: KW_ONLY
    running: bool = False
    abandoned: bool = False  # It is running, but its frontend has stopped renewing the lease.

    def read_body(self) -> dict[str, Any]:
        return read_json(self.body, dict[str, Any])

    def read_input(self) -> list[dict[str, Any]]:
        return read_json(self.input, list[dict[str, Any]])


def is_valid_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def open_store(settings: StoreSettings, state_dir: str, clock: Callable[[], float] = time.time) -> "Store":
    """Touches nothing until the store is first used."""
    return Store(StoreDatabase(database_thread(settings, state_dir)), settings, clock)


class Store:
    """Every call can raise `StoreError`."""

    def __init__(self, database: StoreDatabase, settings: StoreSettings, clock: Callable[[], float]) -> None:
        self._database = database
        self._settings = settings
        self._clock = clock
        self._unswept_bytes = 0
        self._sweep_now = asyncio.Event()
        self._sweeper: asyncio.Task[None] | None = None

    async def add(self, record: Record, *, running: bool = False) -> Record | None:
        """None if its id is taken, or its parent has been deleted."""
        size = _ROW_BYTES + len(record.body) + len(record.input)
        self._check_size(size)

        def work(sql: Sql) -> Record | None:
            parent = record.parent
            now = self._clock()
            if parent is not None and not sql("SELECT 1 FROM fleet_records WHERE serial = ? AND deleted = 0", parent):
                return None
            if record.worker:
                # Remove older records of this job id, which a restarted engine may reuse for another owner.
                same_job = "worker <> '' AND worker = ? AND worker_job = ? AND kind = ?"
                sql(f"DELETE FROM fleet_records WHERE {same_job}", record.worker, record.worker_job, record.kind)
            added = sql(
                """INSERT INTO fleet_records
                (kind, tenant, id, body, input, worker, worker_job, parent, created_at, size)
                VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING""",
                *(record.kind, record.tenant, record.id, record.body, record.input),
                *(record.worker, record.worker_job, parent, now, size),
            )
            if not added:
                return None
            key = (record.tenant, record.kind, record.id)
            ((serial,),) = sql("SELECT serial FROM fleet_records WHERE tenant = ? AND kind = ? AND id = ?", *key)
            if running:
                sql("INSERT INTO fleet_leases (serial, expires_at) VALUES (?, ?)", serial, now + LEASE_SECONDS)
            return replace(record, serial=serial, running=running)

        return await self._write(work, size)

    async def get(
        self, kind: Kind, tenant: str, record_id: str, *, with_input: bool = False, claim: Claim | None = None
    ) -> Record | None:
        """Pass a `claim` for a record that may be large. It then covers the record."""
        if not is_valid_id(record_id):
            return None
        found = await self._select(
            f"WHERE {_VISIBLE} AND id = ?", tenant, kind, self._oldest(), record_id, with_input=with_input, claim=claim
        )
        return found[0] if found else None

    async def page(
        self, kind: Kind, tenant: str, after: Record | None, limit: int, ascending: bool, claim: Claim | None = None
    ) -> list[Record]:
        beyond, order, start = (">", "ASC", 0) if ascending else ("<", "DESC", 2**63 - 1)
        clause = f"WHERE {_VISIBLE} AND r.serial {beyond} ? ORDER BY r.serial {order} LIMIT ?"
        return await self._select(
            clause, tenant, kind, self._oldest(), after.serial if after else start, limit, claim=claim
        )

    async def lineage(self, record: Record, claim: Claim | None = None) -> list[Record]:
        """The record and all that it continues, oldest first, with their input. Empty if it has been deleted."""
        return await self._select(
            f"WHERE r.serial IN ({_CHAIN}) ORDER BY r.serial", record.serial, with_input=True, claim=claim
        )

    async def open_file(self, record: Record) -> tuple[int, AsyncIterator[bytes]] | None:
        """The size of the record's file and its parts, which raise `ApiError` after a delete. None if it has none."""
        listing = f"SELECT serial, length(body) FROM fleet_records WHERE kind = 'part' AND serial IN ({_CHAIN})"
        parts = await self._database.transact(lambda sql: sql(f"{listing} ORDER BY serial", record.serial), write=False)
        return (sum(size for _, size in parts), self._read_parts([serial for serial, _ in parts])) if parts else None

    async def update(self, record: Record, body: bytes) -> bool:
        """False if it has been deleted."""
        return await self._write(lambda sql: _set_body(sql, record.serial, body), len(body))

    async def update_running(self, record: Record, body: bytes) -> bool:
        """False if it has been ended or deleted."""

        def work(sql: Sql) -> bool:
            return self._set_lease(sql, record, LEASE_SECONDS) and _set_body(sql, record.serial, body)

        return await self._write(work, len(body))

    async def finish(self, record: Record, body: bytes, file: bytes | bytearray = b"") -> bool:
        """Gives a running record its last body, and any file. False if something else has ended or deleted it."""
        if file:
            self._check_size(len(file) + len(body) + len(record.input))

        def work(sql: Sql) -> bool:
            released = sql("DELETE FROM fleet_leases WHERE serial = ?", record.serial)
            finished = bool(released) and _set_body(sql, record.serial, body)
            if finished and file:
                _attach_file(sql, record, file, self._clock())
            return finished

        return await self._write(work, len(body) + len(file))

    async def abandon(self, record: Record) -> None:
        """Lets another frontend take a running record over at once."""
        await self._write(lambda sql: self._set_lease(sql, record, -LEASE_SECONDS), 0)

    async def take_over(self, record: Record) -> bool:
        """Renews the lease of an abandoned record. Of several frontends that try, one gets True."""

        def work(sql: Sql) -> bool:
            now = self._clock()
            statement = "UPDATE fleet_leases SET expires_at = ? WHERE serial = ? AND expires_at < ?"
            return bool(sql(statement, now + LEASE_SECONDS, record.serial, now))

        return await self._write(work, 0)

    async def delete(self, record: Record) -> None:
        await self._write(lambda sql: retention.delete(sql, record.serial), 0)

    async def still_running(self, serials: Collection[int], *, renew: bool) -> set[int]:
        """Those of these records that nothing has ended."""
        # Inline the serials: they are our own integers, and may outnumber a statement's parameters.
        among = f"serial IN ({','.join(str(int(serial)) for serial in serials)})"

        def work(sql: Sql) -> list[Any]:
            if renew:
                sql(f"UPDATE fleet_leases SET expires_at = ? WHERE {among}", self._clock() + LEASE_SECONDS)
            return sql(f"SELECT serial FROM fleet_leases WHERE {among}")

        return {serial for (serial,) in await self._database.transact(work, write=renew)} if serials else set()

    async def sweep(self) -> None:
        """Deletes what is too old, or over the size bound. The store does this by itself once it is in use."""

        def work(sql: Sql) -> bool:
            return retention.sweep(sql, self._clock(), self._oldest(), self._settings.max_bytes)

        self._unswept_bytes = 0
        while await self._database.transact(work, write=True):
            pass

    async def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
        await self._database.close()

    def _oldest(self) -> float:
        return self._clock() - self._settings.retention_days * 86400

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_bytes:
            raise ApiError(413, f"This needs {size} bytes in a store that holds {self._settings.max_bytes}.")

    def _set_lease(self, sql: Sql, record: Record, seconds: float) -> bool:
        statement = "UPDATE fleet_leases SET expires_at = ? WHERE serial = ?"
        return bool(sql(statement, self._clock() + seconds, record.serial))

    async def _read_parts(self, serials: Sequence[int]) -> AsyncIterator[bytes]:
        for serial in serials:
            found = await self._select("WHERE r.serial = ?", serial)
            if not found:
                raise ApiError(404, "The file was deleted while it was being read.")
            yield found[0].body

    async def _select(
        self, clause: str, *values: object, with_input: bool = False, claim: Claim | None = None
    ) -> list[Record]:
        statement = f"SELECT expires_at, {_COLUMNS}{', input' if with_input else ''} FROM {_TABLES} {clause}"
        if claim:
            sizes = f"SELECT length(body){' + length(input)' if with_input else ''} FROM {_TABLES} {clause}"
            rows = await self._database.read_claimed(statement, sizes, values, claim)
        else:
            rows = await self._database.transact(lambda sql: sql(statement, *values), write=False)
        self._keep_bounded(0)
        now = self._clock()
        return [Record(*row, running=lease is not None, abandoned=(lease or now) < now) for lease, *row in rows]

    async def _write(self, work: Callable[[Sql], T], size: int) -> T:
        result = await self._database.transact(work, write=True)
        self._keep_bounded(size)
        return result

    def _keep_bounded(self, written: int) -> None:
        self._sweeper = self._sweeper or asyncio.create_task(self._sweep_for_ever())
        self._unswept_bytes += written
        if self._unswept_bytes * _SWEEP_SHARE > self._settings.max_bytes:
            self._sweep_now.set()

    async def _sweep_for_ever(self) -> None:
        while True:
            self._sweep_now.clear()
            with contextlib.suppress(StoreError):  # It has been logged, and the next sweep tries again.
                await self.sweep()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await self._sweep_now.wait()


def _set_body(sql: Sql, serial: int, body: bytes) -> bool:
    statement = "UPDATE fleet_records SET size = size - length(body) + ?, body = ? WHERE serial = ? AND deleted = 0"
    return bool(sql(statement, len(body), body, serial))


def _attach_file(sql: Sql, record: Record, file: bytes | bytearray, now: float) -> None:
    parent = None
    for start in range(0, len(file), FILE_PART_BYTES):
        part = bytes(file[start : start + FILE_PART_BYTES])
        name = f"{record.serial}:{start}"
        sql(
            """INSERT INTO fleet_records
            (kind, tenant, id, body, input, worker, worker_job, parent, created_at, size, deleted)
            VALUES ('part', ?, ?, ?, ?, '', '', ?, ?, ?, 1)""",
            *(record.tenant, name, part, b"", parent, now, _ROW_BYTES + len(part)),
        )
        find = "SELECT serial FROM fleet_records WHERE tenant = ? AND kind = 'part' AND id = ?"
        ((parent,),) = sql(find, record.tenant, name)
    sql("UPDATE fleet_records SET parent = ? WHERE serial = ?", parent, record.serial)


def read_json(stored: bytes, shape: type[T]) -> T:
    # Report unreadable JSON as damage: SQLite checks its pages' structure, but not their contents.
    try:
        return msgspec.json.decode(stored, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise damaged(error) from None
