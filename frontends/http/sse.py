"""Server-sent events: where they end, whatever the line ends and the chunking, and what they carry."""

import re

DONE = b"[DONE]"  # the data of an OpenAI stream's last event
_EVENT = re.compile(rb".*?(?:\r\n|\r(?!\n)|\n){2}|.+", re.DOTALL)
# Any two line ends in a row contain one of these.
_BLANK_LINES = (b"\n\n", b"\n\r", b"\r\r")


class SseFramer:
    """Lets whole events through at once and holds back only the start of an unfinished one."""

    __slots__ = ("pending", "after_cr")

    def __init__(self) -> None:
        self.pending = bytearray()
        self.after_cr = False  # The last event ended in CR, so an LF that follows is still part of it.

    def feed(self, data: bytes) -> bytes:
        if not data:
            return b""
        line_feed = b"\n" if self.after_cr and data[:1] == b"\n" else b""
        pending = self.pending
        if not (pending or line_feed) and data.endswith(b"\n\n"):  # the usual read, of whole events
            self.after_cr = False
            return data
        start = max(len(pending) - 1, 0)
        pending += data[len(line_feed) :]
        end = max(pending.rfind(blank, start) for blank in _BLANK_LINES) + 2
        if end < 2:
            self.after_cr = False
            return line_feed
        end += pending[end - 1 : end + 1] == b"\r\n"
        whole = bytes(pending[:end])
        del pending[:end]
        self.after_cr = not pending and whole.endswith(b"\r")
        return line_feed + whole


def split_events(events: bytes) -> list[bytes]:
    """Each event with its closing blank line; joined, they are the input."""
    if events.find(b"\r") >= 0:
        return _EVENT.findall(events)
    *whole, rest = events.split(b"\n\n")
    return [event + b"\n\n" for event in whole] + ([rest] if rest else [])


def data_of(event: bytes) -> bytes | None:
    """None for an event with no data, such as a comment."""
    if event.startswith(b"data: ") and len(line := event.rstrip(b"\n").splitlines()) == 1:
        return line[0][6:]  # the usual event, of one line
    lines = [line[5:].removeprefix(b" ") for line in event.splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


def event_of(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
