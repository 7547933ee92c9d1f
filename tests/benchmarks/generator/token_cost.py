"""The whole fleet's CPU per token, early and late in 512 streams from the sim engine."""

import asyncio
from contextlib import aclosing
from statistics import fmean
from typing import NamedTuple

import aiohttp

from tests.benchmarks.gateway import MODEL, Gateway, GatewayError
from tests.benchmarks.generator.fleets import running_fleet

_STREAMS = 512
_LATE = 2000
_WINDOWS = 5
_WINDOW_TOKENS = 24
# Slow enough for two cores to keep up. A backlog would merge events, and make late tokens look cheap.
_TOKENS_PER_SECOND = 60


class Window(NamedTuple):
    middle_token: float
    cpu_seconds_per_token: float


async def early_and_late(model: str) -> tuple[Window, Window]:
    options = {"decode_tokens_per_second": _TOKENS_PER_SECOND}
    async with (
        running_fleet(model, engine="sim", engine_options=options) as fleet,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        early: list[Window] = []
        late: list[Window] = []
        # Fresh streams come before and after the long ones, so that a drift in the machine's speed cancels out.
        for number in range(_WINDOWS):
            async with aclosing(_Streams(fleet, session, number)) as streams:
                while not all(streams.tokens):
                    await streams.run_to(streams.position + 1)
                early.append(await streams.measure())
                if number == _WINDOWS // 2:
                    await streams.run_to(_LATE - _WINDOWS * _WINDOW_TOKENS / 2)
                    late = [await streams.measure() for _ in range(_WINDOWS)]
    return _mean(early), _mean(late)


def _mean(windows: list[Window]) -> Window:
    """A median would hide the work that a stream does only every so many tokens."""
    return Window(*map(fmean, zip(*windows, strict=True)))


class _Streams:
    def __init__(self, fleet: Gateway, session: aiohttp.ClientSession, batch: int) -> None:
        self.tokens = [0] * _STREAMS
        self._fleet = fleet
        self._batch = batch
        self._tasks = [asyncio.create_task(self._read(session, number)) for number in range(_STREAMS)]

    @property
    def position(self) -> float:
        return sum(self.tokens) / _STREAMS

    async def run_to(self, position: float) -> None:
        while self.position < position:
            if ended := next((task for task in self._tasks if task.done()), None):
                raise GatewayError(f"a stream ended early: {ended.exception() or 'with no error'}")
            await asyncio.sleep(0.02)

    async def measure(self) -> Window:
        cpu = self._fleet.cpu_seconds()
        start = self.position
        await self.run_to(start + _WINDOW_TOKENS)
        cpu = self._fleet.cpu_seconds() - cpu
        end = self.position
        return Window((start + end) / 2, cpu / ((end - start) * _STREAMS))

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _read(self, session: aiohttp.ClientSession, number: int) -> None:
        body = {"model": MODEL, "prompt": f"{self._batch} {number}", "max_tokens": 2 * _LATE, "stream": True}
        async with session.post(f"{self._fleet.url}/v1/completions", json=body, raise_for_status=True) as reply:
            async for data in reply.content.iter_any():
                # Each of sim's tokens starts with a space, and the only other one follows "data:".
                self.tokens[number] += data.count(b" ") - data.count(b"data: ")
