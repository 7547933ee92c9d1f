"""The store in PostgreSQL, which the frontends of several machines share."""

from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from ipc.database.interface import WAIT_SECONDS, DatabaseError, Sql, damaged, full, unavailable

# Defaults that detect a server that vanished without closing the connection. The URL's parameters override them.
_DEFAULTS = {
    "application_name": "fleet",
    "connect_timeout": WAIT_SECONDS,
    "keepalives_idle": WAIT_SECONDS,
    "keepalives_interval": 2,
    "tcp_user_timeout": 2 * WAIT_SECONDS * 1000,
}
# With SQL_ASCII, the encoding of a database that was made under LANG=C, the driver would return text as bytes.
_ENCODING = {"client_encoding": "UTF8"}
# Time limits, so that a frozen frontend loses its locks. They are set per transaction to work behind a pooler.
_LIMITS = (
    f"SET LOCAL statement_timeout = '{WAIT_SECONDS}s';SET LOCAL idle_in_transaction_session_timeout = '{WAIT_SECONDS}s'"
)
# Retry on these errors. Writers run in parallel, so continuing a response can collide with deleting it.
_COLLISIONS = (errors.ForeignKeyViolation, errors.DeadlockDetected, errors.SerializationFailure)
_ATTEMPTS = 4

T = TypeVar("T")


class Postgres:
    name = "PostgreSQL"
    lock_schema = "SELECT pg_advisory_xact_lock(hashtext('fleet_schema'))"
    has_table = "SELECT 1 WHERE to_regclass(?) IS NOT NULL"

    def __init__(self, url: str) -> None:
        self._url = url
        self.column_types = {"serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "bytes": "BYTEA"}
        self._connection: psycopg.Connection[Any] | None = None

    def connect(self) -> None:
        try:
            parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(self._url) | _ENCODING
        except psycopg.Error:
            raise unavailable("has a malformed URL") from None  # The driver's message would quote the password.
        try:
            self._connection = psycopg.connect(**parameters, prepare_threshold=None)
        except psycopg.Error as error:
            raise unavailable("cannot be reached", error) from error

    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.closed

    def transact(self, work: Callable[[Sql], T], write: bool) -> T:
        for _ in range(_ATTEMPTS):
            try:
                connection = self._begin()
                try:
                    result = work(self._sql)
                    connection.commit()
                    return result
                finally:
                    if not connection.closed:
                        connection.rollback()
            except _COLLISIONS:
                continue
            except psycopg.Error as error:
                raise _explain(error) from error
        raise unavailable("is too busy")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _begin(self) -> psycopg.Connection[Any]:
        assert self._connection is not None
        try:
            self._connection.execute(_LIMITS)
        except psycopg.OperationalError:
            # The server restarted or dropped an idle connection. Nothing has been done yet, so start over.
            self.close()
            self.connect()
            self._connection.execute(_LIMITS)
        return self._connection

    def _sql(self, statement: str, *values: object) -> list[Any]:
        assert self._connection is not None
        cursor = self._connection.execute(statement.replace("?", "%s"), values, binary=True)
        return cursor.fetchall() if cursor.description else [()] * cursor.rowcount


def _explain(error: psycopg.Error) -> DatabaseError:
    # Report the primary message only, because the details can quote a row.
    detail = error.diag.message_primary or error
    if isinstance(error, errors.DiskFull):
        return full(detail)
    if isinstance(error, errors.DataCorrupted | errors.IndexCorrupted | errors.UndefinedTable | errors.UndefinedColumn):
        return damaged(detail)
    if isinstance(error, errors.QueryCanceled):
        return unavailable("did not answer in time", detail)
    return unavailable("cannot be reached" if error.sqlstate is None else "refused the operation", detail)
