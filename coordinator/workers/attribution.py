"""Decides whether a failed request counts against its worker. No I/O.

Some engines answer a client's mistake with a 500, and such a request fails on every worker that it is retried
on. So a failure is held until the request's fate is known:

- another worker serves the request: each worker that failed it is blamed;
- it ends after failing on several workers: none is blamed;
- it ends after failing on one worker: that worker is blamed.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

# A request that has no new selection this long after a failure has ended.
RETRY_SECONDS = 0.2
# A retry that has run this long without failing counts as served, since a mistake is refused at once.
SERVED_SECONDS = 2.0
# A flood of bad requests spends the retry budget, and each then fails on one worker only. So for this long after
# a request has failed on several workers, those workers are blamed only for requests that another one serves.
EXCUSED_SECONDS = 10.0

R = TypeVar("R", bound=Hashable)


class _Attempt(NamedTuple):
    worker_id: str
    incarnation: int
    serial: int  # numbers all failures in order


@dataclass
class _Failures:
    last_at: float = 0.0
    attempts: list[_Attempt] = field(default_factory=list)


class FailureAttribution(Generic[R]):
    """Holds the failures of requests, which the caller names by any `R`, and passes on those that count."""

    def __init__(self, is_active: Callable[[R], bool], blame: Callable[[str, int, float], None]) -> None:
        """`is_active`: whether a request runs or waits. `blame` takes a worker's id, its incarnation and the time."""
        self.undecided: dict[R, _Failures] = {}
        self._is_active = is_active
        self._blame = blame
        self._serial = 0
        self._succeeded_after: dict[str, int] = {}  # by worker: the last failure's serial at its latest success
        self._excused_until: dict[str, float] = {}

    def failed(self, request: R, worker_id: str, incarnation: int, now: float) -> None:
        self._serial += 1
        failures = self.undecided.setdefault(request, _Failures())
        failures.last_at = now
        failures.attempts.append(_Attempt(worker_id, incarnation, self._serial))

    def workers_succeeded(self, worker_ids: Iterable[str]) -> None:
        """Drops those workers' held failures, because only failures in a row count."""
        if self.undecided:
            self._succeeded_after.update(dict.fromkeys(worker_ids, self._serial))

    def blame_workers(self, request: R, now: float) -> None:
        """Counts the held failures of a request. Call it when another worker has served that request."""
        for worker_id, incarnation, serial in self.undecided.pop(request).attempts:
            if serial > self._succeeded_after.get(worker_id, 0):
                self._blame(worker_id, incarnation, now)

    def tick(self, now: float) -> None:
        self._excused_until = {worker_id: until for worker_id, until in self._excused_until.items() if until > now}
        for request, failures in list(self.undecided.items()):
            workers = {attempt.worker_id for attempt in failures.attempts}
            is_active = self._is_active(request)
            if now - failures.last_at < (SERVED_SECONDS if is_active else RETRY_SECONDS):
                continue
            if is_active or (len(workers) == 1 and workers.isdisjoint(self._excused_until)):
                self.blame_workers(request, now)
                continue
            del self.undecided[request]
            if len(workers) > 1:
                self._excused_until.update(dict.fromkeys(workers, now + EXCUSED_SECONDS))
        if not self.undecided:
            self._succeeded_after.clear()
