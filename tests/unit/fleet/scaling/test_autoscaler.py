"""The autoscaler and the router's load meter, before simulated engines."""

import pytest

from coordinator.routing.estimation.batch_capacity import BatchCapacity
from fleet.bench.simulate.cluster import Scaling
from fleet.bench.simulate.engine import EngineModel
from fleet.bench.simulate.replay import Replay
from fleet.bench.trace import Row, swept, synthetic_trace
from fleet.scaling.autoscaler import Autoscaler
from ipc.replicas import PoolLoad, Usage

SCALING = Scaling(least=1, start_seconds=10, idle_timeout=60)


def scaled(rows, engine, stream=True):
    return Replay(rows).run("least_load", [engine] * 32, stream, SCALING)


@pytest.mark.parametrize("busy_replicas", [0.2, 2, 5])
def test_a_steady_load_of_prompts_settles_just_above_what_it_needs(busy_replicas):
    rows = synthetic_trace(round(400 * busy_replicas), busy_replicas, input_tokens=1000, output_tokens=2, spread=0.3)
    result = scaled(rows, EngineModel(prefill_rate=1000))
    mean = result.replica_seconds / (rows[-1].timestamp / 1000)
    assert busy_replicas < mean < busy_replicas + 2 * busy_replicas**0.5 + 1
    assert len(result.requests_per_worker) <= result.peak_workers + 1  # It does not flap.
    assert result.summary()["ttft_p50"] < 1.5


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("slowdown", "grows"), [(0.0, False), (0.2, True)])
def test_many_requests_add_replicas_only_if_they_slow_each_other_down(stream, slowdown, grows):
    rows = swept(synthetic_trace(600, 4, input_tokens=10, output_tokens=100, spread=0), 0.1)
    assert (scaled(rows, EngineModel(slowdown=slowdown), stream).peak_workers > 1) is grows


@pytest.mark.parametrize(("start_seconds", "rises"), [(1, True), (60, False)])
def test_a_burst_that_is_over_before_a_replica_could_start_adds_none(start_seconds, rises):
    autoscaler = Autoscaler()
    counts = []
    for tick in range(100):
        usage = Usage(1, 3) if tick < 40 else Usage()
        autoscaler.update(PoolLoad(model="m", servers=1, batch=usage), tick / 5, start_seconds, 300)
        counts.append(autoscaler.rise_to)
    assert (max(counts) > 1) is rises


def test_one_client_that_never_waits_needs_one_replica():
    autoscaler = Autoscaler()
    for second in range(100):
        autoscaler.update(PoolLoad(model="m", servers=3, prefill=Usage(1, 0)), second, 1, 10)
    assert (autoscaler.rise_to, autoscaler.fall_to) == (0, 1)


def test_capacity_is_where_a_token_takes_half_as_long_again():
    capacity = BatchCapacity()
    for concurrency in 1, 2, 4:
        capacity.add(concurrency, 1 + 0.05 * (concurrency - 1), 100)
    assert capacity.estimate() == float("inf")
    capacity.add(32, 1 + 0.05 * 31, 100)
    assert capacity.estimate() == pytest.approx(11)


def test_a_sweep_runs_from_the_lowest_rate_to_the_traces_own_and_back():
    times = [row.timestamp for row in swept([Row(1000 * number, 1, 1) for number in range(2001)], 0.2)]
    gaps = [times[place + 1] - times[place] for place in (0, 1000, 1999)]
    assert gaps == pytest.approx([5000, 1000, 5000], rel=0.01)
