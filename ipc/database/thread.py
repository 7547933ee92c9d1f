"""Runs database work on one thread, in order, so that the event loop never waits for a disk or a server."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ipc.database.interface import FULL, WAIT_SECONDS, Database, DatabaseError, Sql, unavailable
from ipc.database.schema import migrate

DEADLINE_SECONDS = 2 * WAIT_SECONDS
MAX_WAITING = 4096
_CLOSE_SECONDS = 2
_REPEAT_LOG_SECONDS = 60

T = TypeVar("T")
log = logging.getLogger(__name__)


class DatabaseThread:
    """Starts and connects on first use, and connects anew after a fault, so a repaired store needs no restart."""

    def __init__(self, make_database: Callable[[], Database]) -> None:
        self._make_database = make_database
        self._database: Database | None = None
        self._waiting: queue.Queue[tuple[Future[Any], Callable[[], Any]] | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._log_again_at: dict[str, float] = {}

    async def transact(self, work: Callable[[Sql], T], *, write: bool) -> T:
        try:
            return await self._call(lambda: self._transact(work, write), DEADLINE_SECONDS)
        except DatabaseError as error:
            now = time.monotonic()
            if now >= self._log_again_at.get(error.cause, 0):
                self._log_again_at[error.cause] = now + _REPEAT_LOG_SECONDS
                log.error("%s %s", error, error.detail)
            raise

    async def close(self) -> None:
        if self._thread is not None:
            with contextlib.suppress(DatabaseError):
                await self._call(self._disconnect, _CLOSE_SECONDS)
            self._waiting.put(None)
            self._thread = None

    async def _call(self, function: Callable[[], T], seconds: float) -> T:
        if self._waiting.qsize() >= MAX_WAITING:
            raise unavailable("is too busy")
        if self._thread is None:
            # Use daemon threads: an executor joins its threads at exit, and a hung disk would block that.
            self._thread = threading.Thread(target=self._serve, name="store", daemon=True)
            self._thread.start()
        future: Future[T] = Future()
        self._waiting.put((future, function))
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            raise unavailable("did not answer in time") from None

    def _serve(self) -> None:
        while task := self._waiting.get():
            _run(*task)
            del task  # It may hold a large body.

    def _transact(self, work: Callable[[Sql], T], write: bool) -> T:
        if self._database is not None and not self._database.is_connected():
            self._disconnect()
        database = self._database or self._make_database()
        ready = self._database is not None
        try:
            if not ready:
                self._database = database
                database.connect()
                migrate(database)
                ready = True
            return database.transact(work, write)
        except DatabaseError as error:
            error.detail = f"({database.name}: {error.detail or error.code})"
            # Keep the connection on a full disk: an open one can still read, and a new one may not open.
            if not (ready and error.code == FULL):
                self._disconnect()
            raise

    def _disconnect(self) -> None:
        database = self._database
        self._database = None
        if database is not None:
            database.close()


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():  # Work whose caller has given up is skipped.
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
