"""Joins the added keys, the ledger and the router's limits, and carries their state to the next coordinator."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import date

import msgspec
from msgspec import Struct

from coordinator.keys.accounts import Accounts
from coordinator.keys.added import KeyStore
from coordinator.keys.usage import UsageRecorder
from coordinator.routing.router import Router
from ipc.child import Child
from ipc.counters import CounterReader
from ipc.database.opening import database_thread, may_hold_data
from ipc.keys import Allowance, KeyLimits
from ipc.rundir import QUOTAS_FILE
from ipc.settings.coordinator import CoordinatorSettings
from ipc.shared_limits import COORDINATOR, SharedLimits, Terms
from ipc.state_file import StateFile

_SAMPLE_SECONDS = 0.35  # So every second tick of the coordinator takes a sample.
_FIRST_READ_SECONDS = 0.5


class _SavedUse(Struct):
    last_at: float
    amount: int


class _Saved(Struct):
    accounts: Accounts
    # Of requests and of tokens, by key. Only earlier releases fill it: the windows are now in shared memory.
    windows: dict[str, tuple[list[_SavedUse], list[_SavedUse]]]


class KeyService:
    """`on_keys` is called when the added keys have changed, and `on_change` when `spent` has."""

    def __init__(
        self,
        child: Child[CoordinatorSettings],
        router: Router,
        on_keys: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        self.spent: dict[str, Allowance] = {}  # the keys that have nothing left, for frontends that route alone
        self._settings = settings = child.settings
        self._admission = router.admission
        self._shared = SharedLimits(child.boot.counters_fd, COORDINATOR)
        self._admission.open_window = self._shared.open_window
        self._terms = Terms()
        self._local_admissions_until = 0.0
        self._on_keys = on_keys
        self._on_change = on_change
        self._file = StateFile(child.run_dir.path / QUOTAS_FILE, _Saved)
        counters = CounterReader(child.boot.counters_fd)
        fresh = _Saved(Accounts(run=child.counters.run_id(), day=date.min), {})
        saved = self._file.read_or(fresh)
        # A fleet of an earlier release does not remove the file, so it may be another run's.
        self._saved = saved if saved.accounts.run == fresh.accounts.run else fresh
        self._run_dir = str(child.run_dir.path)
        self._last_saved = b""
        self._sample_at = 0.0
        database = database_thread(settings.store, self._state_dir)
        self.store = KeyStore(database, self._state_dir, on_keys)
        self.usage = UsageRecorder(counters, database, self._saved.accounts)

    @property
    def limits(self) -> dict[str, KeyLimits]:
        """Of every key that has any."""
        added = {key.name: key.rules.limits for key in self.store.keys.keys}
        return {name: limits for name, limits in added.items() if limits != KeyLimits()} | self._settings.key_limits

    @property
    def has_store(self) -> bool:
        return may_hold_data(self._settings.store, self._state_dir)

    @property
    def _is_shared(self) -> bool:
        """Whether other nodes may write to the store."""
        return self._settings.store.url is not None

    @property
    def _state_dir(self) -> str:
        """Settings that an earlier release has planned name none. The reload that completes the upgrade brings it."""
        return self._settings.state_dir or self._run_dir

    async def start(self) -> None:
        """Call it once the router has its limits. It waits only briefly for the store."""
        self._adopt_saved_windows()
        if self.has_store:
            await asyncio.wait([self.store.refresh()], timeout=_FIRST_READ_SECONDS)
        self._sample(time.monotonic())
        if self.usage.writing:  # It also reads what the keys have spent.
            await asyncio.wait([self.usage.writing], timeout=_FIRST_READ_SECONDS)
            self._sample(time.monotonic())

    def configure(self, settings: CoordinatorSettings) -> None:
        has_moved = (settings.store.url, settings.state_dir) != (self._settings.store.url, self._settings.state_dir)
        self._settings = settings
        self._sample_at = 0.0
        if has_moved:
            self._closing = asyncio.create_task(self.store.database.close())
            database = database_thread(settings.store, self._state_dir)
            self.store = KeyStore(database, self._state_dir, self._on_keys)
            self.store.refresh()
            self.usage.move_to(database)

    def set_frontends(self, of_node: int, of_cluster: int) -> None:
        self._terms.node_frontends = max(1, of_node)
        self._terms.cluster_frontends = max(1, of_node, of_cluster)
        self._shared.write(self._terms, time.monotonic())

    def count_local_admissions(self, now: float) -> None:
        """Counts what this node's frontends have admitted by themselves against the windows and the budgets."""
        until = self._shared.last_load_at()
        if until == self._local_admissions_until:
            return
        self._local_admissions_until = until
        for key, quota in self._admission.quotas.items():
            if quota.limits.requests_per_minute:
                quota.requests.set_elsewhere(self._shared.frontends_uses(key, "requests", now))
            if quota.limits.tokens_per_minute:
                quota.tokens.set_elsewhere(self._shared.frontends_uses(key, "tokens", now))
        self._sample(now)

    def tick(self, now: float) -> None:
        self.count_local_admissions(now)
        if now >= self._sample_at:
            if self._is_shared or self.store.problem:
                self.store.refresh()
            self._sample(now)
        self._save()

    def warnings(self) -> Iterator[str]:
        if self.usage.problem:
            yield f"usage is not being stored (the store {self.usage.problem}); it is kept in memory meanwhile"
        if self.store.problem and self.store.keys.are_required:
            yield f"added keys cannot be read (the store {self.store.problem}); the last known ones apply"
        elif self.store.problem and self._is_shared:
            yield f"added keys cannot be read (the store {self.store.problem}); this node knows of none"
        if self._settings.node and not self._is_shared and any(self._has_budgets()):
            yield "budgets count only the deciding node's requests; give the cluster one store, with `store.url`"

    async def close(self) -> None:
        await self.usage.flush()
        self._save()
        await self.store.database.close()

    def _has_budgets(self) -> Iterator[bool]:
        return (bool(limit.tokens_per_day or limit.tokens_per_month) for limit in self.limits.values())

    def _sample(self, now: float) -> None:
        self._sample_at = now + _SAMPLE_SECONDS
        allowances = self.usage.sample(self.limits, self._is_shared)
        self._admission.set_allowances(allowances, now - time.time())
        self._leave_budgets(allowances, now)
        spent = {
            name: msgspec.structs.replace(empty[0], tokens=0)
            for name, own in allowances.items()
            if (empty := [allowance for allowance in own if allowance.tokens <= 0])
        }
        if spent != self.spent:
            self.spent = spent
            self._on_change()

    def _leave_budgets(self, allowances: dict[str, tuple[Allowance, ...]], now: float) -> None:
        """States each budget in terms of the usage counters, which frontends can follow without a coordinator."""
        used: Counter[str] = Counter()
        for (key, _), counts in self.usage.accounts.totals.items():
            used[key] += counts.tokens
        self._terms.budgets = {
            key: tuple(msgspec.structs.replace(left, tokens=left.tokens + used[key]) for left in own)
            for key, own in allowances.items()
        }
        self._shared.write(self._terms, now)

    def _adopt_saved_windows(self) -> None:
        for key, saved in self._saved.windows.items():
            if quota := self._admission.quotas.get(key):
                for window, uses in zip((quota.requests, quota.tokens), saved, strict=True):
                    for use in uses:
                        window.add(use.amount, use.last_at)

    def _save(self) -> None:
        state = _Saved(self.usage.accounts, {})
        encoded = msgspec.msgpack.encode(state)
        if encoded != self._last_saved or not self._file.path.exists():
            self._last_saved = encoded
            with contextlib.suppress(OSError):  # The next coordinator then learns the budgets from the store.
                self._file.write(state)
