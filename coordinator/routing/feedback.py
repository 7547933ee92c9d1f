"""Turns a sample of the requests into measurements for the estimators, and gives workers the resulting costs."""

from collections.abc import Sequence
from operator import attrgetter

from coordinator.routing.estimation.cache_capacity import make_probe
from coordinator.routing.index.sampling import tokens_in
from coordinator.routing.ledger import LatencySample, Pool, Reservation, WorkerLoad
from ipc.link import Finish
from ipc.workers import PREFILL

# A pool samples one request in this many seconds, after a burst. The cap bounds the CPU that learning takes.
_SAMPLE_SECONDS = 0.004
_SAMPLE_BURST = 128

_in_flight = attrgetter("in_flight")


def start_sample(reservation: Reservation, worker: WorkerLoad, candidates: Sequence[WorkerLoad], now: float) -> None:
    """Call it once `pool.next_sample_at` has passed, after the choice of `worker` and before its reservation."""
    pool = reservation.pool
    pool.next_sample_at = max(pool.next_sample_at, now - _SAMPLE_BURST * _SAMPLE_SECONDS) + _SAMPLE_SECONDS
    pending = worker.pending_tokens(now)
    probe = make_probe(worker.index, reservation.key, reservation.blocks)
    reservation.sample = LatencySample(pending, worker.load_seconds(now), probe)
    if pool.role == PREFILL:
        pool.decode_weight = 1.0  # Nothing is decoded here, so load only breaks ties.
        return
    if not worker.has_remote_prefill:
        least_loaded = min(candidates, key=_in_flight)
        pool.decode_weight_controller.observe(
            _first_token_wait(reservation, worker, reservation.match_blocks, now),
            _first_token_wait(reservation, least_loaded, least_loaded.match_blocks(reservation), now),
        )
    pool.latency.observe_prompt(reservation.key.num_tokens, pending)
    pool.decode_weight = pool.latency.decode_weight(pool.decode_weight_controller.factor)


def learn(reservation: Reservation, worker: WorkerLoad, sample: LatencySample, finish: Finish, now: float) -> None:
    """Learns from a sampled request that has succeeded."""
    pool = reservation.pool
    latency = pool.latency
    tokens = reservation.key.num_tokens
    uncached: float = tokens - reservation.cached_tokens
    if finish.prompt_tokens > 0 and tokens:
        if reservation.key.from_text:
            pool.tokens_per_key_token.add(finish.prompt_tokens / tokens)
        # A decode worker's count is ignored: it reports its prefill worker's cache hits, or the whole prompt.
        if finish.cached_tokens >= 0 and not worker.has_remote_prefill:
            cached_share = min(1.0, finish.cached_tokens / finish.prompt_tokens)
            uncached = tokens * (1 - cached_share)
            if reservation.worker_epoch == worker.epoch:
                _correct_index(reservation, worker, sample, cached_share)
    first_token_at = reservation.first_token_at
    seconds = now - (reservation.selected_at if first_token_at is None else first_token_at)
    load = max(1.0, (worker.load_seconds(now) - sample.load_seconds) / seconds) if seconds > 0 else 1.0
    load += worker.outside.requests
    if first_token_at is not None:
        latency.learn_prefill(worker, uncached, sample.prefill_seconds)
        latency.learn_decode(worker, finish.completion_tokens - 1, load, seconds)
    elif finish.completion_tokens >= 0:
        latency.learn_non_streaming(worker, sample.pending_tokens, uncached, finish.completion_tokens, load, seconds)
    # Calibrating visits every member, so it runs once per `len(members)` samples for a constant cost per sample.
    pool.samples_since_calibration += 1
    if pool.samples_since_calibration >= len(pool.members) or not latency.prompt_token_seconds:
        calibrate(pool)


def calibrate(pool: Pool) -> None:
    """Brings the costs of the pool's members, and the weight of decode, up to date with the measurements."""
    pool.samples_since_calibration = 0
    for worker, costs in zip(pool.members, pool.latency.calibrate(pool.members), strict=True):
        worker.set_costs(costs)
        if pool.cache_capacity.samples:
            worker.index.estimated_capacity_tokens = worker.cache_capacity.capacity_or(pool.cache_capacity.capacity)
    pool.uncached_weight = pool.latency.uncached_weight()
    pool.decode_weight_controller.adjust(pool.members, pool.latency.slowdown)


def _first_token_wait(reservation: Reservation, worker: WorkerLoad, depth: int, now: float) -> float:
    """In prompt tokens on a typical worker."""
    key = reservation.key
    return (worker.pending_tokens(now) + key.num_tokens - tokens_in(key, depth)) * worker.prefill_cost


def _correct_index(reservation: Reservation, worker: WorkerLoad, sample: LatencySample, cached_share: float) -> None:
    index = worker.index
    # Tokens that were expected in the cache, but were not there, have been written again.
    index.tokens_written += max(0.0, reservation.cached_tokens - reservation.key.num_tokens * cached_share)
    if probe := sample.probe:
        hit = cached_share >= probe.hit_share
        typical = reservation.pool.cache_capacity
        typical.add(probe.age, hit)
        worker.cache_capacity.add(probe.age, hit)
        index.estimated_capacity_tokens = worker.cache_capacity.capacity_or(typical.capacity)
