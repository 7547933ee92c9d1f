from frontends.proxy.meters import Meters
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
