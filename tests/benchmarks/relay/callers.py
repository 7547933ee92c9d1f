"""Closed-loop clients, on a bare protocol so that they can outrun a gateway. Every reply is checked."""

import asyncio
import json
import random
import string
from collections.abc import Sequence
from contextlib import closing
from typing import cast

import httptools

from ipc.addresses import Endpoint
from tests.benchmarks.gateway import MODEL, GatewayError
from tests.benchmarks.relay.apis import CHAT, Api
from tests.benchmarks.relay.canned import WORD

API_KEY = "bench-key"
_HEAD = (
    b"POST %%b HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer %b\r\n"
    b"content-type: application/json\r\ncontent-length: %%d\r\n\r\n" % API_KEY.encode()
)
_PREFIXES = 8


def chat_bodies(size: int, count: int, stream: bool = False, api: Api = CHAT) -> list[bytes]:
    """Three quarters of each prompt is one of a few shared prefixes; the rest is its own."""
    rng = random.Random(size)

    def text(length: int) -> str:
        return "".join(rng.choices(string.ascii_lowercase + " " * 5, k=length))

    shared = [text(size - size // 4) for _ in range(_PREFIXES)]
    messages = ([{"role": "user", "content": shared[n % _PREFIXES] + text(size // 4)}] for n in range(count))
    fields = {"stream": stream, **(api.fields or {})}
    return [json.dumps({"model": MODEL, api.prompt_field: each, **fields}).encode() for each in messages]


class _Connection(asyncio.Protocol):
    """Carries one request at a time, and counts the words of its reply."""

    def __init__(self) -> None:
        self.reusable = True
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[tuple[int, int]] | None = None
        self._words = 0
        self._tail = b""  # the end of the last read, in which a word may have begun

    def request(self, path: bytes, body: bytes) -> asyncio.Future[tuple[int, int]]:
        """Resolves to the reply's status and its number of words."""
        self._words = 0
        self._tail = b""
        self._reply = asyncio.get_running_loop().create_future()
        self._transport.writelines((_HEAD % (path, len(body)), body))
        return self._reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.reusable = False
        if self._reply and not self._reply.done():
            self._reply.set_exception(GatewayError(f"the connection closed during a reply: {error}"))

    def on_body(self, data: bytes) -> None:
        data = self._tail + data
        self._words += data.count(WORD)
        self._tail = data[1 - len(WORD) :]

    def on_message_complete(self) -> None:
        self.reusable = self._parser.should_keep_alive()
        if self._reply and not self._reply.done():
            self._reply.set_result((self._parser.get_status_code(), self._words))


class Callers:
    """While the block lasts, each connection sends one request after another."""

    def __init__(
        self, url: str, bodies: Sequence[bytes], connections: int, words: int, ramp_seconds: float, api: Api = CHAT
    ) -> None:
        self.answered = 0
        self._endpoint = Endpoint.of(url)
        self._path = api.path.encode()
        self._bodies = bodies
        self._words = words * api.repeats
        self._delays = [ramp_seconds * number / connections for number in range(connections)]

    async def __aenter__(self) -> "Callers":
        self._tasks = [asyncio.create_task(self._call(number)) for number in range(len(self._delays))]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def _call(self, number: int) -> None:
        await asyncio.sleep(self._delays[number])
        loop = asyncio.get_running_loop()
        while True:
            transport, connection = await loop.create_connection(_Connection, self._endpoint.host, self._endpoint.port)
            with closing(transport):
                while connection.reusable:
                    number += len(self._delays)
                    status, words = await connection.request(self._path, self._bodies[number % len(self._bodies)])
                    if (status, words) != (200, self._words):
                        raise GatewayError(f"a wrong reply: status {status}, {words} words")
                    self.answered += 1
