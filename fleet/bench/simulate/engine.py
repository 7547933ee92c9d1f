"""A model of an inference engine: an LRU prefix cache, one first-come prefill queue and a decode batch."""

from collections import OrderedDict, deque
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from math import inf


@dataclass(frozen=True, kw_only=True)
class EngineModel:
    """The size and speed of one simulated engine."""

    cache_tokens: int = 1_000_000
    prefill_rate: float = 7000  # prompt tokens a second
    decode_rate: float = 50  # tokens a second of a stream that runs alone
    slowdown: float = 0.025  # each further stream lengthens a decode step by this share
    # While a prompt is prefilled, each decode step waits for this many of its tokens.
    prefill_chunk: int = 0

    def scaled(self, prefill: float, decode: float) -> "EngineModel":
        """The same engine with its speeds multiplied by these factors."""
        return replace(self, prefill_rate=self.prefill_rate * prefill, decode_rate=self.decode_rate * decode)


@dataclass(slots=True, eq=False)
class Job:
    """One request on an engine."""

    number: int
    arrived_at: float
    input_tokens: int
    output_tokens: int
    blocks: list[int]
    cached_tokens: int = 0
    first_token_at: float = 0.0
    finished_at: float = inf


class SimulatedEngine:
    """Runs jobs in virtual time. All streams advance together on one count of steps, so no token needs an event."""

    def __init__(self, model: EngineModel, block_tokens: int) -> None:
        self._model = model
        self._block_tokens = block_tokens
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._prefilling: deque[Job] = deque()
        self._decoding: list[tuple[float, int, Job]] = []  # a heap, by the step at which each ends
        self._steps = self._steps_at = 0.0

    def submit(self, job: Job, now: float) -> None:
        self._count_steps(now)
        cache = self._cache
        hits = next((depth for depth, block in enumerate(job.blocks) if block not in cache), len(job.blocks))
        for block in reversed(job.blocks):  # A prompt's tail is evicted before its head.
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) * self._block_tokens > self._model.cache_tokens:
            cache.popitem(last=False)
        job.cached_tokens = max(0, min(hits * self._block_tokens, job.input_tokens - 1))
        starts_at = self._prefilling[-1].first_token_at if self._prefilling else now
        job.first_token_at = starts_at + (job.input_tokens - job.cached_tokens) / self._model.prefill_rate
        self._prefilling.append(job)

    def load(self) -> tuple[int, int]:
        """The running and the waiting requests. As on vLLM, a request runs from the start of its prefill."""
        waiting = max(0, len(self._prefilling) - 1)
        return len(self._decoding) + len(self._prefilling) - waiting, waiting

    def next_event_at(self) -> float:
        first_token_at = self._prefilling[0].first_token_at if self._prefilling else inf
        if not self._decoding:
            return first_token_at
        return min(first_token_at, self._steps_at + max(0, self._decoding[0][0] - self._steps) * self._step_seconds())

    def advance(self, now: float) -> Job:
        """Returns the job that has its first token, or its last, at `now`, which is `next_event_at()`."""
        self._count_steps(now)
        if self._prefilling and self._prefilling[0].first_token_at <= now:
            job = self._prefilling.popleft()
            heappush(self._decoding, (self._steps + job.output_tokens - 1, job.number, job))
        else:
            job = heappop(self._decoding)[2]
            job.finished_at = now
        return job

    def _step_seconds(self) -> float:
        model = self._model
        seconds = (1 + model.slowdown * (len(self._decoding) - 1)) / model.decode_rate
        if self._prefilling:
            job = self._prefilling[0]
            seconds += min(model.prefill_chunk, job.input_tokens - job.cached_tokens) / model.prefill_rate
        return seconds

    def _count_steps(self, now: float) -> None:
        if self._decoding:
            self._steps += (now - self._steps_at) / self._step_seconds()
        self._steps_at = now
