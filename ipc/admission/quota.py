"""One API key's limits: requests in flight, requests and tokens in any minute, and tokens in a day or a month."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from ipc.keys import Allowance, KeyLimits, utc_text
from ipc.link import Finish

_MINUTE = 60.0
# Uses that are this many seconds apart or less share one entry, which bounds the size of a window.
_RESOLUTION = 0.1


@dataclass(slots=True)
class _Use:
    first_at: float
    last_at: float
    amount: int


SavedWindows = tuple[list[_Use], list[_Use]]  # of requests, and of tokens


class _Window:
    """A sum over the last minute."""

    def __init__(self) -> None:
        self._uses: deque[_Use] = deque()
        self._total = 0

    def add(self, amount: int, now: float) -> _Use:
        self._expire(now)
        if not self._uses or now - self._uses[-1].first_at > _RESOLUTION:
            self._uses.append(_Use(now, now, 0))
        use = self._uses[-1]
        use.last_at = now
        use.amount += amount
        self._total += amount
        return use

    def save(self) -> list[_Use]:
        return list(self._uses)

    def restore(self, uses: list[_Use]) -> None:
        self._uses.extendleft(reversed(uses))
        self._total += sum(use.amount for use in uses)

    def give_back(self, use: _Use, amount: int) -> None:
        amount = min(amount, use.amount)
        use.amount -= amount
        self._total -= amount

    def wait(self, amount: int, limit: int, now: float) -> int:
        """The seconds until `amount` more fits. More than the whole limit fits an empty window."""
        self._expire(now)
        excess = self._total + min(amount, limit) - limit
        if excess > 0:
            for use in self._uses:
                excess -= use.amount
                if excess <= 0:
                    return max(1, ceil(use.last_at + _MINUTE - now))
        return 0

    def _expire(self, now: float) -> None:
        while self._uses and self._uses[0].last_at + _MINUTE <= now:
            self.give_back(self._uses[0], self._uses[0].amount)
            self._uses.popleft()


@dataclass(slots=True)
class Charge:
    """What one request was charged on arrival. The uses are None if an earlier attempt paid."""

    quota: "Quota"
    tokens: int
    request_use: _Use | None = None
    token_use: _Use | None = None


class ExceededLimit(NamedTuple):
    description: str
    retry_after: int  # seconds


class Quota:
    """What one API key has used, against its limits."""

    def __init__(self, limits: KeyLimits) -> None:
        self.limits = limits
        self._in_flight = 0  # waiting requests too
        self._requests = _Window()
        self._tokens = _Window()
        self._allowances: Sequence[Allowance] = ()
        self._clock_offset = 0.0
        self._settled_tokens = 0  # since the allowances were set

    def set_allowances(self, allowances: Sequence[Allowance], clock_offset: float) -> None:
        """`clock_offset` turns Unix time into that of `now`."""
        self._allowances = allowances
        self._clock_offset = clock_offset
        self._settled_tokens = 0

    def save_windows(self) -> SavedWindows:
        """The monotonic clock is the same for all of a machine's processes, so another one can go on with these."""
        limits = self.limits
        return (
            self._requests.save() if limits.requests_per_minute else [],
            self._tokens.save() if limits.tokens_per_minute else [],
        )

    def restore_windows(self, saved: SavedWindows) -> None:
        self._requests.restore(saved[0])
        self._tokens.restore(saved[1])

    def exceeded_limit(self, tokens: int, now: float) -> ExceededLimit | None:
        """The limit that one more request would exceed, if any."""
        limits = self.limits
        for allowance in self._allowances:
            wait = ceil(allowance.resets_at + self._clock_offset - now)
            if allowance.tokens <= self._settled_tokens and wait > 0:
                return ExceededLimit(
                    f"{allowance.limit}, which it has used; that resets at {utc_text(allowance.resets_at)}", wait
                )
        if limits.requests_per_minute and (wait := self._requests.wait(1, limits.requests_per_minute, now)):
            return ExceededLimit(f"{limits.requests_per_minute} requests a minute; it has room again in {wait} s", wait)
        if limits.tokens_per_minute and (wait := self._tokens.wait(max(1, tokens), limits.tokens_per_minute, now)):
            return ExceededLimit(f"{limits.tokens_per_minute} tokens a minute; it has room again in {wait} s", wait)
        if limits.max_in_flight and self._in_flight >= limits.max_in_flight:
            return ExceededLimit(f"{limits.max_in_flight} requests in flight", 1)
        return None

    def charge(self, tokens: int, now: float) -> Charge:
        self._in_flight += 1
        return Charge(self, tokens, self._requests.add(1, now), self._tokens.add(tokens, now))

    def hold(self, tokens: int) -> Charge:
        """Counts a request that was admitted before as in flight."""
        self._in_flight += 1
        return Charge(self, tokens)

    def settle(self, charge: Charge, finish: Finish, now: float) -> None:
        """Replaces the estimate with what the worker reported."""
        self._in_flight -= 1
        prompt = finish.prompt_tokens if finish.prompt_tokens >= 0 else charge.tokens
        extra = prompt + max(0, finish.completion_tokens) - charge.tokens
        self._settled_tokens += max(0, finish.prompt_tokens) + max(0, finish.completion_tokens)
        if extra > 0:
            self._tokens.add(extra, now)
        elif charge.token_use:
            self._tokens.give_back(charge.token_use, -extra)

    def refund(self, charge: Charge) -> None:
        """Undoes the charge of a request that never reached a worker."""
        self._in_flight -= 1
        if charge.request_use and charge.token_use:
            self._requests.give_back(charge.request_use, 1)
            self._tokens.give_back(charge.token_use, charge.tokens)
