"""Takes the chat reply from the proxy. An event is translated and passed on within the engine's read callback."""

import asyncio
import io
import re
from collections import deque
from urllib.parse import unquote

from frontends.api.errors import ApiError
from frontends.api.translation import read_completions, read_error
from frontends.http.headers import lines_of, pairs, value_in
from frontends.http.messages import WholeReply
from frontends.memory.budget import Claim
from frontends.responses.answer import Answer
from frontends.responses.builder import ResponseBuilder

# How much of a stream one turn of the event loop translates. A tool call that was held back comes all at once.
_TURN_BYTES = 2**16
_LONG_OUTPUT_BYTES = 2**18  # A stream with less is never ended because other requests have used the budget up.
_BLANK_LINE = re.compile(rb"\n\r?\n")


class ChatSink:
    """A `Sink`. The proxy writes only whole events to it."""

    def __init__(self, builder: ResponseBuilder, answer: Answer, claim: Claim) -> None:
        """`claim` grows with the reply."""
        self.ended = asyncio.Event()
        self.error: ApiError | None = None
        self.refusal: WholeReply | None = None  # the error, if it came as a reply
        self.whole: bytes | None = None  # a reply that did not stream, which the builder has yet to read
        self._builder = builder
        self._claim = claim
        self._answer = answer
        self._status = 0
        self._headers = b""
        self._relaying_events = False
        self._body = io.BytesIO()
        self._backlog: deque[bytes] = deque()  # events that wait for a later turn
        self._is_complete = False

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        self.start(status, headers, len(body))
        self.write(body)
        self.end()

    def start(self, status: int, headers: bytes, length: int | None) -> None:
        if self.ended.is_set():
            return
        self._status = status
        self._headers = headers
        self._answer.headers = lines_of(pair for pair in pairs(headers) if pair[0].startswith(b"x-fleet-"))
        if model := value_in(headers, b"x-fleet-model"):
            self._builder.response["model"] = unquote(model)
        if status == 200:
            self._relaying_events = self._answer.stream and b"json" not in value_in(headers, b"content-type")
            self._answer.open_stream()

    def write(self, data: bytes) -> None:
        if self.ended.is_set():
            return
        try:
            if not self._relaying_events:
                self._claim.grow(len(data))
                self._body.write(data)
            elif self._backlog or len(data) > _TURN_BYTES:
                self._postpone(data)
            else:
                self._translate(data)
        except ApiError as error:
            self.stop(error)
        self._answer.flush()

    def end(self) -> None:
        self._is_complete = True
        if self.ended.is_set() or self._backlog:
            return
        if self._status != 200:
            self.refusal = WholeReply(self._status, self._headers, self._body.getvalue())
            self.stop(read_error(self._status, self.refusal.body))
        elif not self._relaying_events:
            self.whole = self._body.getvalue()
        self.stop(None)

    def abort(self) -> None:
        self.stop(ApiError(502, "The worker's reply was cut short.", code="worker_failed"))

    def stop(self, error: ApiError | None) -> None:
        """Only the first call counts. The proxy is left alone here, because the proxy may be the caller."""
        if not self.ended.is_set():
            self.error = error and error.with_traceback(None)  # A traceback would keep this object in a cycle.
            self._body.close()
            self._backlog.clear()
            self.ended.set()

    def _postpone(self, events: bytes) -> None:
        self._claim.grow(len(events))
        if not self._backlog:
            asyncio.get_running_loop().call_soon(self._translate_backlog)
        start = 0
        while start < len(events):
            blank_line = _BLANK_LINE.search(events, start + _TURN_BYTES)
            end = blank_line.end() if blank_line else len(events)
            self._backlog.append(events[start:end])
            start = end

    def _translate_backlog(self) -> None:
        if not self._backlog:
            return
        events = self._backlog.popleft()
        self._claim.shrink(len(events))
        try:
            self._translate(events)
        except ApiError as error:
            self.stop(error)
        if self._backlog:
            asyncio.get_running_loop().call_soon(self._translate_backlog)
        elif self._is_complete:
            self.end()
        self._answer.flush()

    def _translate(self, events: bytes) -> None:
        builder = self._builder
        before = builder.output_bytes
        for chunk in read_completions(events):
            builder.feed(chunk)
        if builder.output_bytes > _LONG_OUTPUT_BYTES:
            self._claim.grow(builder.output_bytes - before)
        else:
            self._claim.resize(self._claim.size + builder.output_bytes - before)
