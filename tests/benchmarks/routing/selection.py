"""The CPU time of a select and its finish, under the default policy, with prompts of 1 KB."""

import asyncio
import time
from collections.abc import Iterator
from random import Random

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
_IN_FLIGHT_PER_WORKER = 8


def _pairs(workers: int, first_id: int) -> Iterator[tuple[Select, Finish]]:
    """Prompts that open with one of eight shared prefixes. Each finish is that of an earlier selection."""
    shared, own = Random(0), Random(first_id)
    prefixes = [shared.randbytes(768) for _ in range(8)]
    for req_id in range(first_id, first_id + PAIRS):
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
        pairs = list(_pairs(workers, (number + 1) * PAIRS))
        started = time.process_time()
        for select, finish in pairs:
            now = time.monotonic()
            router.select(session, select, now)
            router.finish(session, finish, now)
        if number:
            yield (time.process_time() - started) / PAIRS


async def link_seconds(workers: int, rounds: int) -> list[float]:
    """Per pair, of a real coordinator's whole process, with this process as a frontend."""
    async with live_engines(workers, EngineModel(), 1) as urls, Gateway(fleet_template(1), urls) as fleet:
        async with aiohttp.ClientSession() as session, session.get(f"{fleet.admin_url}/status") as reply:
            status = await reply.json()
        if sum(worker["state"] == "healthy" for worker in status["workers"]) != workers:
            raise GatewayError(f"not all {workers} workers are healthy")
        (pid,) = (process["pid"] for process in status["processes"] if process["role"] == "coordinator")
        path = RunDir(fleet.directory / "run").socket_path(COORDINATOR_SOCKET)
        reader, writer = await asyncio.open_unix_connection(path)
        writer.write(upgrade_request() + frame([Declare([])]))
        await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 10)
        answers, results = FrameReader[list[ToFrontend]](list[ToFrontend]), []
        for number in range(rounds + 1):
            messages = [message for pair in _pairs(workers, (number + 1) * PAIRS) for message in pair]
            frames = [frame(messages[start : start + 2 * _BATCH]) for start in range(0, len(messages), 2 * _BATCH)]
            started = cpu_seconds(pid)
            async with asyncio.timeout(120):
                for batch in frames:
                    writer.write(batch)
                    await _expect(reader, answers, _BATCH)
            results.append((cpu_seconds(pid) - started) / PAIRS)
        writer.close()
        return results[1:]


async def _expect(reader: asyncio.StreamReader, answers: FrameReader[list[ToFrontend]], count: int) -> None:
    while count:
        if not (data := await reader.read(2**16)):
            raise GatewayError("the coordinator closed the link")
        for batch in answers.feed(data):
            for answer in batch:
                if isinstance(answer, Refused):
                    raise GatewayError(f"the coordinator refused a selection: {answer.message}")
                count -= isinstance(answer, Selected)
