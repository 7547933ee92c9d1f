import os

import pytest

from ipc import metrics
from ipc.counters import CounterReader, Counters, create_memory


@pytest.fixture
def memory():
    descriptor = create_memory()
    yield descriptor
    os.close(descriptor)


def test_counts_add_up_over_lanes_and_outlast_their_writers(memory):
    reader = CounterReader(memory)
    Counters(memory, 1).add(metrics.PROMPT_TOKENS, "a", amount=5)
    assert reader.read(())["fleet_prompt_tokens_total", ("a",)] == [5]
    successor = Counters(memory, 1)
    successor.add(metrics.PROMPT_TOKENS, "b")
    successor.add(metrics.PROMPT_TOKENS, "a", amount=2)
    Counters(memory, 300).add(metrics.PROMPT_TOKENS, "a", amount=10)
    assert reader.read(()) == {("fleet_prompt_tokens_total", ("a",)): [17], ("fleet_prompt_tokens_total", ("b",)): [1]}


def test_a_histogram_counts_a_value_in_the_first_bucket_that_holds_it(memory):
    counters = Counters(memory, 0)
    for seconds in (0.001, 0.0011, 1e6):
        counters.observe(metrics.QUEUE_SECONDS, seconds, "m")
    *buckets, overflow, total = CounterReader(memory).read(())["fleet_queue_seconds", ("m",)]
    assert (buckets[:3], overflow, total) == ([1, 1, 0], 1, pytest.approx(1e6 + 0.0021))


def test_a_gauge_ends_with_its_writer(memory):
    reader, series = CounterReader(memory), ("fleet_generator_batch_size", ("generator-0",))
    Counters(memory, 70).set(metrics.BATCH_SIZE, 4, "generator-0")
    assert reader.read({70})[series] == [4]
    assert series not in reader.read(())
    Counters(memory, 70)
    assert series not in reader.read({70})


def test_a_full_lane_keeps_its_series_right_and_says_so(memory, caplog):
    counters = Counters(memory, 0)
    for number in range(4000):
        counters.observe(metrics.QUEUE_SECONDS, 1, f"model-{number}")
    totals = CounterReader(memory).read(())
    assert 3000 < len(totals) < 4000
    assert {sum(values) for values in totals.values()} == {2}
    assert caplog.text.count("no room") == 1
