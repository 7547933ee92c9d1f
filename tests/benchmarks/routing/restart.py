"""The cache hits of the minute after a coordinator is replaced, against those of an undisturbed fleet.

python -m tests.benchmarks.routing.restart
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import click
import psutil
import uvloop

from fleet.bench.load import Measurements, Prompts, Target, run_load
from fleet.bench.simulate.engine import EngineModel, Job
from fleet.bench.trace import Row, synthetic_trace
from ipc.rundir import ROUTING_FILE
from tests.benchmarks.gateway import MODEL, Gateway, GatewayError, fleet_template
from tests.benchmarks.report import report
from tests.benchmarks.routing.live_engine import live_engines
from tests.benchmarks.routing.selection import coordinator_pid

_WARM_UP_SECONDS = 40
_MEASURED_SECONDS = 60
_RATE = 12

Disturbance = Callable[[Gateway], Awaitable[None]]


async def _leave_alone(fleet: Gateway) -> None:
    pass


async def _kill(fleet: Gateway) -> None:
    psutil.Process(await coordinator_pid(fleet)).kill()


async def _kill_and_lose_the_index(fleet: Gateway) -> None:
    coordinator = psutil.Process(await coordinator_pid(fleet))
    coordinator.suspend()
    (fleet.directory / "run" / ROUTING_FILE).unlink()
    coordinator.kill()


async def _upgrade(fleet: Gateway) -> None:
    before = await coordinator_pid(fleet)
    fleetctl = Path(sys.executable).with_name("fleetctl")
    command = await asyncio.create_subprocess_exec(
        fleetctl, "upgrade", "--run-dir", fleet.directory / "run", stdout=asyncio.subprocess.DEVNULL
    )
    if await command.wait() or await coordinator_pid(fleet) == before:
        raise GatewayError("`fleetctl upgrade` did not replace the coordinator")


_DISTURBANCES: dict[str, Disturbance] = {
    "none": _leave_alone,
    "kill": _kill,
    "upgrade": _upgrade,
    "kill, index lost": _kill_and_lose_the_index,
}


async def _hits_after(disturb: Disturbance, rows: Sequence[Row], engines: int) -> float:
    """In real time, because the gap between two coordinators cannot be sped up."""
    jobs: list[Job] = []
    measurements = Measurements()
    async with live_engines(engines, EngineModel(), 1, jobs=jobs) as urls, Gateway(fleet_template(2), urls) as fleet:
        target = Target(url=fleet.url, model=MODEL, chat=False)
        load = asyncio.create_task(run_load(target, rows, Prompts(), measurements, concurrency=len(rows), time_scale=1))
        await asyncio.sleep(_WARM_UP_SECONDS)
        disturbed_at = time.monotonic()
        await disturb(fleet)
        await load
        if measurements.failures:
            log = (fleet.directory / "log").read_text(errors="replace")[-4000:]
            raise GatewayError(f"requests failed around {disturb.__name__}: {dict(measurements.failures)}\n{log}")
    measured = [job for job in jobs if 0 <= job.arrived_at - disturbed_at < _MEASURED_SECONDS]
    return sum(job.cached_tokens for job in measured) / sum(job.input_tokens for job in measured)


async def _compare(rows: Sequence[Row], engines: int) -> list[float]:
    return await asyncio.gather(*(_hits_after(disturb, rows, engines) for disturb in _DISTURBANCES.values()))


@click.command(context_settings={"show_default": True})
@click.option("--engines", type=click.IntRange(2, 256), default=8, help="For each of four fleets.")
@click.option("--seed", type=int, default=0)
def restart(engines: int, seed: int) -> None:
    """Sends the same chats, with no shared system prompt, through four fleets side by side."""
    requests = _RATE * (_WARM_UP_SECONDS + _MEASURED_SECONDS)
    rows = synthetic_trace(requests, _RATE, input_tokens=1000, output_tokens=50, turns=6, think_seconds=15, seed=seed)
    rows = [row for row in rows if row.timestamp / 1000 < _WARM_UP_SECONDS + _MEASURED_SECONDS]
    hits = uvloop.run(_compare(rows, engines))
    for name, share in zip(_DISTURBANCES, hits, strict=True):
        report("restart", disturbance=name, cache_hits=share, ratio=share / hits[0])


if __name__ == "__main__":
    restart()
