"""The responses that this frontend is making."""

from frontends.responses.run import Run
from frontends.store.leases import LeasedRuns


class Runs(LeasedRuns[Run]):
    def keep_alive(self, now: float, interval: float) -> None:
        for run in self._runs.values():
            run.answer.keep_alive(now, interval)
