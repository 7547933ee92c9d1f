import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipc.counters import Counters, create_memory
from ipc.snowflake import EPOCH_MS, IdMinter, Snowflake

NOW = EPOCH_MS / 1000 + 86_400


def test_an_id_holds_its_time_node_process_and_sequence():
    minter = IdMinter(3, 2, [0], lambda: NOW)
    first, second = minter.mint(), minter.mint()
    assert first == 86_400_000 << 24 | 3 << 16 | 2 << 10
    assert Snowflake.parse(second) == Snowflake(int(NOW * 1000), 3, 2, 1)


def test_a_sequence_overflow_neither_repeats_nor_waits():
    minter = IdMinter(0, 0, [0], lambda: NOW)
    ids = [minter.mint() for _ in range(5000)]
    assert ids == sorted(set(ids))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.floats(-5, 5), st.integers(1, 1500), st.booleans()), max_size=12))
def test_ids_only_rise_through_clock_steps_and_restarts(history):
    now, high_water, ids = NOW, [0], []
    minter = IdMinter(1, 1, high_water, lambda: now)
    for step, count, restart in history:
        now += step
        if restart:
            minter = IdMinter(1, 1, high_water, lambda: now)  # noqa: B023
        ids += [minter.mint() for _ in range(count)]
    assert ids == sorted(set(ids))


def test_the_next_holder_of_a_lane_continues_after_the_last_in_shared_memory():
    memory = create_memory()
    before = IdMinter(0, 5, Counters(memory, 5).id_high_water, lambda: NOW).mint()
    after = IdMinter(0, 5, Counters(memory, 5).id_high_water, lambda: NOW - 3600).mint()
    os.close(memory)
    assert after > before


def test_processes_side_by_side_share_no_id():
    minters = [IdMinter(0, process, [0], lambda: NOW) for process in (0, 1, 63)]
    assert len({minter.mint() for minter in minters for _ in range(2000)}) == 6000


def test_ids_stay_in_the_range_that_tensorrt_llm_takes():
    assert IdMinter(0, 0, [0], lambda: 0.0).mint() >= 2**40
    last = (EPOCH_MS + 2**39 - 2) / 1000
    assert IdMinter(255, 63, [0], lambda: last).mint() < 2**63 - 1
    with pytest.raises(OverflowError, match="2043"):
        IdMinter(0, 0, [0], lambda: last + 1).mint()
