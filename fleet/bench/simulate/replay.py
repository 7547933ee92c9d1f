"""Runs a trace through a simulated cluster, and sums up how it went."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

from msgspec.structs import replace

from fleet.bench.simulate.cluster import Bypass, Scaling, SimulatedCluster
from fleet.bench.simulate.engine import EngineModel, Job
from fleet.bench.trace import BLOCK_TOKENS, Row, block_names, percentile
from ipc.routing_key import BYTES_PER_TOKEN, TEXT_BLOCK_ENDS, RoutingKey


@dataclass(frozen=True)
class Result:
    """How one policy did on a trace."""

    policy: str
    first_token_seconds: list[float]  # in rising order
    inter_token_seconds: list[float]  # each request's mean, in rising order
    cache_hits: float
    requests_per_worker: list[int]  # of each that was ever started
    replica_seconds: float  # until the last arrival
    peak_workers: int

    def summary(self) -> dict[str, float]:
        return {
            "cache_hits": self.cache_hits,
            "ttft_mean": fmean(self.first_token_seconds),
            "ttft_p50": percentile(self.first_token_seconds, 0.5),
            "ttft_p99": percentile(self.first_token_seconds, 0.99),
            "itl_mean": fmean(self.inter_token_seconds or [0]),
            "itl_p99": percentile(self.inter_token_seconds, 0.99),
            "busiest_share": max(self.requests_per_worker) / sum(self.requests_per_worker),
            "replica_seconds": self.replica_seconds,
            "peak_workers": self.peak_workers,
            "workers_started": len(self.requests_per_worker),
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

    def _job(self, number: int, row: Row, blocks: list[int]) -> Job:
        return Job(number, row.timestamp / 1000 / self._time_scale, row.input_length, max(1, row.output_length), blocks)

    def run(
        self,
        policy: str,
        models: Sequence[EngineModel],
        stream: bool = True,
        scaling: Scaling | None = None,
        bypass: Bypass | None = None,
    ) -> Result:
        """The result leaves out the requests of `bypass`."""
        cluster = SimulatedCluster(policy, models, self._block_tokens, stream, scaling, bypass)
        jobs = [self._job(number, row, self._blocks[number]) for number, row in enumerate(self._rows)]
        bypassing = deque(
            self._job(number, row, block_names(replace(row, hash_ids=[]), number, self._block_tokens))
            for number, row in enumerate(bypass.rows if bypass else (), len(jobs))
        )
        for job, key in zip(jobs, self._keys, strict=True):
            while bypassing and bypassing[0].arrived_at <= job.arrived_at:
                cluster.submit_bypassing(bypassing.popleft())
            cluster.submit(job, key)
        cluster.finish()
        return Result(
            policy,
            sorted(job.first_token_at - job.arrived_at for job in jobs),
            sorted((j.finished_at - j.first_token_at) / (j.output_tokens - 1) for j in jobs if j.output_tokens > 1),
            sum(job.cached_tokens for job in jobs) / max(1, sum(job.input_tokens for job in jobs)),
            [replica.served for replica in cluster.replicas],
            cluster.replica_seconds(jobs[-1].arrived_at),
            cluster.peak,
        )
