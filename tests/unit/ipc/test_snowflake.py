import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipc.counters import Counters, create_memory
from ipc.snowflake import EPOCH_MS, IdGenerator, Snowflake

NOW = EPOCH_MS / 1000 + 86_400


def test_an_id_holds_its_time_node_process_and_sequence():
    generator = IdGenerator(3, 2, [0], lambda: NOW)
    first, second = generator.next_id(), generator.next_id()
    assert first == 86_400_000 << 24 | 3 << 16 | 2 << 10
    assert Snowflake.parse(second) == Snowflake(int(NOW * 1000), 3, 2, 1)


def test_a_sequence_overflow_neither_repeats_nor_waits():
    generator = IdGenerator(0, 0, [0], lambda: NOW)
    ids = [generator.next_id() for _ in range(5000)]
    assert ids == sorted(set(ids))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.floats(-5, 5), st.integers(1, 1500), st.booleans()), max_size=12))
def test_ids_only_rise_through_clock_steps_and_restarts(history):
    now, high_water, ids = NOW, [0], []
    generator = IdGenerator(1, 1, high_water, lambda: now)
    for step, count, restart in history:
        now += step
        if restart:
            generator = IdGenerator(1, 1, high_water, lambda: now)  # noqa: B023
        ids += [generator.next_id() for _ in range(count)]
    assert ids == sorted(set(ids))


def test_the_next_holder_of_a_lane_continues_after_the_last_in_shared_memory():
    memory = create_memory()
    before = IdGenerator(0, 5, Counters(memory, 5).id_high_water, lambda: NOW).next_id()
    after = IdGenerator(0, 5, Counters(memory, 5).id_high_water, lambda: NOW - 3600).next_id()
    os.close(memory)
    assert after > before


def test_processes_side_by_side_share_no_id():
    generators = [IdGenerator(0, process, [0], lambda: NOW) for process in (0, 1, 63)]
    assert len({generator.next_id() for generator in generators for _ in range(2000)}) == 6000


def test_ids_stay_in_the_range_that_tensorrt_llm_takes():
    assert IdGenerator(0, 0, [0], lambda: 0.0).next_id() >= 2**40
    last = (EPOCH_MS + 2**39 - 2) / 1000
    assert IdGenerator(255, 63, [0], lambda: last).next_id() < 2**63 - 1
    with pytest.raises(OverflowError, match="2043"):
        IdGenerator(0, 0, [0], lambda: last + 1).next_id()
