"""Learns how fast a pool's workers are, from the times and token counts of finished requests.

The model: a worker prefills one prompt after another at its own rate, and with `n` requests in flight an
output token takes `step * (1 + slowdown * n)`. Each worker has its own step; the slowdown is the pool's.
"""

from collections.abc import Sequence
from math import sqrt
from statistics import median

from coordinator.routing.estimation.averages import Mean, Ratio
from coordinator.routing.estimation.decode_weight import DecodeWeightController
from coordinator.routing.ledger import LatencySample, Reservation, WorkerLoad
from ipc.link import Finish

# Bounds on the share of a token's time that is due to the other requests. Well-balanced workers differ too
# little in load for a sure estimate, and one near zero would let load drift unchecked.
_LOAD_SHARE = (0.1, 0.9)
_FIRST_SLOWDOWN = 0.25
# Only until replies have shown otherwise, and only where no first token tells the two apart.
_FIRST_PROMPT_TOKENS_PER_STEP = 100
# A worker that has missed this many rounds is measured afresh: it may no longer be slow.
_STALE_ROUNDS = 32
_DECODE_WEIGHT = 0.3


class LatencyModel:
    def __init__(self, decodes: bool) -> None:
        self._decodes = decodes
        self.prompt_token_seconds = 0.0  # of a typical worker; 0 until known
        self.step_seconds = 0.0
        self.slowdown = _FIRST_SLOWDOWN
        # The prompt tokens that weigh as much as a typical reply's whole decode time.
        self.decode_weight = 0.0
        self.tokens_per_key_token = Mean()
        self._prompt, self._work, self._pending = Mean(), Mean(), Mean()
        self._reply_tokens, self._load = Mean(), Mean()
        self._load_variance, self._load_covariance = Mean(512), Mean(512)
        self._tradeoff = DecodeWeightController()
        self._lessons = 0

    def observe(self, worker: WorkerLoad, request: Reservation, lesson: LatencySample) -> None:
        """Notes the traffic's shape, which is known before any reply."""
        self._prompt.add(request.key.num_tokens)
        self._pending.add(lesson.pending_tokens)
        prefill = self._prompt.value + self._pending.value + 1
        if not self._decodes:
            self.decode_weight = 1.0
            return
        self._tradeoff.observe(request, worker)
        decode = 0.0
        if self.prompt_token_seconds:
            decode = self._reply_tokens.value * self.step_seconds / self.prompt_token_seconds
        # Halfway between weighing seconds alike, which would ignore the first token of a long reply, and
        # weighing each phase against its own length.
        weight = _DECODE_WEIGHT * sqrt(prefill * max(prefill, decode))
        self.decode_weight = self._tradeoff.factor * weight / (1 + self.slowdown * self._load.value)

    def learn(
        self, worker: WorkerLoad, request: Reservation, lesson: LatencySample, finish: Finish, now: float
    ) -> None:
        tokens = request.key.num_tokens
        work: float = tokens - request.cached_tokens
        if finish.prompt_tokens > 0 and tokens:
            if request.key.from_text:
                self.tokens_per_key_token.add(finish.prompt_tokens / tokens)
            # What a fed worker reports as cached is what its prefill worker held, or all that it was sent.
            if finish.cached_tokens >= 0 and not worker.fed:
                share = min(1.0, finish.cached_tokens / finish.prompt_tokens)
                work = tokens * (1 - share)
                if request.epoch == worker.epoch:
                    worker.cache.written += max(0.0, request.cached_tokens - tokens * share)
                    if lesson.question:
                        worker.capacity.learn(worker.cache, lesson.question.age, share >= lesson.question.share)
        seconds = now - (request.selected_at if request.first_token_at is None else request.first_token_at)
        load = max(1.0, (worker.load_seconds(now) - lesson.load_seconds) / seconds) if seconds > 0 else 1.0
        if request.first_token_at is not None:
            self._learn_prefill(worker, work, lesson.prefill_seconds)
            self._learn_decode(worker, finish.completion_tokens - 1, load, seconds)
        elif finish.completion_tokens >= 0:
            self._learn_both(worker, lesson, work, finish.completion_tokens, load, seconds)
        self._lessons += 1
        members = request.pool.members
        if self._lessons >= len(members) or not self.prompt_token_seconds:
            self.calibrate(members)

    def _learn_prefill(self, worker: WorkerLoad, work: float, seconds: float) -> None:
        self._work.add(work)
        # The time of a short prompt is mostly overhead.
        if work > 0 and work >= self._work.value / 2 and seconds > 0 and not worker.fed:
            worker.prefill_times.add(work, seconds)

    def _learn_decode(self, worker: WorkerLoad, tokens: int, load: float, seconds: float) -> None:
        if tokens <= 0 or seconds <= 0:
            return
        self._reply_tokens.add(tokens)
        self._load.add(load)
        times = worker.decode_times
        if times.samples:
            # Against the worker's own habit, so that a fast worker's greater load is not read as a speed-up.
            excess, weight = load - worker.usual_load, sqrt(tokens)
            self._load_variance.add(weight * excess * excess)
            self._load_covariance.add(weight * excess * min(3.0, seconds / tokens / times.value - 1))
        times.add(tokens, seconds)
        worker.usual_load += (load - worker.usual_load) * tokens / times.work

    def _learn_both(
        self, worker: WorkerLoad, lesson: LatencySample, work: float, tokens: int, load: float, seconds: float
    ) -> None:
        """With no first token, the time is split as the estimates would have it, which in turn improves them."""
        tokens_per_step: float = _FIRST_PROMPT_TOKENS_PER_STEP
        if worker.prefill_rate and self.step_seconds:
            tokens_per_step = worker.prefill_rate * self.step_seconds * worker.decode_cost
        decode = tokens * (1 + self.slowdown * load) * tokens_per_step
        if worker.fed:
            work = 0
        if (total := lesson.pending_tokens + work + decode) > 0:
            self._learn_prefill(worker, work, seconds * work / total)
            self._learn_decode(worker, tokens, load, seconds * decode / total)

    def calibrate(self, members: Sequence[WorkerLoad]) -> None:
        """Sets each worker's costs. It runs once in `len(members)` lessons, so a large pool pays no more."""
        self._lessons = 0
        if self._load_variance.samples >= 32 and self._load_variance.value > 0:
            load = max(1.0, self._load.value)
            share = self._load_covariance.value / self._load_variance.value * load
            share = min(max(share, _LOAD_SHARE[0]), _LOAD_SHARE[1])
            self.slowdown = share / (1 - share) / load
        if prefill := [worker.prefill_times.value for worker in members if worker.prefill_times.samples]:
            self.prompt_token_seconds = median(prefill)
        if decode := [
            w.decode_times.value / (1 + self.slowdown * w.usual_load) for w in members if w.decode_times.samples
        ]:
            self.step_seconds = median(decode)
        stale = max((worker.last_turn for worker in members), default=0) - _STALE_ROUNDS * len(members)
        for worker in members:
            if worker.last_turn < stale and not worker.in_flight:
                worker.prefill_times, worker.decode_times = Ratio(), Ratio()
            if self.prompt_token_seconds:
                worker.prefill_cost = 1.0 if worker.fed else worker.prefill_times.relative_to(self.prompt_token_seconds)
                worker.prefill_rate = 1 / (self.prompt_token_seconds * worker.prefill_cost)
            if self.step_seconds:
                typical = self.step_seconds * (1 + self.slowdown * worker.usual_load)
                worker.decode_cost = worker.decode_times.relative_to(typical)
            # One more request is slowed by each of the others, and slows each of them as much.
            worker.decode_step = 2 * self.slowdown * worker.decode_cost
            worker.change_load(0, 0.0)
        self._tradeoff.adjust(members, self.slowdown)
