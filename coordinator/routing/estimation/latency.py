"""Learns how fast a pool's workers are, from the times and token counts of finished requests.

The model: a worker prefills one prompt after another at its own rate, and with `n` requests in flight an
output token takes `step * (1 + slowdown * n)`. Each worker has its own step; the slowdown is the pool's.
"""

from collections.abc import Sequence
from math import sqrt
from statistics import median
from typing import Protocol

from msgspec import Struct, field

from coordinator.routing.estimation.averages import Mean, Ratio

# Bounds on the share of a token's time that is due to the other requests. Well-balanced workers differ too
# little in load for a reliable estimate, and an estimate near zero would let their loads drift apart.
_MIN_LOAD_SHARE = 0.1
_MAX_LOAD_SHARE = 0.9
_INITIAL_SLOWDOWN = 0.25
# Splits a non-streaming reply's time into prefill and decode, until both speeds have been measured.
_INITIAL_PROMPT_TOKENS_PER_STEP = 100
# An idle worker that has been passed over for this many rounds is measured afresh: it may no longer be slow.
_STALE_ROUNDS = 32
_DECODE_WEIGHT = 0.3
MIN_UNCACHED_WEIGHT = 2.0
_MAX_UNCACHED_WEIGHT = 4.0


class WorkerTimings(Struct):
    """What has been measured on one worker."""

    prefill: Ratio = field(default_factory=Ratio)  # seconds per prompt token
    decode: Ratio = field(default_factory=Ratio)  # seconds per output token
    usual_load: float = 0.0  # the requests in flight, averaged over the same tokens as `decode`

    def reset(self) -> None:
        self.prefill = Ratio()
        self.decode = Ratio()


class WorkerCosts(Struct, gc=False):
    """One worker's speed. A cost is relative to a typical worker of the pool."""

    prefill_rate: float  # prompt tokens a second; 0 until known
    prefill_cost: float
    decode_cost: float
    decode_cost_per_request: float  # what each request in flight adds


class MeasuredWorker(Protocol):
    """What estimation reads of a worker. It writes only to `timings`."""

    timings: WorkerTimings
    in_flight: int
    last_turn: int
    has_remote_prefill: bool
    prefill_rate: float
    prefill_cost: float
    decode_cost: float


class LatencyModel(Struct):
    """The speed of a pool's typical worker, and the shape of the pool's traffic."""

    prompt_token_seconds: float = 0.0  # 0 until known
    step_seconds: float = 0.0  # 0 until known
    slowdown: float = _INITIAL_SLOWDOWN
    prompt_tokens: Mean = field(default_factory=Mean)
    uncached_tokens: Mean = field(default_factory=Mean)
    pending_tokens: Mean = field(default_factory=Mean)
    reply_tokens: Mean = field(default_factory=Mean)
    load: Mean = field(default_factory=Mean)
    load_variance: Mean = field(default_factory=lambda: Mean(512))
    load_covariance: Mean = field(default_factory=lambda: Mean(512))

    def observe_prompt(self, prompt_tokens: int, pending_tokens: float) -> None:
        """Takes a request's size and the prompt work ahead of it, which are known before any reply."""
        self.prompt_tokens.add(prompt_tokens)
        self.pending_tokens.add(pending_tokens)

    def uncached_weight(self) -> float:
        """The pending tokens that weigh as much in a score as one uncached token.

        An uncached token delays its own request and later ones, which makes two. It also pushes a token out of the
        cache, which costs the hits that a token gets on average.
        """
        if not self.uncached_tokens.samples:
            return MIN_UNCACHED_WEIGHT
        hits_per_token = max(0.0, self.prompt_tokens.value / max(1.0, self.uncached_tokens.value) - 1)
        return min(MIN_UNCACHED_WEIGHT + hits_per_token, _MAX_UNCACHED_WEIGHT)

    def decode_weight(self, factor: float) -> float:
        """The prompt tokens that weigh as much in a score as a typical reply's whole decode time, times `factor`."""
        prefill = self.prompt_tokens.value + self.pending_tokens.value + 1
        decode = 0.0
        if self.prompt_token_seconds:
            decode = self.reply_tokens.value * self.step_seconds / self.prompt_token_seconds
        # Use the geometric mean of two weights. One counts a second of decode like a second of prefill, which
        # lets long replies swamp the time to first token. The other scales each phase by its typical duration.
        weight = _DECODE_WEIGHT * sqrt(prefill * max(prefill, decode))
        return factor * weight / (1 + self.slowdown * self.load.value)

    def learn_prefill(self, worker: MeasuredWorker, uncached_tokens: float, seconds: float) -> None:
        self.uncached_tokens.add(uncached_tokens)
        # Short prompts are left out, because their time is mostly overhead.
        is_long = uncached_tokens > 0 and uncached_tokens >= self.uncached_tokens.value / 2
        if is_long and seconds > 0 and not worker.has_remote_prefill:
            worker.timings.prefill.add(uncached_tokens, seconds)

    def learn_decode(self, worker: MeasuredWorker, tokens: int, load: float, seconds: float) -> None:
        """`load`: the worker's mean number of requests in flight during those seconds."""
        if tokens <= 0 or seconds <= 0:
            return
        self.reply_tokens.add(tokens)
        self.load.add(load)
        timings = worker.timings
        if timings.decode.samples:
            # Compare with this worker's own averages. A fast worker gets more load, so a comparison between
            # workers would suggest that load speeds decoding up.
            excess_load = load - timings.usual_load
            excess_time = min(3.0, seconds / tokens / timings.decode.value - 1)
            weight = sqrt(tokens)
            self.load_variance.add(weight * excess_load * excess_load)
            self.load_covariance.add(weight * excess_load * excess_time)
        timings.decode.add(tokens, seconds)
        timings.usual_load += (load - timings.usual_load) * tokens / timings.decode.work

    def learn_non_streaming(
        self, worker: MeasuredWorker, pending: float, uncached: float, output: int, load: float, seconds: float
    ) -> None:
        """Splits a reply's time by the present estimates into waiting, prefill and decode, and learns from those."""
        tokens_per_step: float = _INITIAL_PROMPT_TOKENS_PER_STEP
        if worker.prefill_rate and self.step_seconds:
            tokens_per_step = worker.prefill_rate * self.step_seconds * worker.decode_cost
        decode = output * (1 + self.slowdown * load) * tokens_per_step  # in prompt tokens that take as long
        prefill = 0 if worker.has_remote_prefill else uncached
        if (total := pending + prefill + decode) > 0:
            self.learn_prefill(worker, prefill, seconds * prefill / total)
            self.learn_decode(worker, output, load, seconds * decode / total)

    def calibrate(self, workers: Sequence[MeasuredWorker]) -> list[WorkerCosts]:
        """Updates the typical worker from the pool's measurements, and returns each worker's costs."""
        if self.load_variance.samples >= 32 and self.load_variance.value > 0:
            load = max(1.0, self.load.value)
            share = self.load_covariance.value / self.load_variance.value * load
            share = min(max(share, _MIN_LOAD_SHARE), _MAX_LOAD_SHARE)
            self.slowdown = share / (1 - share) / load
        timings = [worker.timings for worker in workers]
        if prefill := [each.prefill.value for each in timings if each.prefill.samples]:
            self.prompt_token_seconds = median(prefill)
        if steps := [
            each.decode.value / (1 + self.slowdown * each.usual_load) for each in timings if each.decode.samples
        ]:
            self.step_seconds = median(steps)
        stale_turn = max((worker.last_turn for worker in workers), default=0) - _STALE_ROUNDS * len(workers)
        for worker in workers:
            if worker.last_turn < stale_turn and not worker.in_flight:
                worker.timings.reset()
        return [self._costs(worker) for worker in workers]

    def _costs(self, worker: MeasuredWorker) -> WorkerCosts:
        """A cost that this pool has not measured stays as it is, because another pool of the worker may have."""
        timings = worker.timings
        costs = WorkerCosts(worker.prefill_rate, worker.prefill_cost, worker.decode_cost, 0.0)
        if typical := self.prompt_token_seconds:
            costs.prefill_cost = 1.0 if worker.has_remote_prefill else timings.prefill.relative_to(typical)
            costs.prefill_rate = 1 / (typical * costs.prefill_cost)
        if self.step_seconds:
            costs.decode_cost = timings.decode.relative_to(self.step_seconds * (1 + self.slowdown * timings.usual_load))
        # The factor is 2 because a new request is slowed by each running one, and slows each of those as much.
        costs.decode_cost_per_request = 2 * self.slowdown * costs.decode_cost
        return costs
