"""The gaps between the tokens of running streams while long prompts arrive, for each layout of two cores."""

import asyncio
from statistics import fmean
from typing import Any, NamedTuple

from fleet.bench.load import Prompts
from fleet.bench.trace import Row, percentile
from tests.benchmarks.generator.fleets import running_fleet, send

_ONE_THREAD = {"engine_options": {"threads": 1}}
LAYOUTS: dict[str, dict[str, Any]] = {
    "one_generator": {"generators": 1, "engine_options": {"threads": 2}},
    "two_generators": {"generators": 2, **_ONE_THREAD},
    "disaggregated": {"prefill_generators": 1, "decode_generators": 1, "max_local_prefill": 0, **_ONE_THREAD},
}
_STREAMS = [Row(0, input_length=8, output_length=256)] * 4
_LONG_PROMPTS = [Row(milliseconds, input_length=768, output_length=1) for milliseconds in (500, 2500)]


class Latencies(NamedTuple):
    p99_inter_token: float
    long_prompt_first_token: float


async def latencies(model: str, layout: str) -> Latencies:
    async with running_fleet(model, **LAYOUTS[layout]) as fleet:
        short = Prompts(seed=0)
        long = Prompts(seed=1)
        streams, arrivals = await asyncio.gather(send(fleet, _STREAMS, short), send(fleet, _LONG_PROMPTS, long))
    return Latencies(percentile(sorted(streams.inter_token_seconds), 0.99), fmean(arrivals.first_token_seconds))
