"""The store's database as a frontend uses it: a fault is an error for the client."""

from collections.abc import Callable
from typing import TypeVar

from frontends.api.errors import ApiError
from ipc.database import interface
from ipc.database.interface import FULL, DatabaseError, Sql
from ipc.database.thread import DatabaseThread

T = TypeVar("T")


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
        try:
            return await self._thread.transact(work, write=write)
        except DatabaseError as error:
            raise StoreError(error) from error

    async def close(self) -> None:
        await self._thread.close()
