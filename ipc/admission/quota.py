"""One API key's limits: requests in flight, and requests and tokens in any minute."""

from collections import deque
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from ipc.link import Finish
from ipc.settings.routing import KeyLimits

_MINUTE = 60.0
# Uses that are this many seconds apart or less share one entry, which bounds the size of a window.
_RESOLUTION = 0.1


@dataclass(slots=True)
class _Use:
    first_at: float
    last_at: float
    amount: int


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

    def exceeded_limit(self, tokens: int, now: float) -> ExceededLimit | None:
        """The limit that one more request would exceed, if any."""
        limits = self.limits
        if limits.requests_per_minute and (wait := self._requests.wait(1, limits.requests_per_minute, now)):
            return ExceededLimit(f"{limits.requests_per_minute} requests a minute", wait)
        if limits.tokens_per_minute and (wait := self._tokens.wait(max(1, tokens), limits.tokens_per_minute, now)):
            return ExceededLimit(f"{limits.tokens_per_minute} tokens a minute", wait)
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
