"""The store in a SQLite file, which the processes of one machine share."""

import contextlib
import errno
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ipc.database.interface import WAIT_SECONDS, DatabaseError, Sql, damaged, full, unavailable

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    "secure_delete = ON",
    f"journal_size_limit = {16 * 2**20}",
)
# A full disk shows as one of these when it is met while the log or its index grows.
_WRITE_FAULTS = (sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_FSYNC, sqlite3.SQLITE_IOERR_SHMSIZE)

T = TypeVar("T")


class Sqlite:
    lock_schema = "SELECT 1"  # A write transaction already excludes all others.
    has_table = "SELECT 1 FROM sqlite_master WHERE name = ?"

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.name = str(self._path)
        self.column_types = {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "bytes": "BLOB"}
        self._connection: sqlite3.Connection | None = None
        self._opened: os.stat_result | None = None

    def connect(self) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Create the file as private, since SQLite would make it readable by all. Its log files copy the mode.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            self._opened = self._path.stat()
            # Cache no statement, because a cached one keeps its copy of the last record that it wrote.
            self._connection = sqlite3.connect(
                self._path, timeout=WAIT_SECONDS, isolation_level=None, cached_statements=0
            )
            self._configure()
        except OSError as error:
            no_room = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise (full(error) if no_room else unavailable("cannot be opened", error)) from error
        except sqlite3.Error as error:
            raise _explain(error) from error

    def is_connected(self) -> bool:
        # Detect a moved or replaced file, because writes to the old one would succeed and be lost.
        try:
            return self._opened is not None and os.path.samestat(self._opened, self._path.stat())
        except OSError:
            return False

    def transact(self, work: Callable[[Sql], T], write: bool) -> T:
        assert self._connection is not None
        try:
            with self._connection:
                self._sql("BEGIN IMMEDIATE" if write else "BEGIN")
                return work(self._sql)
        except sqlite3.Error as error:
            raise _explain(error) from error

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _configure(self) -> None:
        # Retry the switch to WAL mode: when frontends race for it, SQLite reports "busy" without waiting.
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            try:
                for pragma in _PRAGMAS:
                    self._sql(f"PRAGMA {pragma}")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _sql(self, statement: str, *values: object) -> list[Any]:
        assert self._connection is not None
        cursor = self._connection.execute(statement, values)
        return cursor.fetchall() if cursor.description else [()] * cursor.rowcount


def _explain(error: sqlite3.Error) -> DatabaseError:
    # The driver's own errors, such as text that is not UTF-8, have no code.
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
    if code == sqlite3.SQLITE_FULL or code in _WRITE_FAULTS:
        return full(error)
    match code & 0xFF:
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB | sqlite3.SQLITE_ERROR:
            return damaged(error)
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
            return unavailable("is locked by another process", error)
    return unavailable("cannot be opened or written", error)
