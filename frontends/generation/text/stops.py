"""Stop strings, which may start in one token and end in another."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, but for an ending that may yet turn out to be the start of a stop string."""

    __slots__ = ("_stops", "_keep_stop", "held", "stopped")

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self.held = ""  # belongs to the reply if that ends for another reason
        self.stopped = False

    def add(self, text: str) -> str:
        text = self.held + text
        matches = [(start, len(stop)) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            start, length = min(matches)
            self.held, self.stopped = "", True
            return text[: start + length if self._keep_stop else start]
        safe = min(_first_possible_start(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe]


def _first_possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
