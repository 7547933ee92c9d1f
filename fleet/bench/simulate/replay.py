"""Drives the router as frontends would: it sees routing keys, first tokens and usage, and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import takewhile
from math import inf
from statistics import fmean

from coordinator.routing.router import Router
from fleet.bench.simulate.engine import EngineModel, Job, SimulatedEngine
from fleet.bench.trace import BLOCK_TOKENS, Row, block_names, percentile
from ipc.link import Finish, Outcome, Select, Selected
from ipc.routing_key import BYTES_PER_TOKEN, TEXT_BLOCK_ENDS, RoutingKey
from ipc.settings.routing import Limits, RoutingSettings
from ipc.workers import Worker, WorkerSpec

_MODEL = "simulated"


@dataclass(frozen=True)
class Result:
    """How one policy did on a trace."""

    policy: str
    first_token_seconds: list[float]  # in rising order
    inter_token_seconds: list[float]  # each request's mean, in rising order
    cache_hits: float
    requests_per_worker: list[int]

    def summary(self) -> dict[str, float]:
        return {
            "cache_hits": self.cache_hits,
            "ttft_mean": fmean(self.first_token_seconds),
            "ttft_p50": percentile(self.first_token_seconds, 0.5),
            "ttft_p99": percentile(self.first_token_seconds, 0.99),
            "itl_mean": fmean(self.inter_token_seconds or [0]),
            "itl_p99": percentile(self.inter_token_seconds, 0.99),
            "busiest_share": max(self.requests_per_worker) / sum(self.requests_per_worker),
        }


class Replay:
    """One trace, keyed once, to be run under several policies."""

    def __init__(self, rows: Sequence[Row], block_tokens: int = BLOCK_TOKENS, time_scale: float = 1) -> None:
        self._rows = rows
        self._block_tokens = block_tokens
        self._time_scale = time_scale
        self._blocks = [block_names(row, number, block_tokens) for number, row in enumerate(rows)]
        self._keys = [self._key(row, blocks) for row, blocks in zip(rows, self._blocks, strict=True)]

    def _key(self, row: Row, blocks: list[int]) -> RoutingKey:
        """The key of a text with these blocks, as a frontend with no tokenizer would make it."""
        ends = takewhile(lambda end: end <= row.input_length * BYTES_PER_TOKEN, TEXT_BLOCK_ENDS)
        block_bytes = self._block_tokens * BYTES_PER_TOKEN
        hashes = [hash((blocks[(end - 1) // block_bytes], end)) % 2**64 for end in ends]
        # A trace names no conversations. The second block stands for one, as the first is often a system prompt.
        conversation = str(blocks[1]) if len(blocks) > 1 else None
        return RoutingKey(row.input_length + 1, hashes, conversation, 0, True)

    def run(self, policy: str, models: Sequence[EngineModel], stream: bool = True) -> Result:
        router = Router()
        router.configure(policy, RoutingSettings(), Limits(), {}, 0)
        workers = [WorkerSpec(id=str(number)) for number in range(len(models))]
        router.set_workers([Worker(spec=spec, state="healthy", models=(_MODEL,)) for spec in workers], 0)
        session = router.open(lambda _: None)  # With no limits, nothing waits.
        engines = [SimulatedEngine(model, self._block_tokens) for model in models]
        due = [inf] * len(engines)
        events: list[tuple[float, int]] = []  # a heap of times and engines; stale if the time is not in `due`
        jobs = []
        served = [0] * len(engines)

        def schedule(index: int) -> None:
            due[index] = engines[index].next_event_at()
            if due[index] < inf:
                heappush(events, (due[index], index))

        def run_until(until: float) -> None:
            while events and events[0][0] <= until:
                now, index = heappop(events)
                if now == due[index]:
                    job = engines[index].advance(now)
                    if job.finished_at == now:
                        usage = job.input_tokens, job.cached_tokens, job.output_tokens
                        router.finish(session, Finish(job.number, "any", Outcome.OK, *usage), now)
                    elif stream:
                        router.first_token(session, job.number, "any", now)
                    schedule(index)

        for number, row in enumerate(self._rows):
            now = row.timestamp / 1000 / self._time_scale
            run_until(now)
            answer = router.select(session, Select(number, "any", 0, _MODEL, self._keys[number], stream), now)
            assert isinstance(answer, Selected)
            index = int(answer.worker)
            jobs.append(Job(number, now, row.input_length, max(1, row.output_length), self._blocks[number]))
            engines[index].submit(jobs[-1], now)
            served[index] += 1
            schedule(index)
        run_until(inf)
        return Result(
            policy,
            sorted(job.first_token_at - job.arrived_at for job in jobs),
            sorted((j.finished_at - j.first_token_at) / (j.output_tokens - 1) for j in jobs if j.output_tokens > 1),
            sum(job.cached_tokens for job in jobs) / max(1, sum(job.input_tokens for job in jobs)),
            served,
        )
