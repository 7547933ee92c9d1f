"""The load that an engine reports of itself."""

from typing import NamedTuple

POLL_SECONDS = 0.5  # for an engine that has work from elsewhere
LOAD_TIMEOUT = 2.0
MAX_REQUESTS = 2**20  # No engine holds more, so a larger count is taken as a fault.


class EngineLoad(NamedTuple):
    """The requests of one DP rank, whoever sent them."""

    running: int
    waiting: int

    @property
    def is_sane(self) -> bool:
        return 0 <= self.running <= MAX_REQUESTS and 0 <= self.waiting <= MAX_REQUESTS
