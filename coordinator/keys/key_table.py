"""The table of the keys that were added at run time. All of it blocks, so it runs on the database's thread."""

import msgspec

from ipc.database.interface import Sql, damaged
from ipc.keys import AddedKeys, ApiKey, KeyRules

# The only row after `clear`. It tells a table that was emptied on purpose from that of a store which was lost.
_CLEARED = ""


def read(sql: Sql) -> AddedKeys | None:
    """None if the table has never been written to."""
    rows = sql("SELECT name, digest, rules, created_at, revoked FROM fleet_keys ORDER BY name")
    try:
        keys = tuple(
            ApiKey(name=name, digest=bytes(digest), rules=msgspec.json.decode(rules, type=KeyRules), created_at=created)
            for name, digest, rules, created, revoked in rows
            if not revoked
        )
    except ValueError as error:
        raise damaged(error) from None
    return AddedKeys(keys=keys, are_required=any(row[0] != _CLEARED for row in rows)) if rows else None


def add(sql: Sql, key: ApiKey) -> bool:
    """False if a key of that name is in use. A revoked key's name is free."""
    sql("DELETE FROM fleet_keys WHERE name = ? AND revoked = 1", key.name)
    statement = "INSERT INTO fleet_keys VALUES (?, ?, ?, ?, 0) ON CONFLICT (name) DO NOTHING"
    return bool(sql(statement, key.name, key.digest, msgspec.json.encode(key.rules), key.created_at))


def fill_if_new(sql: Sql, keys: tuple[ApiKey, ...]) -> None:
    if read(sql) is None:
        for key in keys:
            add(sql, key)


def revoke(sql: Sql, name: str) -> bool:
    return bool(sql("UPDATE fleet_keys SET revoked = 1 WHERE name = ? AND revoked = 0", name))


def clear(sql: Sql) -> None:
    sql("DELETE FROM fleet_keys")
    sql("INSERT INTO fleet_keys VALUES (?, ?, ?, 0, 1)", _CLEARED, b"", b"{}")
