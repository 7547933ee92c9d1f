"""Coding agents' sessions through a live gateway, against what one pooled cache would hold of the same requests."""

import asyncio
from dataclasses import dataclass
from random import Random

import aiohttp
import msgspec

from fleet.bench.simulate.engine import EngineModel, Job, SimulatedEngine
from tests.benchmarks.gateway import MODEL, Gateway, GatewayError
from tests.benchmarks.routing.live_engine import live_engines
from tests.support.agent_traffic import Agent, Api, Session

WORKERS = 4
_ENGINE = EngineModel(cache_tokens=300_000)
_BLOCK_TOKENS = 64
_AGENTS = 3
_USERS = 24  # Each has one session at a time.
_TURNS = (4, 36)
_REPLY_TOKENS = (30, 400)
_TOOL_SECONDS = 3.0  # the mean pause between a reply and the next request
_START_SECONDS = 30.0


@dataclass(frozen=True)
class Hits:
    requests: int
    share: float  # of all prompt tokens
    pooled_share: float


async def measure(template: str, api: Api, *, headers: bool, sessions: int, seed: int, speed: float) -> Hits:
    """`sessions` is the number for each user."""
    random = Random(seed)
    agents = [Agent(random) for _ in range(_AGENTS)]
    plans = [[Session(random.choice(agents), Random(random.random())) for _ in range(sessions)] for _ in range(_USERS)]
    jobs: list[Job] = []
    async with (
        live_engines(WORKERS, _ENGINE, speed, _BLOCK_TOKENS, jobs) as urls,
        Gateway(template, urls) as gateway,
        aiohttp.ClientSession(gateway.url) as client,
    ):
        jobs.clear()  # The gateway was tried with a request.
        await asyncio.gather(*(_work(client, api, plan, headers, speed) for plan in plans))
    tokens = sum(job.input_tokens for job in jobs)
    return Hits(len(jobs), sum(job.cached_tokens for job in jobs) / tokens, _pooled_hits(jobs) / tokens)


async def _work(client: aiohttp.ClientSession, api: Api, sessions: list[Session], headers: bool, speed: float) -> None:
    await asyncio.sleep(sessions[0].random.uniform(0, _START_SECONDS) / speed)
    for session in sessions:
        lines = {"content-type": "application/json"} | ({api.session_header: session.id} if headers else {})
        for _ in range(session.random.randint(*_TURNS)):
            limit = {api.limit_field: session.random.randint(*_REPLY_TOKENS)}
            body = msgspec.json.encode(api.body(session, MODEL) | limit | {"stream": True})
            async with client.post(api.path, data=body, headers=lines) as reply:
                events = await reply.read()
            if reply.status != 200 or b'"error":{' in events:
                raise GatewayError(f"a request failed with the status {reply.status}: {events[-500:]!r}")
            session.add_turn()
            await asyncio.sleep(session.random.expovariate(1 / _TOOL_SECONDS) / speed)


def _pooled_hits(jobs: list[Job]) -> int:
    """The cached tokens of one engine that has all the workers' cache and gets the same requests in the same order."""
    pooled = SimulatedEngine(EngineModel(cache_tokens=WORKERS * _ENGINE.cache_tokens), _BLOCK_TOKENS)
    hits = 0
    for number, job in enumerate(jobs):
        again = Job(number, 0, job.input_tokens, job.output_tokens, job.blocks)
        pooled.submit(again, 0)
        hits += again.cached_tokens
    return hits
