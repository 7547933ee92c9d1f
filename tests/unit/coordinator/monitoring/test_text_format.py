from types import SimpleNamespace

import pytest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import generate_latest

from coordinator.monitoring.text_format import Family, encode, gauge


@pytest.mark.parametrize("model", ["m", "", 'a"} 1\nforged{b="\\', "é世🙂"])
@pytest.mark.parametrize("value", [0, True, 0.25, 1e21, 123456789012])
def test_the_text_is_what_prometheus_own_library_writes(model, value):
    counter = Family("counter", "c_total", "A counter.", ["route", "model"])
    counter.add(["/r", model], value)
    histogram = Family("histogram", "h", "A histogram.", ["model"])
    histogram.add_histogram([model], [0.001, 5], [1, 0, 2, value])

    their_counter = CounterMetricFamily("c", "A counter.", labels=["route", "model"])
    their_counter.add_metric(["/r", model], value)
    their_histogram = HistogramMetricFamily("h", "A histogram.", labels=["model"])
    their_histogram.add_metric([model], [("0.001", 1), ("5.0", 1), ("+Inf", 3)], value)
    theirs = [their_counter, their_histogram, GaugeMetricFamily("g", "A gauge.", value)]

    expected = generate_latest(SimpleNamespace(collect=lambda: theirs))
    assert encode([counter, histogram, gauge("g", "A gauge.", value)]) == expected
