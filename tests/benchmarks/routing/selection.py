"""The CPU time of a select and its finish, under the default policy, with prompts of 1 KB."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from random import Random
from typing import Any

import aiohttp

from coordinator.routing.router import Router
from fleet.bench.simulate.engine import EngineModel
from ipc.link import Declare, Finish, Outcome, Refused, Select, Selected, ToFrontend, upgrade_request
from ipc.routing_key import namespace, text_key
from ipc.rundir import COORDINATOR_SOCKET, RunDir
from ipc.settings.routing import Limits, RoutingSettings
from ipc.wire import FrameReader, frame
from ipc.workers import Worker, WorkerSpec
from tests.benchmarks.gateway import MODEL, Gateway, GatewayError, cpu_seconds, fleet_template
from tests.benchmarks.routing.live_engine import live_engines

PAIRS = 40_000
_BATCH = 32  # the selections of one turn of a busy frontend's loop
_PACED_BATCHES_PER_SECOND = 200
_WARM_UP_SECONDS = 10
_IN_FLIGHT_PER_WORKER = 8


def _pairs(workers: int, first_id: int, count: int) -> Iterator[tuple[Select, Finish]]:
    """Prompts that open with one of eight shared prefixes. Each finish is that of an earlier selection."""
    shared, own = Random(0), Random(first_id)
    prefixes = [shared.randbytes(768) for _ in range(8)]
    for req_id in range(first_id, first_id + count):
        key = text_key(namespace(MODEL), memoryview(own.choice(prefixes) + own.randbytes(256)))
        finish = Finish(req_id - _IN_FLIGHT_PER_WORKER * workers, "any", Outcome.OK, 257, 192, 60)
        yield Select(req_id, "any", 0, MODEL, key, stream=False), finish


def router_seconds(workers: int, rounds: int) -> Iterator[float]:
    """Per pair, in the router alone, for each round after one that fills its index."""
    router = Router()
    router.configure("cache_aware", RoutingSettings(), Limits(), {}, time.monotonic())
    specs = (WorkerSpec(id=str(number)) for number in range(workers))
    router.set_workers([Worker(spec=spec, state="healthy", models=(MODEL,)) for spec in specs], time.monotonic())
    session = router.open(lambda _: None)
    for number in range(rounds + 1):
        pairs = list(_pairs(workers, (number + 1) * PAIRS, PAIRS))
        started = time.process_time()
        for select, finish in pairs:
            now = time.monotonic()
            router.select(session, select, now)
            router.finish(session, finish, now)
        if number:
            yield (time.process_time() - started) / PAIRS


async def link_seconds(workers: int, rounds: int) -> list[float]:
    """Per pair, of a real coordinator's whole process, with this process as a frontend that keeps it busy."""
    async with _linked_coordinator(workers) as link:
        results = []
        for number in range(rounds + 1):
            frames = list(_frames(_pairs(workers, (number + 1) * PAIRS, PAIRS), _BATCH))
            started = cpu_seconds(link.pid)
            for batch in frames:
                await link.exchange(batch, _BATCH)
            results.append((cpu_seconds(link.pid) - started) / PAIRS)
        return results[1:]


async def paced_link_seconds(fleet_sizes: Sequence[int], rate: int, seconds: int) -> list[float]:
    """Like `link_seconds`, but at `rate` pairs a second, so that what the coordinator does by the clock counts too."""
    async with contextlib.AsyncExitStack() as stack:
        links = [await stack.enter_async_context(_linked_coordinator(workers)) for workers in fleet_sizes]
        paces = (_pace(link, workers, rate, seconds) for link, workers in zip(links, fleet_sizes, strict=True))
        return await asyncio.gather(*paces)


@dataclass
class _Link:
    pid: int  # the coordinator's
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    answers: FrameReader[list[ToFrontend]]

    async def exchange(self, batch: bytes, selections: int) -> None:
        self.writer.write(batch)
        while selections:
            async with asyncio.timeout(30):
                data = await self.reader.read(2**16)
            if not data:
                raise GatewayError("the coordinator closed the link")
            for answer in chain.from_iterable(self.answers.feed(data)):
                if isinstance(answer, Refused):
                    raise GatewayError(f"the coordinator refused a selection: {answer.message}")
                selections -= isinstance(answer, Selected)


async def _pace(link: _Link, workers: int, rate: int, seconds: int) -> float:
    pairs = _pairs(workers, PAIRS, rate * (_WARM_UP_SECONDS + seconds))
    started_at = time.monotonic()
    batch_size = max(1, rate // _PACED_BATCHES_PER_SECOND)
    warm_up_batches = rate * _WARM_UP_SECONDS // batch_size
    cpu_after_warm_up = 0.0
    for number, batch in enumerate(_frames(pairs, batch_size)):
        if number == warm_up_batches:
            cpu_after_warm_up = cpu_seconds(link.pid)
        await asyncio.sleep(started_at + number * batch_size / rate - time.monotonic())
        await link.exchange(batch, batch_size)
    return (cpu_seconds(link.pid) - cpu_after_warm_up) / (rate * seconds)


def _frames(pairs: Iterator[tuple[Select, Finish]], size: int) -> Iterator[bytes]:
    while len(batch := list(islice(pairs, size))) == size:
        yield frame(list(chain.from_iterable(batch)))


@contextlib.asynccontextmanager
async def _linked_coordinator(workers: int) -> AsyncIterator[_Link]:
    async with live_engines(workers, EngineModel(), 1) as urls, Gateway(fleet_template(1), urls) as fleet:
        deadline = time.monotonic() + 60
        while any(worker["state"] != "healthy" for worker in (await _status(fleet))["workers"]):
            if time.monotonic() > deadline:
                raise GatewayError(f"not all {workers} workers are healthy")
            await asyncio.sleep(1)
        path = RunDir(fleet.directory / "run").socket_path(COORDINATOR_SOCKET)
        reader, writer = await asyncio.open_unix_connection(path)
        with contextlib.closing(writer):
            writer.write(upgrade_request() + frame([Declare([])]))
            await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 10)
            yield _Link(await coordinator_pid(fleet), reader, writer, FrameReader(list[ToFrontend]))


async def coordinator_pid(fleet: Gateway) -> int:
    processes = (await _status(fleet))["processes"]
    return next(int(one["pid"]) for one in processes if (one["role"], one["state"]) == ("coordinator", "ready"))


async def _status(fleet: Gateway) -> Any:
    async with aiohttp.ClientSession() as session, session.get(f"{fleet.admin_url}/status") as reply:
        return await reply.json()
