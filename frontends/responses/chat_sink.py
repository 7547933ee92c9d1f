"""Takes the chat reply from the proxy. An event is translated and passed on within the engine's read callback."""

import asyncio
import io
from urllib.parse import unquote

from frontends.api.errors import ApiError
from frontends.api.translation import read_completions, read_error
from frontends.http.headers import lines_of, pairs, value_in
from frontends.http.messages import WholeReply
from frontends.memory.budget import Claim
from frontends.responses.answer import Answer
from frontends.responses.builder import ResponseBuilder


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
            if self._relaying_events:
                self._translate(data)
            else:
                self._claim.grow(len(data))
                self._body.write(data)
        except ApiError as error:
            self.stop(error)
        self._answer.flush()

    def end(self) -> None:
        if self.ended.is_set():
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
            self.ended.set()

    def _translate(self, events: bytes) -> None:
        builder = self._builder
        before = builder.output_bytes
        for chunk in read_completions(events):
            builder.feed(chunk)
        self._claim.grow(builder.output_bytes - before)
