"""Copies the frontends' counters to the ledger, beside the requests and never in their way."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime
from functools import partial

from coordinator.keys import ledger
from coordinator.keys.accounts import Accounts
from coordinator.keys.ledger import Counts, Spent
from ipc import metrics
from ipc.counters import CounterReader
from ipc.database.interface import DatabaseError, Sql
from ipc.database.thread import DatabaseThread
from ipc.keys import Allowance, KeyLimits

_LAST_WRITE_SECONDS = 2


class UsageRecorder:
    """Each `sample` reads the counters, and starts a write unless one is under way."""

    def __init__(
        self,
        counters: CounterReader,
        database: DatabaseThread,
        accounts: Accounts,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._counters = counters
        self.database = database
        self._clock = clock
        self.accounts = accounts
        self.problem = ""  # why the last write failed
        self.writing: asyncio.Task[None] | None = None
        self._knows_spending = False

    def sample(self, limits: Mapping[str, KeyLimits], is_shared: bool) -> dict[str, tuple[Allowance, ...]]:
        """Returns what each key with a budget has left. `is_shared`: other nodes write to the same ledger."""
        self._observe()
        allowances = self.accounts.allowances(limits)
        self._knows_spending &= bool(allowances)
        must_read = bool(allowances) and (is_shared or not self._knows_spending)
        if self.writing is None and (must_read or self.accounts.closed_days or self.accounts.next_write()[1]):
            self.writing = asyncio.create_task(self._write(reads_spending=bool(allowances)))
        return allowances

    def move_to(self, database: DatabaseThread) -> None:
        self.database = database
        self._knows_spending = False

    async def flush(self) -> None:
        """Writes all that has been counted, if the store takes it soon enough."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                while self.writing:
                    await asyncio.shield(self.writing)
                self._observe()
                if self.accounts.closed_days or self.accounts.next_write()[1]:
                    self.writing = asyncio.create_task(self._write(reads_spending=self._knows_spending))
                    await asyncio.shield(self.writing)

    def _today(self) -> date:
        return datetime.fromtimestamp(self._clock(), UTC).date()

    def _observe(self) -> None:
        totals = {}
        for (key, model), values in self._counters.read_frontends(metrics.USAGE).items():
            requests, prompt, completion, cached, running, running_prompt, running_completion = map(int, values)
            totals[key, model] = Counts(
                requests + running, prompt + running_prompt, completion + running_completion, cached
            )
        self.accounts.observe(totals, self._today())

    async def _write(self, reads_spending: bool) -> None:
        accounts = self.accounts
        try:
            while True:
                day, totals = accounts.next_write()
                today = accounts.day
                spent_on = today if reads_spending else None
                work = partial(_write_and_read, accounts.run, day, totals, dict(accounts.written), spent_on)
                accounts.wrote(day, totals, await self.database.transact(work, write=bool(totals)), today)
                self.problem = ""
                self._knows_spending = reads_spending
                if day == today:
                    return
        except DatabaseError as error:
            self.problem = error.cause
        finally:
            self.writing = None


def _write_and_read(
    run: str, day: date, totals: ledger.Totals, written: ledger.Totals, today: date | None, sql: Sql
) -> dict[str, Spent]:
    ledger.write(sql, run, day, totals, written)
    return ledger.spending(sql, today) if today else {}
