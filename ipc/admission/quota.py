"""One API key's limits: requests in flight, requests and tokens in any minute, and tokens in a day or a month."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from ipc.admission.window import Window
from ipc.keys import Allowance, KeyLimits, utc_text
from ipc.link import Finish


@dataclass(slots=True)
class Charge:
    """What one request was charged on arrival."""

    quota: "Quota"
    tokens: int
    charged_at: float | None = None  # None: an earlier attempt paid


class ExceededLimit(NamedTuple):
    description: str
    retry_after: int  # seconds


class Quota:
    """What one API key has used, against its limits."""

    def __init__(self, limits: KeyLimits, requests: Window, tokens: Window) -> None:
        self.limits = limits
        self.in_flight = 0  # waiting requests too
        self.in_flight_elsewhere = 0
        self.requests = requests
        self.tokens = tokens
        self._allowances: Sequence[Allowance] = ()
        self._clock_offset = 0.0
        self._settled_tokens = 0  # since the allowances were set

    def set_allowances(self, allowances: Sequence[Allowance], clock_offset: float) -> None:
        """`clock_offset` turns Unix time into that of `now`."""
        self._allowances = allowances
        self._clock_offset = clock_offset
        self._settled_tokens = 0

    def exceeded_limit(self, tokens: int, now: float) -> ExceededLimit | None:
        """The limit that one more request would exceed, if any."""
        limits = self.limits
        for allowance in self._allowances:
            wait = ceil(allowance.resets_at + self._clock_offset - now)
            if allowance.tokens <= self._settled_tokens and wait > 0:
                return ExceededLimit(
                    f"{allowance.limit}, which it has used; that resets at {utc_text(allowance.resets_at)}", wait
                )
        if limits.requests_per_minute and (wait := self.requests.wait(1, limits.requests_per_minute, now)):
            return ExceededLimit(f"{limits.requests_per_minute} requests a minute; it has room again in {wait} s", wait)
        if limits.tokens_per_minute and (wait := self.tokens.wait(max(1, tokens), limits.tokens_per_minute, now)):
            return ExceededLimit(f"{limits.tokens_per_minute} tokens a minute; it has room again in {wait} s", wait)
        if limits.max_in_flight and self.in_flight + self.in_flight_elsewhere >= limits.max_in_flight:
            return ExceededLimit(f"{limits.max_in_flight} requests in flight", 1)
        return None

    def charge(self, tokens: int, now: float) -> Charge:
        self.in_flight += 1
        self.requests.add(1, now)
        self.tokens.add(tokens, now)
        return Charge(self, tokens, now)

    def hold(self, tokens: int) -> Charge:
        """Counts a request that was admitted before as in flight."""
        self.in_flight += 1
        return Charge(self, tokens)

    def settle(self, charge: Charge, finish: Finish, now: float) -> None:
        """Replaces the estimate with what the worker reported."""
        self.in_flight -= 1
        prompt = finish.prompt_tokens if finish.prompt_tokens >= 0 else charge.tokens
        extra = prompt + max(0, finish.completion_tokens) - charge.tokens
        self._settled_tokens += max(0, finish.prompt_tokens) + max(0, finish.completion_tokens)
        if extra > 0:
            self.tokens.add(extra, now)
        elif charge.charged_at is not None:
            self.tokens.give_back(-extra, charge.charged_at)

    def refund(self, charge: Charge) -> None:
        """Undoes the charge of a request that never reached a worker."""
        self.in_flight -= 1
        if charge.charged_at is not None:
            self.requests.give_back(1, charge.charged_at)
            self.tokens.give_back(charge.tokens, charge.charged_at)
