"""The client's end of a response: one whole reply, or a stream of the builder's events."""

import asyncio
from math import inf

from frontends.http.messages import JSON_HEADERS, SSE_HEADERS, UNBUFFERED_HEADER, Sink, WholeReply
from frontends.responses.builder import Ending, ResponseBuilder

_SLICE_BYTES = 2**18


class Answer:
    def __init__(self, builder: ResponseBuilder, client: Sink, stream: bool) -> None:
        self.stream = stream
        self.begun = False  # The client has the response's id, and the status can no longer change.
        self.headers = b""  # those of the chat reply that the client gets too
        self.is_ending = False  # Its last events are being made or sent, and nothing may come between them.
        self.writable = asyncio.Event()
        self.writable.set()
        self._builder = builder
        self._client: Sink | None = client
        self._wrote = False  # since the last tick
        self._quiet_since = inf

    def open_stream(self) -> None:
        """Does nothing for a client that has its head already, or that wants a whole reply."""
        if self._client and self.stream and not self.begun:
            self.begun = True
            self._client.start(200, SSE_HEADERS + UNBUFFERED_HEADER + self.headers, None)
            self.flush()

    def flush(self) -> None:
        if self._client and self.begun and (events := self._builder.take_events()):
            self._wrote = True
            self._client.write(events)

    def keep_alive(self, now: float, interval: float) -> None:
        """Breaks a silence with an event, because Codex's idle timer takes no notice of comments."""
        if self._wrote or self.is_ending or now < self._quiet_since:
            self._quiet_since = now
        elif self.stream and now - self._quiet_since >= interval:
            self._quiet_since = now
            if self.begun:
                self._builder.report_progress()
            self.open_stream()
            self.flush()
        self._wrote = False

    def send_whole(self, response: bytes) -> None:
        self.begun = True
        self.reply(WholeReply(200, JSON_HEADERS + self.headers, response))

    async def finish(self, ending: Ending) -> None:
        """The client's connection has the deadline for a client that does not read."""
        if not self.stream:
            self.send_whole(ending.body)
            return
        self.is_ending = True
        self.open_stream()
        self._builder.announce(ending)
        pieces = self._builder.take_pieces()
        if sum(map(len, pieces)) > _SLICE_BYTES:
            await self._write_in_slices(pieces)
        elif self._client:
            self._client.write(b"".join(pieces))
        if client := self.detach():
            client.end()

    def reply(self, reply: WholeReply) -> None:
        if client := self.detach():
            client.reply(*reply)

    def detach(self) -> Sink | None:
        """Nothing more goes to the client."""
        client = self._client
        self._client = None
        self._builder.mute()
        self.writable.set()
        return client

    async def _write_in_slices(self, pieces: list[bytes]) -> None:
        for piece in pieces:
            for start in range(0, len(piece), _SLICE_BYTES):
                await asyncio.sleep(0)
                await self.writable.wait()
                if self._client is None:
                    return
                self._client.write(piece[start : start + _SLICE_BYTES])
