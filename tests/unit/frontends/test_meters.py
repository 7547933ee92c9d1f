import math
import os
import random

import pytest

from coordinator.monitoring.traffic import Interval, Window, counts_of
from frontends.proxy.meters import Meters, MetersByModel
from ipc import metrics
from ipc.counters import CounterReader, Counters, create_memory


def test_gaps_counted_in_bulk_land_where_single_observations_would():
    metric, memory = metrics.INTER_TOKEN_SECONDS, create_memory()
    counters = Counters(memory, 0)
    meters = Meters(counters, "bulk")
    for gaps in ([0.0, 10.0**6, *metric.buckets], [0.25, 0.25], []):
        meters.gaps += gaps
        meters.flush()
        for gap in sorted(gaps):
            counters.observe(metric, gap, "single")
    series = CounterReader(memory).read([0])
    assert series[metric.name, ("bulk",)] == series[metric.name, ("single",)]
    assert sum(series[metric.name, ("bulk",)][:-1]) == len(metric.buckets) + 4


def percentiles_of(memory, model=None):
    counts = counts_of(CounterReader(memory).read([0]))
    return Window([Interval(1, 1, counts)]).percentiles("first_token", model)


@pytest.mark.parametrize("seed", range(20))
def test_percentiles_are_within_six_percent_of_the_real_ones(seed):
    chance = random.Random(seed)
    scale = 10 ** chance.uniform(-3, 2)
    seconds = [scale * chance.lognormvariate(0, seed % 4 / 3) for _ in range(chance.randint(1, 2000))]
    memory = create_memory()
    meters = Meters(Counters(memory, 0), "m")
    for start in range(0, len(seconds), 100):
        meters.first_tokens += seconds[start : start + 100]
        meters.flush()
    shown = percentiles_of(memory, "m")
    for found, percent in (shown.p50, 50), (shown.p99, 99):
        assert found == pytest.approx(sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1], rel=0.06)


def test_hundreds_of_models_all_fit_a_shard_and_count_in_the_fleets_percentiles():
    memory = create_memory()
    by_model = MetersByModel(Counters(memory, 0))
    for number in range(512):
        meters = by_model[f"m{number}"]
        meters.count("/v1/completions", 200, 1, (1, 1, 1))
        meters.gaps.append(1)
        meters.first_tokens.append(0.1 if number < 100 else 5)
        by_model.flush()
    assert CounterReader(memory).read([0])[metrics.COMPLETION_TOKENS.name, ("m511",)] == [1]
    assert percentiles_of(memory).p50 == pytest.approx(5, rel=0.06)
    assert percentiles_of(memory, "m511").p50 is None


def test_the_cache_hits_of_an_engine_that_reports_none_are_unknown():
    memory = create_memory()
    by_model = MetersByModel(Counters(memory, 0))
    for model, cached in ("silent", -1), ("cold", 0), ("warm", 80):
        by_model[model].count("/v1/completions", 200, 1, (100, cached, 1))
    window = Window([Interval(1, 1, counts_of(CounterReader(memory).read([0])))])
    assert [window.cached_share(model) for model in ("silent", "cold", "warm", None)] == [None, 0, 0.8, 0.4]


def test_a_shards_successive_writers_share_its_room_for_fine_series():
    memory = create_memory()
    for writer in range(3):
        counters = Counters(memory, 1)
        meters = MetersByModel(counters)
        for number in range(40):
            meters[f"model-{writer}-{number}"].count("/v1/completions", 200, 0.1, (1, 1, 1))
        meters.flush()
    assert len(counters.labels_of(metrics.LATENCY)) == 32 + 1
    os.close(memory)
