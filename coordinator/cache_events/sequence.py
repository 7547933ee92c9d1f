"""Puts a publisher's numbered batches in order, across gaps, replays and restarts."""

from coordinator.cache_events.events import Apply, Cleared, decode_batch

_REMEMBERED = 2**15


class Sequencer:
    def __init__(self, apply: Apply) -> None:
        self._apply = apply
        self.expected = 0
        # Batches that a replay brought and the live stream may yet repeat.
        self._replayed: dict[int, int] = {}

    def is_gap(self, number: int, payload: bytes) -> bool:
        """For a live batch, ahead of `live`: whether to ask for a replay from `expected`."""
        if number < self.expected and self._replayed.get(number) != hash(payload):
            self.expected, self._replayed = 0, {}  # The publisher has restarted.
            self._apply([Cleared()])
        return number > self.expected

    def live(self, number: int, payload: bytes) -> None:
        if number >= self.expected:
            self._replayed = {}
            self._take(number, payload)

    def replayed(self, number: int, payload: bytes) -> None:
        if number >= self.expected:
            if len(self._replayed) < _REMEMBERED:
                self._replayed[number] = hash(payload)
            self._take(number, payload)

    def _take(self, number: int, payload: bytes) -> None:
        if number > self.expected > 0:
            self._apply([Cleared()])  # A lost batch may have removed anything.
        self.expected = number + 1
        self._apply(decode_batch(payload))
