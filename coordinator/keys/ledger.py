"""The usage ledger's tables. All of it blocks, so it runs on the database's thread.

Frontends count in shared memory, which lasts for one run of the supervisor. A write adds to a day whatever the run's
totals have gained since its checkpoint, and moves the checkpoint in the same transaction. So a write can be lost or
repeated, by any coordinator, and nothing is missed or counted twice.
"""

from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

from ipc.database.interface import Sql

_COUNTS = "requests, prompt_tokens, completion_tokens, cached_tokens"
_ADD = f"""INSERT INTO fleet_usage (day, tenant, model, {_COUNTS}) VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (day, tenant, model) DO UPDATE SET
    {", ".join(f"{name} = fleet_usage.{name} + excluded.{name}" for name in _COUNTS.split(", "))}"""
_CHECKPOINT = f"""INSERT INTO fleet_usage_checkpoints (run, tenant, model, {_COUNTS}) VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (run, tenant, model) DO UPDATE SET
    {", ".join(f"{name} = excluded.{name}" for name in _COUNTS.split(", "))}"""


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0

    @property
    def tokens(self) -> int:
        """What a budget counts. Cached tokens are part of the prompt's."""
        return self.prompt_tokens + self.completion_tokens


class Spent(NamedTuple):
    """One key's tokens."""

    day: int = 0
    month: int = 0


Totals = Mapping[tuple[str, str], Counts]  # by key and model


def write(sql: Sql, run: str, day: date, totals: Totals, written: Totals) -> None:
    """`written` stands in for checkpoints that another store has, so that a new one gets only what is new."""
    # Rows are taken in one order, so that two nodes cannot deadlock.
    for (key, model), counts in sorted(totals.items()):
        query = f"SELECT {_COUNTS} FROM fleet_usage_checkpoints WHERE run = ? AND tenant = ? AND model = ?"
        before = next(iter(sql(query, run, key, model)), written.get((key, model), Counts()))
        if any(gains := [now - then for now, then in zip(counts, before, strict=True)]):
            sql(_ADD, day.isoformat(), key, model, *gains)
            sql(_CHECKPOINT, run, key, model, *counts)


def spending(sql: Sql, day: date) -> dict[str, Spent]:
    """By key: its tokens on that day, and in that month."""
    query = """SELECT tenant, SUM(CASE WHEN day = ? THEN prompt_tokens + completion_tokens ELSE 0 END),
        SUM(prompt_tokens + completion_tokens) FROM fleet_usage WHERE day >= ? GROUP BY tenant"""
    rows = sql(query, day.isoformat(), day.replace(day=1).isoformat())
    return {key: Spent(int(today), int(month)) for key, today, month in rows}


def read(sql: Sql, first: date, last: date) -> list[dict[str, str | int]]:
    query = (
        f"SELECT tenant, model, day, {_COUNTS} FROM fleet_usage WHERE day BETWEEN ? AND ? ORDER BY day, tenant, model"
    )
    rows = sql(query, first.isoformat(), last.isoformat())
    # A count is below 0 if a stream ended after midnight with fewer tokens than had been estimated before it.
    return [
        {"key": key, "model": model, "day": day, **Counts(*(max(0, count) for count in counts))._asdict()}
        for key, model, day, *counts in rows
    ]
