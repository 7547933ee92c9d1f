"""A whole fleet on generators, and load for it."""

import asyncio
import json
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from tempfile import NamedTemporaryFile
from typing import Any

import aiohttp

from fleet.bench.load import Measurements, Prompts, Target, run_load
from fleet.bench.trace import Row
from tests.benchmarks.gateway import MODEL, Gateway, GatewayError, fleet_template


@asynccontextmanager
async def running_fleet(model: str, frontends: int = 2, **config: Any) -> AsyncIterator[Gateway]:
    """Yields once every process is ready."""
    with NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({"model": model, "aliases": {MODEL: model}, **config}, file)
        file.flush()
        async with Gateway(f"{fleet_template(frontends)} -c {shlex.quote(file.name)}", []) as fleet:
            async with aiohttp.ClientSession() as session, asyncio.timeout(60):
                while True:
                    async with session.get(f"{fleet.admin_url}/status") as reply:
                        status = await reply.json()
                    if all(each["state"] in ("ready", "healthy") for each in status["processes"] + status["workers"]):
                        break
                    await asyncio.sleep(0.05)
            yield fleet


async def send(fleet: Gateway, rows: Sequence[Row], prompts: Prompts) -> Measurements:
    """Streams each row's completion, starting at its time, to its full length."""
    measured = Measurements()
    target = Target(url=fleet.url, model=MODEL, chat=False, ignore_eos=True)
    await run_load(target, rows, prompts, measured, concurrency=len(rows), time_scale=1)
    if measured.failures:
        raise GatewayError(f"requests failed: {dict(measured.failures)}")
    return measured
