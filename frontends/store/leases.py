"""This frontend's work on running records. It renews their leases, and stops the work on those ended elsewhere."""

import asyncio
import contextlib
import time
from typing import Generic, Protocol, TypeVar

from frontends.api.errors import ApiError
from frontends.store.database import StoreError
from frontends.store.store import LEASE_SECONDS, Record, Store

# One query for all runs, and only while there are any. It bounds how long a cancel elsewhere takes.
_POLL_SECONDS = 0.4
_RENEW_SECONDS = LEASE_SECONDS / 5
_CLOSE_SECONDS = 2


class LeasedRun(Protocol):
    @property
    def record(self) -> Record | None:
        """None for work that is not stored."""

    async def execute(self) -> None: ...

    def stop(self, cause: ApiError | None = None) -> None:
        """With no cause, the record has been ended or deleted elsewhere."""


Run = TypeVar("Run", bound=LeasedRun)


class LeasedRuns(Generic[Run]):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._runs: dict[asyncio.Task[None], Run] = {}
        self._watcher: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._runs)

    def start(self, run: Run) -> None:
        task = asyncio.create_task(run.execute())
        self._runs[task] = run
        task.add_done_callback(self._runs.pop)
        if run.record is not None and (self._watcher is None or self._watcher.done()):
            self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        for run in self._runs.values():
            run.stop(ApiError(503, "The server stopped before the response was complete.", code="draining"))
        if self._runs:
            await asyncio.wait(self._runs, timeout=_CLOSE_SECONDS)
        if self._watcher:
            self._watcher.cancel()

    async def _watch(self) -> None:
        renewed_at = time.monotonic()
        while self._runs:
            await asyncio.sleep(_POLL_SECONDS)
            leased = {run.record.serial: run for run in self._runs.values() if run.record and run.record.running}
            now = time.monotonic()
            renew = now - renewed_at >= _RENEW_SECONDS
            with contextlib.suppress(StoreError):  # Generation goes on; the last write reports a lasting fault.
                for serial in leased.keys() - await self._store.still_running(leased, renew=renew):
                    leased[serial].stop()
                renewed_at = now if renew else renewed_at
