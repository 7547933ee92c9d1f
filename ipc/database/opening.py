"""From the store's settings to its database."""

import os
from pathlib import Path

from ipc.database.interface import Database
from ipc.database.thread import DatabaseThread
from ipc.settings.store import StoreSettings

SQLITE_FILE = "store.sqlite"


def database_thread(settings: StoreSettings, state_dir: str) -> DatabaseThread:
    """Touches nothing, and loads no driver, until the database is first used."""

    def make_database() -> Database:
        if settings.url is None:
            from ipc.database.sqlite import Sqlite

            return Sqlite(Path(state_dir, SQLITE_FILE))
        from ipc.database.postgres import Postgres

        return Postgres(settings.url)

    return DatabaseThread(make_database)


def may_hold_data(settings: StoreSettings, state_dir: str) -> bool:
    """False if opening the store would create it."""
    return settings.url is not None or os.path.exists(Path(state_dir, SQLITE_FILE))
