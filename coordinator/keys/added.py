"""The keys that were added at run time: in the store, and in a copy that outlives a store's outage."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from coordinator.keys import key_table
from ipc.database.interface import DatabaseError, Sql
from ipc.database.thread import DatabaseThread
from ipc.keys import AddedKeys
from ipc.state_file import StateFile, StateFileError

COPY_FILE = "keys.json"

T = TypeVar("T")
log = logging.getLogger(__name__)


class KeyStore:
    """`keys` never waits for the store. It starts from the copy, so a store that is away changes nothing.

    A new store, in place of a lost or an earlier one, is filled from the copy.
    """

    def __init__(self, database: DatabaseThread, state_dir: str, on_change: Callable[[], None]) -> None:
        self.database = database
        self.problem = ""  # why the last read failed
        self._on_change = on_change
        self._copy = StateFile(Path(state_dir, COPY_FILE), AddedKeys, durable=True)
        self._reading: asyncio.Task[None] | None = None
        try:
            self.keys = self._copy.read() or AddedKeys()
        except StateFileError as error:
            log.warning("cannot read %s (%s); added keys are refused until the store is read", self._copy.path, error)
            self.keys = AddedKeys(are_required=True)

    def refresh(self) -> asyncio.Task[None]:
        """Reads the keys again, in the background."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        return self._reading

    async def change(self, work: Callable[[Sql], T]) -> T:
        """Raises `DatabaseError`."""
        known = self.keys.keys

        def in_transaction(sql: Sql) -> tuple[T, AddedKeys | None]:
            key_table.fill_if_new(sql, known)
            return work(sql), key_table.read(sql)

        result, keys = await self.database.transact(in_transaction, write=True)
        self._take(keys)
        return result

    async def _read(self) -> None:
        try:
            keys = await self.database.transact(key_table.read, write=False)
            if keys is None and self.keys.keys:
                await self.change(lambda sql: None)
            else:
                self._take(keys)
        except DatabaseError as error:
            self.problem = error.cause

    def _take(self, keys: AddedKeys | None) -> None:
        self.problem = ""
        if keys is None:  # The store is new. If it replaces one that had keys, the fleet stays closed.
            keys = AddedKeys(are_required=self.keys.are_required)
        if keys == self.keys:
            return
        self.keys = keys
        self._on_change()
        with contextlib.suppress(OSError):  # The store has the keys, and the next change tries again.
            self._copy.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._copy.write(keys)
