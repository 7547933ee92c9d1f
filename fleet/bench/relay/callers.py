"""Closed-loop clients, on the relay's own HTTP client so that they can outrun a gateway. Every reply is checked."""

import asyncio
import json
import random
import string
from collections.abc import Sequence

from fleet.bench.gateway import MODEL, GatewayError
from fleet.bench.relay.canned import WORD
from frontends.lifecycle.interfaces import Failure
from frontends.upstream.leg import HttpLeg
from frontends.upstream.pool import Pool
from ipc.addresses import Endpoint

API_KEY = "bench-key"
_HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer %b\r\n"
    b"content-type: application/json\r\ncontent-length: %%d\r\n\r\n" % API_KEY.encode()
)
_PREFIXES = 8


def chat_bodies(size: int, count: int, stream: bool = False) -> list[bytes]:
    """Three quarters of each prompt is one of a few shared prefixes; the rest is its own."""
    rng = random.Random(size)

    def text(length: int) -> str:
        return "".join(rng.choices(string.ascii_lowercase + " " * 5, k=length))

    shared = [text(size - size // 4) for _ in range(_PREFIXES)]
    messages = ([{"role": "user", "content": shared[n % _PREFIXES] + text(size // 4)}] for n in range(count))
    return [json.dumps({"model": MODEL, "messages": each, "stream": stream}).encode() for each in messages]


class _Reply:
    def __init__(self) -> None:
        self.words = self.status = 0
        self.problem: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._tail = b""

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        self.status = status

    def on_body(self, data: bytes) -> None:
        data = self._tail + data
        self.words += data.count(WORD)
        self._tail = data[1 - len(WORD) :]

    def on_end(self) -> None:
        self.problem.set_result(None)

    def on_failure(self, failure: Failure) -> None:
        self.problem.set_result(failure.message)


class Callers:
    """While the block lasts, each connection sends one request after another."""

    def __init__(self, url: str, bodies: Sequence[bytes], connections: int, words: int, ramp_seconds: float) -> None:
        self.answered = 0
        self._endpoint, self._bodies, self._words = Endpoint.of(url), bodies, words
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
        pool = Pool(self._endpoint, None)
        while True:
            number += len(self._delays)
            body, reply = self._bodies[number % len(self._bodies)], _Reply()
            leg = HttpLeg(pool, _HEAD % len(body), body, reply, connect_seconds=30)
            try:
                problem = await asyncio.shield(reply.problem)
            except asyncio.CancelledError:
                leg.cancel()
                pool.expire(float("inf"))
                raise
            if problem or (reply.status, reply.words) != (200, self._words):
                raise GatewayError(f"a wrong reply: status {reply.status}, {reply.words} words, {problem}")
            self.answered += 1
