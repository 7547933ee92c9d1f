"""Estimates the work that reaches an engine without passing the router.

Engines report how many requests they have, but not how large those are. So the count gives the load on decoding, and
the lateness of our own first tokens gives the prompt work.
"""

from msgspec import Struct, field

from coordinator.routing.estimation.averages import Mean

_REPORT_WEIGHT = 0.25  # of the latest report, against the earlier ones
_NEGLIGIBLE_REQUESTS = 0.01
# The measured delay fades with each report, so that an engine that is avoided gets tried again.
_DELAY_KEPT = 0.99


class OutsideLoad(Struct):
    """Of one worker."""

    requests: float = 0.0  # smoothed
    delay: Mean = field(default_factory=lambda: Mean(16))  # in prompt tokens

    @property
    def prompt_tokens(self) -> float:
        """The outside prompt work that a new request should expect to wait for."""
        return max(0.0, self.delay.value) * min(1.0, self.requests)

    def add_report(self, requests: int) -> None:
        self.requests += (requests - self.requests) * _REPORT_WEIGHT
        if self.requests < _NEGLIGIBLE_REQUESTS:
            self.requests = 0.0
        self.delay.value *= _DELAY_KEPT
