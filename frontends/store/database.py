"""The store's database as a frontend uses it: a fault is an error for the client."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from frontends.api.errors import ApiError
from frontends.memory.budget import Claim
from ipc.database import interface
from ipc.database.interface import FULL, DatabaseError, Sql
from ipc.database.thread import DatabaseThread

T = TypeVar("T")

# A read up to this size is claimed afterwards, which saves it a turn of the database's thread.
_SMALL_READ_BYTES = 2**16


class StoreError(ApiError):
    """The store cannot be used. The client learns the kind of fault, and the operator's log has the rest."""

    def __init__(self, error: DatabaseError) -> None:
        status = 507 if error.code == FULL else 503
        super().__init__(status, f"The store of responses and jobs {error.cause}.", code=error.code)


def damaged(detail: object) -> StoreError:
    return StoreError(interface.damaged(detail))


class StoreDatabase:
    def __init__(self, thread: DatabaseThread) -> None:
        self._thread = thread

    async def transact(self, work: Callable[[Sql], T], *, write: bool) -> T:
        # The thread's queue holds the work through this list. Work may hold a large record, which must go as soon as
        # its caller has given up, even while a hung disk keeps the queue from moving.
        wanted = [work]
        try:
            return await self._thread.transact(lambda sql: wanted[0](sql), write=write)
        except DatabaseError as error:
            raise StoreError(error) from error
        finally:
            wanted.clear()

    async def read_claimed(self, rows: str, sizes: str, values: Sequence[object], claim: Claim) -> list[Any]:
        """The result of the query `rows`, which `claim` then covers. The query `sizes` gives each row's bytes.

        Raises `ApiError` rather than read what the budget has no room for.
        """

        def work(allowed: int, sql: Sql) -> tuple[int, list[Any] | None]:
            size = sum(length for (length,) in sql(sizes, *values))
            return size, sql(rows, *values) if size <= allowed else None

        claimed = 0
        while True:  # A row may grow between two turns.
            size, found = await self.transact(partial(work, max(claimed, _SMALL_READ_BYTES)), write=False)
            if size > claimed:
                # A small read may serve a cancellation, which frees memory.
                (claim.require if size > _SMALL_READ_BYTES else claim.grow)(size - claimed)
                claimed = size
            if found is not None:
                return found

    async def close(self) -> None:
        await self._thread.close()
