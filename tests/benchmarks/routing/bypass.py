"""First-token time while other clients take half of one engine's prefill capacity, against a router that sees them.

python -m tests.benchmarks.routing.bypass
"""

import asyncio
from collections.abc import Sequence
from statistics import fmean
from typing import Any, get_args

import click
import uvloop

from fleet.bench.load import Measurements, Prompts, Target, run_load
from fleet.bench.simulate.cluster import Bypass, Visibility
from fleet.bench.simulate.engine import EngineModel
from fleet.bench.simulate.replay import Replay
from fleet.bench.trace import Row, synthetic_trace
from tests.benchmarks.gateway import MODEL, Gateway, GatewayError, fleet_template
from tests.benchmarks.report import report
from tests.benchmarks.routing.live_engine import live_engines

_ENGINE = EngineModel()
_OUTSIDE_MODEL = "outside"
_LIVE_SPEED = 2
# Each with its requests a second for one engine.
_TRAFFIC: dict[str, tuple[dict[str, Any], float]] = {
    "prompts": ({"input_tokens": 4000}, 0.9),
    "chats": ({"input_tokens": 1500, "turns": 4, "prefix_tokens": 1024}, 1.6),
}


def _traces(traffic: str, engines: int, requests: int, outside_tokens: int, seed: int) -> tuple[list[Row], list[Row]]:
    shape, rate = _TRAFFIC[traffic]
    rows = synthetic_trace(requests, rate * (engines - 0.5), seed=seed, **shape)
    outside_rate = _ENGINE.prefill_rate / 2 / outside_tokens
    outside_requests = round(outside_rate * rows[-1].timestamp / 1000) + 1
    return rows, synthetic_trace(outside_requests, outside_rate, input_tokens=outside_tokens, seed=seed + 1000)


def _simulated_seconds(rows: Sequence[Row], outside: Sequence[Row], engines: int) -> list[float]:
    replay = Replay(rows)
    bypasses = (Bypass(rows=outside, router_sees=sees) for sees in get_args(Visibility))
    return [fmean(replay.run("cache_aware", [_ENGINE] * engines, bypass=each).first_token_seconds) for each in bypasses]


async def _live_seconds(rows: Sequence[Row], outside: Sequence[Row], engines: int) -> list[float]:
    return await asyncio.gather(*(_through_a_fleet(rows, outside, engines, sees) for sees in get_args(Visibility)))


async def _through_a_fleet(rows: Sequence[Row], outside: Sequence[Row], engines: int, sees: Visibility) -> float:
    """To see everything, the fleet relays the outside requests itself, for a model that only the first engine has."""
    reports = sees == "load"
    async with (
        live_engines(1, _ENGINE, _LIVE_SPEED, models=(MODEL, _OUTSIDE_MODEL), reports_load=reports) as (shared,),
        live_engines(engines - 1, _ENGINE, _LIVE_SPEED, reports_load=reports) as others,
        Gateway(fleet_template(2), [shared, *others]) as fleet,
    ):
        ours = Target(url=fleet.url, model=MODEL, chat=False)
        theirs = Target(url=fleet.url if sees == "everything" else shared, model=_OUTSIDE_MODEL, chat=False)
        seconds, _ = await asyncio.gather(_send(ours, rows, 0), _send(theirs, outside, 1))
        return seconds


async def _send(target: Target, rows: Sequence[Row], seed: int) -> float:
    measurements = Measurements()
    await run_load(target, rows, Prompts(seed=seed), measurements, concurrency=len(rows), time_scale=_LIVE_SPEED)
    if measurements.failures:
        raise GatewayError(f"requests failed: {dict(measurements.failures)}")
    return fmean(measurements.first_token_seconds) * _LIVE_SPEED


@click.command(context_settings={"show_default": True})
@click.option("--live", is_flag=True, help="Run three fleets side by side, rather than the simulator.")
@click.option("--traffic", "traffics", type=click.Choice(list(_TRAFFIC)), multiple=True, default=list(_TRAFFIC))
@click.option("--engines", type=click.IntRange(2, 64), default=4)
@click.option("--requests", type=click.IntRange(1), default=1500)
@click.option("--outside-tokens", type=click.IntRange(1), default=4000, help="The outside prompts' mean length.")
@click.option("--seed", "seeds", type=int, multiple=True, default=[1, 2, 3])
def bypass(
    live: bool, traffics: Sequence[str], engines: int, requests: int, outside_tokens: int, seeds: Sequence[int]
) -> None:
    """Mean first-token time with and without the engines' reports, as ratios to that of a router that sees all."""
    for traffic in traffics:
        runs = []
        for seed in seeds:
            traces = _traces(traffic, engines, requests, outside_tokens, seed)
            runs.append(uvloop.run(_live_seconds(*traces, engines)) if live else _simulated_seconds(*traces, engines))
        blind, reported, informed = map(fmean, zip(*runs, strict=True))
        ratios = {"with_reports": reported / informed, "without_reports": blind / informed}
        report("bypass", traffic=traffic, engines=engines, live=live, informed_seconds=informed, **ratios)


if __name__ == "__main__":
    bypass()
