"""The ledger and the budgets through midnights, outages and lost answers, on a real SQLite file."""

import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta

import msgspec
import pytest

from coordinator.keys import ledger
from coordinator.keys.accounts import Accounts
from coordinator.keys.ledger import Counts
from fleet.cli.usage import _as_text
from ipc.database.schema import migrate
from ipc.database.sqlite import Sqlite
from ipc.keys import KeyLimits, KeyRules

LIMITS = {key: KeyLimits(tokens_per_day=10**6, tokens_per_month=10**6) for key in "ab"}


@pytest.fixture
def sql(tmp_path):
    database = Sqlite(tmp_path / "store.sqlite")
    database.connect()
    migrate(database)
    with database._connection:
        database._sql("BEGIN")
        yield database._sql
    database.close()


@pytest.mark.parametrize("seed", range(20))
def test_each_token_is_counted_once_on_its_own_day_whatever_becomes_of_the_writes(sql, seed):
    rng = random.Random(seed)
    day = date(2027, 1, 28)
    accounts = Accounts(run="run", day=day)
    totals = {}
    truth = Counter()

    def write(is_answered=True):
        written_day, changed = accounts.next_write()
        ledger.write(sql, accounts.run, written_day, changed, accounts.written)
        if is_answered:
            accounts.wrote(written_day, changed, ledger.spending(sql, day), day)

    for _ in range(150):
        day += timedelta(days=rng.random() < 0.06)
        key, tokens = rng.choice("ab"), rng.randrange(100)
        before = totals.get((key, "m"), Counts())
        totals[key, "m"] = Counts(before.requests + 1, before.prompt_tokens + tokens)
        truth[key, day] += tokens
        accounts.observe(totals, day)
        if rng.random() < 0.3:
            write(is_answered=rng.random() < 0.7)
        if rng.random() < 0.1:  # Another coordinator takes over.
            accounts = msgspec.msgpack.decode(msgspec.msgpack.encode(accounts), type=Accounts)
        month, today = accounts.allowances(LIMITS)[key]
        assert 10**6 - today.tokens == truth[key, day]
        assert 10**6 - month.tokens == sum(n for (k, d), n in truth.items() if (k, d.month) == (key, day.month))
    while accounts.closed_days or accounts.next_write()[1]:
        write()
    rows = ledger.read(sql, date.min, date.max)
    assert {(row["key"], date.fromisoformat(row["day"])): row["prompt_tokens"] for row in rows} == truth


def test_a_new_store_gets_only_what_the_last_one_lacks(sql):
    day = date(2027, 1, 28)
    ledger.write(sql, "run", day, {("a", "m"): Counts(4, 4000)}, written={("a", "m"): Counts(3, 3000)})
    assert ledger.spending(sql, day) == {"a": (1000, 1000)}


def test_budgets_reset_at_midnight_and_at_the_months_end():
    month, today = Accounts(run="run", day=date(2027, 12, 15)).allowances(LIMITS)["a"]
    resets = [datetime.fromtimestamp(allowance.resets_at, UTC).isoformat() for allowance in (today, month)]
    assert resets == ["2027-12-16T00:00:00+00:00", "2028-01-01T00:00:00+00:00"]


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("2027-06-30", "2027-07-01T00:00"),
        ("2027-06-30T12:00+02:00", "2027-06-30T10:00"),
        ("2027-06-30 12:00", "2027-06-30T12:00"),
    ],
)
def test_a_key_lasts_through_its_last_day(text, end):
    assert KeyRules(expires=text).expires_at == datetime.fromisoformat(end).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a", "\ta", " =a", "007", "1e5", "TRUE", "mar-1"])
def test_a_name_that_a_spreadsheet_would_change_is_marked_as_text(name):
    assert (_as_text(name), _as_text("marketing")) == (f"'{name}", "marketing")
