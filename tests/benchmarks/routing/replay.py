"""Replays the same traffic through several gateways, each onto simulated engines of its own.

The clock runs faster than the traffic's, which magnifies every delay of the machine. So the gateways run side by
side, not in turn: the same wall time then allows a slower clock, and a busy moment hits them all.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from statistics import fmean, median

import msgspec

from fleet.bench.load import Measurements, Prompts, Target, run_load
from fleet.bench.simulate.engine import EngineModel, Job
from fleet.bench.trace import Row, synthetic_trace
from tests.benchmarks.gateway import MODEL, Gateway, GatewayError
from tests.benchmarks.report import report
from tests.benchmarks.routing.live_engine import live_engines

ENGINE = EngineModel()
_STAGGER_SECONDS = 0.04  # between the gateways' starts, so that a burst does not reach them all at once
_TICK_SECONDS = 0.02
# In the traffic's seconds. A request meets the lag at each of its steps, and so loses about ten times as much.
_MAX_LAG = 0.01
_COMPARED = ("cache_hits", "ttft_mean", "ttft_p99", "engine_ttft_mean")


@dataclass(frozen=True)
class Run:
    """One replay. All times are in the traffic's seconds."""

    figures: dict[str, dict[str, float]]  # by gateway
    lag: float  # how late the replay's timers were, on average

    @property
    def is_distorted(self) -> bool:
        return self.lag > _MAX_LAG


def synthetic_chats(requests: int, engines: int, seed: int) -> list[Row]:
    lengths = {"input_tokens": 5000, "output_tokens": 300, "prefix_tokens": 1024}
    return synthetic_trace(requests, 0.65 * engines, turns=3, think_seconds=40, seed=seed, **lengths)


def starting_at_zero(rows: Sequence[Row]) -> list[Row]:
    return [msgspec.structs.replace(row, timestamp=row.timestamp - rows[0].timestamp) for row in rows]


async def replay_once(rows: Sequence[Row], templates: Mapping[str, str], engines: int, speed: float) -> Run:
    prompts = Prompts()
    async with AsyncExitStack() as stack:
        gateways = {}
        jobs: dict[str, list[Job]] = {name: [] for name in templates}
        for name, template in templates.items():
            urls = await stack.enter_async_context(live_engines(engines, ENGINE, speed, jobs=jobs[name]))
            gateways[name] = await stack.enter_async_context(Gateway(template, urls))
        delays: list[float] = []
        ticker = asyncio.create_task(_record_timer_delays(delays))
        stack.callback(ticker.cancel)
        loads = {}
        async with asyncio.TaskGroup() as tasks:
            for name, gateway in gateways.items():
                jobs[name].clear()  # The gateway was tried with a request.
                loads[name] = tasks.create_task(_send(rows, prompts, gateway, speed))
                await asyncio.sleep(_STAGGER_SECONDS)
    figures = {name: _figures(name, load.result(), jobs[name], speed) for name, load in loads.items()}
    return Run(figures, fmean(delays) * speed)


def report_medians(runs: Sequence[Run]) -> None:
    """A line for each gateway. A ratio is Fleet's figure over the gateway's in the same run."""
    for name, first in runs[0].figures.items():
        figures = {figure: median(run.figures[name][figure] for run in runs) for figure in first}
        figures["failed"] = sum(run.figures[name]["failed"] for run in runs)
        for figure in _COMPARED:
            if name != "fleet" and all(run.figures[name][figure] for run in runs):
                ratios = (run.figures["fleet"][figure] / run.figures[name][figure] for run in runs)
                figures[f"fleet_ratio_{figure}"] = median(ratios)
        report("replay", gateway=name, **figures, distorted_runs=sum(run.is_distorted for run in runs))


async def _send(rows: Sequence[Row], prompts: Prompts, gateway: Gateway, speed: float) -> Measurements:
    measurements = Measurements()
    target = Target(url=gateway.url, model=MODEL, chat=False)
    await run_load(target, rows, prompts, measurements, concurrency=len(rows), time_scale=speed)
    return measurements


async def _record_timer_delays(delays: list[float]) -> None:
    while True:
        due_at = time.monotonic() + _TICK_SECONDS
        await asyncio.sleep(_TICK_SECONDS)
        delays.append(max(0, time.monotonic() - due_at))


def _figures(name: str, measurements: Measurements, jobs: Sequence[Job], speed: float) -> dict[str, float]:
    summary = measurements.summary()
    if not summary["succeeded"]:
        raise GatewayError(f"every request through {name} failed: {summary['failures']}")
    return {
        "failed": summary["failed"],
        "cache_hits": summary["cache_hits"],
        **{f"ttft_{rank}": seconds * speed for rank, seconds in summary["ttft"].items()},
        # From the arrival at an engine: without the magnified cost of relaying, but also without a gateway's queue.
        "engine_ttft_mean": fmean(job.first_token_at - job.arrived_at for job in jobs),
    }
