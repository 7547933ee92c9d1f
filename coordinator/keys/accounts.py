"""What is in the ledger, what has yet to be written to it, and so what each key has left. No I/O."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta

from msgspec import Struct

from coordinator.keys.ledger import Counts, Spent, Totals
from ipc.keys import Allowance, KeyLimits


class Accounts(Struct, kw_only=True):
    """It is saved for the next coordinator, which then knows the budgets even if the store is away."""

    run: str
    day: date  # of the latest totals
    totals: dict[tuple[str, str], Counts] = {}  # of this run, as last read
    written: dict[tuple[str, str], Counts] = {}  # the totals that the ledger is known to hold
    # The totals at the end of each earlier day that the ledger does not hold yet, oldest first.
    closed_days: list[tuple[date, dict[tuple[str, str], Counts]]] = []
    spent: dict[str, Spent] = {}  # by key, as the ledger had it when it held `written`

    def observe(self, totals: Totals, day: date) -> None:
        if day > self.day:
            if self.totals != self.written:
                self.closed_days.append((self.day, self.totals))
            is_same_month = (day.year, day.month) == (self.day.year, self.day.month)
            self.spent = {key: Spent(0, spent.month * is_same_month) for key, spent in self.spent.items()}
            self.day = day
        self.totals = dict(totals)

    def next_write(self) -> tuple[date, dict[tuple[str, str], Counts]]:
        """The oldest day that the ledger lacks, with the totals at its end that the ledger may not hold."""
        day, totals = self.closed_days[0] if self.closed_days else (self.day, self.totals)
        return day, {name: counts for name, counts in totals.items() if self.written.get(name) != counts}

    def wrote(self, day: date, totals: Totals, spent: dict[str, Spent], spent_on: date) -> None:
        self.written |= totals
        if self.closed_days and self.closed_days[0] == (day, self.written):
            del self.closed_days[0]
        if spent_on == self.day:
            self.spent = spent

    def allowances(self, limits: Mapping[str, KeyLimits]) -> dict[str, tuple[Allowance, ...]]:
        """For each key that has a budget."""
        month_start = self.day.replace(day=1)
        next_month = (month_start + timedelta(days=32)).replace(day=1)
        today = self._unwritten_since(self.day)
        this_month = self._unwritten_since(month_start)
        found = {}
        for key, limit in limits.items():
            spent = self.spent.get(key, Spent())
            periods = (
                (limit.tokens_per_month, "month", spent.month + this_month[key], next_month),
                (limit.tokens_per_day, "day", spent.day + today[key], self.day + timedelta(days=1)),
            )
            if limit.tokens_per_day or limit.tokens_per_month:
                found[key] = tuple(
                    Allowance(
                        f"{budget} tokens a {period}", budget - used, datetime.combine(end, time(), UTC).timestamp()
                    )
                    for budget, period, used, end in periods
                    if budget
                )
        return found

    def _unwritten_since(self, first: date) -> Counter[str]:
        before = next((totals for day, totals in reversed(self.closed_days) if day < first), self.written)
        tokens: Counter[str] = Counter()
        for name, counts in self.totals.items():
            tokens[name[0]] += counts.tokens - before.get(name, Counts()).tokens
        return tokens
