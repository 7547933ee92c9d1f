"""Stop strings, which may start in one token and end in another."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, but for an ending that may yet turn out to be the start of a stop string."""

    __slots__ = ("_stops", "_keep_stop", "_matched", "held", "stopped")

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        # How much of each stop the text ends with. Searching on from there keeps a character's cost constant.
        self._matched = [0] * len(stops)
        self.held = ""  # belongs to the reply if that ends for another reason
        self.stopped: str | None = None  # the stop string that was found

    def add(self, text: str, may_stop: bool = True) -> str:
        """Without `may_stop`, a stop string that ends in this text is passed on like any other text."""
        starts = [len(self.held) - matched for matched in self._matched]
        text = self.held + text
        searches = list(zip(self._stops, starts, strict=True))
        found = [(at, len(stop)) for stop, start in searches if (at := text.find(stop, start)) >= 0]
        if found and may_stop:
            at, length = min(found)
            self.held = ""
            self.stopped = text[at : at + length]
            return text[: at + length if self._keep_stop else at]
        self._matched = [overlap(text, stop, start) for stop, start in searches]
        safe = len(text) - max(self._matched)
        self.held = text[safe:]
        return text[:safe]


def overlap(text: str, stop: str, start: int) -> int:
    """The length of the longest ending of `text[start:]` with which `stop` begins, short of the whole of `stop`."""
    start = max(start, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return len(text) - start
        start += 1
    return 0
