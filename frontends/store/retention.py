"""Deleting records: on request, by age and by total size.

A response stores only its own turn and points to the one before, so a conversation takes linear space.
A deleted record is therefore hidden at once, and its row goes when no later turn is built on it.
"""

from ipc.database.interface import Sql

_BATCH = 200  # records per transaction, so that other writers get their turn
_CHILDLESS = "NOT EXISTS (SELECT 1 FROM fleet_records child WHERE child.parent = fleet_records.serial)"


def delete(sql: Sql, serial: int) -> int:
    """Returns the bytes that it freed."""
    sql("DELETE FROM fleet_leases WHERE serial = ?", serial)
    sql("UPDATE fleet_records SET deleted = 1 WHERE serial = ?", serial)
    return _collect(sql, serial)


def sweep(sql: Sql, now: float, oldest: float, max_bytes: int) -> bool:
    """Deletes one batch of what is over the bounds, oldest first. Returns whether there may be more."""
    excess = int(sql("SELECT COALESCE(SUM(size), 0) FROM fleet_records")[0][0]) - max_bytes
    # Two deletes side by side can each leave a hidden turn to the other.
    for (serial,) in sql(f"SELECT serial FROM fleet_records WHERE deleted = 1 AND {_CHILDLESS} LIMIT ?", _BATCH):
        excess -= _collect(sql, serial)
    candidates = sql(
        """SELECT serial, created_at FROM fleet_records WHERE deleted = 0
        AND serial NOT IN (SELECT serial FROM fleet_leases WHERE expires_at > ?) ORDER BY created_at LIMIT ?""",
        now,
        _BATCH,
    )
    for serial, created_at in candidates:
        if excess <= 0 and created_at >= oldest:
            return False
        excess -= delete(sql, serial)
    return len(candidates) == _BATCH


def _collect(sql: Sql, serial: int | None) -> int:
    freed = 0
    while serial is not None and (found := sql("SELECT size, parent FROM fleet_records WHERE serial = ?", serial)):
        if not sql(f"DELETE FROM fleet_records WHERE serial = ? AND deleted = 1 AND {_CHILDLESS}", serial):
            break
        size, serial = found[0]
        freed += size
    return freed
