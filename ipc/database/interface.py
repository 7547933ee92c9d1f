"""What the store needs of a database. All of it blocks, so it is used on the store's thread only."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

# How long an operation waits for another process's lock, or for a connection.
WAIT_SECONDS = 5
FULL = "store_full"

T = TypeVar("T")


class DatabaseError(Exception):
    """The store cannot be used. `cause` follows "the store", and may be shown to anyone; `detail` is for the log."""

    def __init__(self, code: str, cause: str, detail: object = "") -> None:
        super().__init__(f"The store {cause}.")
        self.code = code
        self.cause = cause
        self.detail = " ".join(str(detail).split())


def full(detail: object) -> DatabaseError:
    return DatabaseError(FULL, "cannot be written: its disk is full or failing", detail)


def damaged(detail: object) -> DatabaseError:
    return DatabaseError("store_damaged", "is damaged", detail)


def unavailable(cause: str, detail: object = "") -> DatabaseError:
    return DatabaseError("store_unavailable", cause, detail)


class Sql(Protocol):
    def __call__(self, statement: str, *values: object) -> list[Any]:
        """Runs one statement, with `?` for each value. Returns its rows, or an empty one for each that it changed.

        Statements avoid RETURNING, which SQLite lacks before 3.35.
        """


class Database(Protocol):
    name: str  # for the log: no password
    column_types: dict[str, str]  # fills the placeholders in `schema.MIGRATIONS`
    lock_schema: str  # a statement that keeps other processes from migrating until the transaction ends
    has_table: str  # a query that gives a row if the named table exists

    def connect(self) -> None: ...

    def is_connected(self) -> bool: ...

    def transact(self, work: Callable[[Sql], T], write: bool) -> T:
        """Runs `work` in one transaction, durably. It may run more than once. Raises only `DatabaseError`."""

    def close(self) -> None: ...
