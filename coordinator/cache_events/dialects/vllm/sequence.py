"""Puts a publisher's numbered batches in order, across gaps, replays and restarts."""

from coordinator.cache_events.dialects.vllm.decoding import decode_batch
from coordinator.cache_events.events import Apply, Cleared, Warn

_MAX_REPLAYED = 2**15


class Sequencer:
    """Applies each batch once, and clears the worker's entries when a batch is lost for good."""

    def __init__(self, apply: Apply, warn: Warn) -> None:
        self._apply = apply
        self._warn = warn
        self.expected = 0
        # The hashes of replayed batches, by number. They tell a repeat on the live stream from a restarted publisher.
        self._replayed: dict[int, int] = {}

    def is_gap(self, number: int, payload: bytes) -> bool:
        """Whether to ask for a replay from `expected`. Call it for each live batch, before `live`."""
        if number < self.expected and self._replayed.get(number) != hash(payload):
            self.expected = 0  # The publisher has restarted.
            self._replayed = {}
            self._apply([Cleared()])
        return number > self.expected

    def live(self, number: int, payload: bytes) -> None:
        if number >= self.expected:
            self._replayed = {}
            self._take(number, payload)

    def replayed(self, number: int, payload: bytes) -> None:
        if number >= self.expected:
            if len(self._replayed) < _MAX_REPLAYED:
                self._replayed[number] = hash(payload)
            self._take(number, payload)

    def _take(self, number: int, payload: bytes) -> None:
        if number > self.expected > 0:
            self._apply([Cleared()])  # A lost batch may have removed anything.
        self.expected = number + 1
        self._apply(decode_batch(payload, self._warn))
