"""The store's tables. A release changes them only by appending a migration.

During a reload, frontends of the previous release still use the migrated tables, so a migration only adds.
"""

from collections.abc import Sequence

from ipc.database.interface import Database, DatabaseError, Sql

MIGRATIONS: Sequence[Sequence[str]] = (
    (
        # `serial` is never reused, so a late write cannot reach a newer record with the same id.
        """CREATE TABLE fleet_records (
            serial {serial},
            tenant TEXT NOT NULL,
            kind TEXT NOT NULL,
            id TEXT NOT NULL,
            created_at DOUBLE PRECISION NOT NULL,
            parent BIGINT REFERENCES fleet_records (serial),
            deleted INTEGER NOT NULL DEFAULT 0,
            size BIGINT NOT NULL,
            worker TEXT NOT NULL,
            worker_job TEXT NOT NULL,
            body {bytes} NOT NULL,
            input {bytes} NOT NULL,
            UNIQUE (tenant, kind, id)
        )""",
        "CREATE INDEX fleet_records_by_age ON fleet_records (deleted, created_at, size)",
        "CREATE INDEX fleet_records_by_parent ON fleet_records (parent)",
        "CREATE INDEX fleet_records_by_owner ON fleet_records (tenant, kind, serial)",
        "CREATE INDEX fleet_records_by_job ON fleet_records (worker, worker_job) WHERE worker <> ''",
        # Leases have their own table, so that a renewal does not rewrite a large row.
        """CREATE TABLE fleet_leases (
            serial BIGINT PRIMARY KEY REFERENCES fleet_records (serial) ON DELETE CASCADE,
            expires_at DOUBLE PRECISION NOT NULL
        )""",
    ),
    (
        """CREATE TABLE fleet_usage (
            day TEXT NOT NULL,
            tenant TEXT NOT NULL,
            model TEXT NOT NULL,
            requests BIGINT NOT NULL,
            prompt_tokens BIGINT NOT NULL,
            completion_tokens BIGINT NOT NULL,
            cached_tokens BIGINT NOT NULL,
            PRIMARY KEY (day, tenant, model)
        )""",
        """CREATE TABLE fleet_usage_checkpoints (
            run TEXT NOT NULL,
            tenant TEXT NOT NULL,
            model TEXT NOT NULL,
            requests BIGINT NOT NULL,
            prompt_tokens BIGINT NOT NULL,
            completion_tokens BIGINT NOT NULL,
            cached_tokens BIGINT NOT NULL,
            PRIMARY KEY (run, tenant, model)
        )""",
        """CREATE TABLE fleet_keys (
            name TEXT PRIMARY KEY,
            digest {bytes} NOT NULL,
            rules {bytes} NOT NULL,
            created_at DOUBLE PRECISION NOT NULL,
            revoked INTEGER NOT NULL
        )""",
    ),
)
# A release refuses a store whose `fleet_schema` names a format that it does not know. These formats only add tables,
# so they are recorded in `fleet_additions` instead, and nodes that have not been upgraded go on using the store.
_ADDITIONS = {2}


def migrate(database: Database) -> None:
    def version(sql: Sql) -> int:
        if not sql(database.has_table, "fleet_schema"):
            return 0
        found: int = sql("SELECT COALESCE(MAX(version), 0) FROM fleet_schema")[0][0]
        if found > len(MIGRATIONS):
            cause = f"has format {found}, from a newer release of Fleet; this one reads up to {len(MIGRATIONS)}"
            raise DatabaseError("store_too_new", cause)
        if sql(database.has_table, "fleet_additions"):
            found = max(found, sql("SELECT COALESCE(MAX(version), 0) FROM fleet_additions")[0][0])
        return found

    def upgrade(sql: Sql) -> None:
        sql(database.lock_schema)
        for table in "fleet_schema", "fleet_additions":
            sql(f"CREATE TABLE IF NOT EXISTS {table} (version INTEGER PRIMARY KEY)")
        for index in range(version(sql), len(MIGRATIONS)):
            for statement in MIGRATIONS[index]:
                sql(statement.format_map(database.column_types))
            table = "fleet_additions" if index + 1 in _ADDITIONS else "fleet_schema"
            sql(f"INSERT INTO {table} (version) VALUES (?)", index + 1)

    # Read the version before any write, so that a current store opens on a full disk.
    if database.transact(version, write=False) < len(MIGRATIONS):
        database.transact(upgrade, write=True)
