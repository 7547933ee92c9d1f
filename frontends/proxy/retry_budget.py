"""Holds retries after error replies to a share of the traffic, so that they cannot deepen an overload."""

_SHARE = 0.2
_MAX_BALANCE = 20.0
_FLOOR = 10.0
_FLOOR_PER_SECOND = 0.5


class RetryBudget:
    def __init__(self) -> None:
        self.requests = 0  # since the last `spend`; each exchange adds itself
        self._balance = _FLOOR
        self._spent_at = 0.0

    def spend(self, now: float) -> bool:
        refilled = min(self._balance + (now - self._spent_at) * _FLOOR_PER_SECOND, _FLOOR)
        self._balance = min(max(self._balance, refilled) + self.requests * _SHARE, _MAX_BALANCE)
        self.requests = 0
        self._spent_at = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
