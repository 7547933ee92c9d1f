"""One engine's health, on a fake clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.workers.health import (
    MAX_REPLY_SECONDS,
    MAX_STEP_SECONDS,
    QUIET_SECONDS,
    Condition,
    EngineHealth,
    Load,
    Miss,
)

IDLE = Load()
ONE_REQUEST = Load(requests=1)
ONE_STREAM = Load(requests=1, streams=1)


def running(**options):
    health = EngineHealth(0, **options)
    health.probe_passed(0.001, 0)
    health.deep_check_passed(0)
    health.update(IDLE, 0)
    return health


def condition(health, load, now, activity=None):
    health.update(load, now)
    if activity:
        assert health.needs_sample(now)
        health.sampled(activity, now)
        health.update(load, now)
    return health.condition


def miss_probes(health, miss=Miss.SILENT, now=QUIET_SECONDS):
    health.probe_missed(miss, "a cause", now - 2)
    health.probe_missed(miss, "a cause", now)


def miss_deep_checks(health, miss=Miss.SILENT, now=7):
    health.deep_check_missed(miss, "a cause", now - 3)
    health.deep_check_missed(miss, "a cause", now)


def test_a_hang_needs_two_misses_and_a_quiet_spell():
    health = running()
    miss_probes(health, now=QUIET_SECONDS - 0.1)
    assert condition(health, IDLE, QUIET_SECONDS - 0.1) is Condition.HEALTHY
    health.probe_missed(Miss.SILENT, "no answer", QUIET_SECONDS)
    assert condition(health, IDLE, QUIET_SECONDS) is Condition.HUNG
    assert health.cause == "no answer"


def test_the_misses_that_follow_a_freeze_of_our_own_eject_nobody():
    health = running()
    health.probe_missed(Miss.SILENT, "", 100)
    health.deep_check_missed(Miss.SILENT, "", 100)
    assert condition(health, ONE_STREAM, 100) is Condition.HEALTHY


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.floats(0, QUIET_SECONDS - 0.1), st.lists(st.sampled_from([Miss.SILENT, Miss.ERROR])))))
def test_an_engine_that_keeps_streaming_is_never_ejected_by_missed_checks(rounds):
    health = running()
    now = 0
    for gap, misses in rounds:
        health.produced(now, streamed=True)
        now += gap
        for miss in misses:
            health.probe_missed(miss, "", now)
            health.deep_check_missed(miss, "", now)
        assert condition(health, ONE_STREAM, now) is Condition.HEALTHY


def test_a_slow_health_route_gets_the_time_that_it_takes():
    health = EngineHealth(0)
    assert health.probe_timeout > 20
    health.probe_passed(3, 3)
    assert health.probe_timeout == 9
    health.probe_passed(0.001, 4)
    assert health.probe_timeout == 2


@pytest.mark.parametrize(
    ("supervised", "load", "activity", "expected"),
    [
        (True, ONE_REQUEST, "computing", Condition.BUSY),
        (False, ONE_STREAM, "computing", Condition.BUSY),
        (True, IDLE, "computing", Condition.HUNG),
        (True, ONE_REQUEST, "stopped", Condition.HUNG),
        (True, ONE_REQUEST, "idle", Condition.UNAVAILABLE),
        (True, ONE_REQUEST, "unreachable", Condition.HUNG),
        (True, ONE_STREAM, "idle", Condition.HUNG),
        (False, ONE_REQUEST, "idle", Condition.HUNG),
        (False, ONE_REQUEST, "unknown", Condition.HUNG),
    ],
)
def test_an_engine_that_answers_no_probe_is_judged_by_its_processes(supervised, load, activity, expected):
    health = running(supervised=supervised, observable=True)
    miss_probes(health)
    assert condition(health, load, QUIET_SECONDS, activity) is expected


def test_requests_leave_a_silent_engine_whose_node_never_reports():
    health = running(supervised=True, observable=True)
    miss_probes(health)
    assert condition(health, ONE_REQUEST, QUIET_SECONDS) is Condition.BUSY
    assert condition(health, ONE_REQUEST, QUIET_SECONDS + 5) is Condition.HUNG


def test_requests_stay_until_the_first_sample_but_do_not_wait_long_for_it():
    health = running(observable=True)
    miss_probes(health)
    assert condition(health, ONE_REQUEST, QUIET_SECONDS + 1) is Condition.BUSY
    assert condition(health, ONE_REQUEST, QUIET_SECONDS + 5) is Condition.HUNG


def test_one_idle_sample_does_not_end_a_computation():
    health = running(observable=True)
    miss_probes(health)
    condition(health, ONE_REQUEST, 30, "computing")
    assert condition(health, ONE_REQUEST, 32, "idle") is Condition.BUSY
    assert condition(health, ONE_REQUEST, 36, "idle") is Condition.HUNG


@pytest.mark.parametrize(("fail", "limit"), [(miss_probes, MAX_REPLY_SECONDS), (miss_deep_checks, MAX_STEP_SECONDS)])
def test_a_hang_that_spins_is_excused_only_for_so_long(fail, limit):
    health = running(observable=True)
    fail(health)
    assert condition(health, ONE_REQUEST, limit - 1, "computing") is Condition.BUSY
    assert condition(health, ONE_REQUEST, limit, "computing") is Condition.HUNG


@pytest.mark.parametrize(
    ("observable", "load", "activity", "expected"),
    [
        (False, ONE_REQUEST, None, Condition.BUSY),
        (True, ONE_REQUEST, "unknown", Condition.BUSY),
        (True, ONE_REQUEST, "idle", Condition.HUNG),
        (False, IDLE, None, Condition.HUNG),
    ],
)
def test_an_engine_with_long_steps_is_busy_unless_its_processes_show_otherwise(observable, load, activity, expected):
    health = running(observable=observable)
    health.has_long_steps = True
    miss_deep_checks(health)
    assert condition(health, load, 30, activity) is expected


def test_a_stopped_child_is_a_hang_even_where_no_check_shows_it():
    health = running(observable=True)
    health.update(ONE_REQUEST, 1)
    assert condition(health, ONE_REQUEST, 1 + QUIET_SECONDS, "stopped") is Condition.HUNG
    health.probe_passed(0, 6)
    assert condition(health, IDLE, 6) is Condition.HUNG
    assert condition(health, IDLE, 7, "idle") is Condition.HEALTHY


def test_neither_probes_nor_replies_that_need_no_scheduler_hide_a_hung_one():
    health = running()
    health.produced(5, streamed=False)
    assert health.needs_deep_check(5)
    miss_deep_checks(health, now=12)
    health.probe_passed(0, 12)
    health.produced(12, streamed=False)
    assert condition(health, IDLE, 12) is Condition.HUNG
    health.deep_check_passed(13)
    assert condition(health, IDLE, 13) is Condition.HEALTHY


def test_only_an_engine_that_holds_requests_and_produces_nothing_is_suspect():
    health = running()
    health.update(IDLE, 100)
    assert not health.suspect(100)
    health.update(ONE_STREAM, 101)
    health.produced(104, streamed=True)
    assert not health.needs_deep_check(105)
    assert health.suspect(106)
    assert health.needs_deep_check(106)


def test_a_sleeping_engine_is_paused_for_as_long_as_it_says_so():
    health = running()
    for now in range(1, 1000):
        health.deep_check_missed(Miss.PAUSED, "asleep", now)
        assert condition(health, IDLE, now) is Condition.PAUSED


def test_an_engine_that_says_it_is_dead_has_failed():
    health = running()
    miss_probes(health, Miss.ERROR)
    assert condition(health, IDLE, QUIET_SECONDS) is Condition.UNAVAILABLE
    miss_deep_checks(health, Miss.ERROR)
    assert condition(health, IDLE, 7) is Condition.FAILED


@pytest.mark.parametrize(("deep", "expected"), [(Miss.SILENT, Condition.PAUSED), (Miss.ERROR, Condition.UNAVAILABLE)])
def test_requests_leave_an_engine_that_is_paused_but_not_one_that_drains(deep, expected):
    health = running()
    health.probe_missed(Miss.PAUSED, "not ready", 1)
    assert condition(health, ONE_REQUEST, 1) is Condition.UNAVAILABLE
    miss_deep_checks(health, deep)
    health.probe_missed(Miss.PAUSED, "not ready", 8)
    assert condition(health, ONE_REQUEST, 8) is expected
    health.probe_passed(0, 9)
    assert condition(health, ONE_REQUEST, 9) is Condition.HEALTHY


def test_an_engine_that_turns_not_ready_because_it_hangs_is_not_paused():
    health = running()
    miss_deep_checks(health)
    health.probe_missed(Miss.PAUSED, "not ready", 25)
    assert condition(health, IDLE, 25) is Condition.HUNG


def test_an_engine_that_thaws_as_not_ready_gets_the_deep_check_that_makes_it_ready():
    health = running()
    miss_probes(health)
    assert not health.needs_deep_check(30)
    health.probe_missed(Miss.PAUSED, "not ready", 30)
    assert health.needs_deep_check(30)
    assert health.suspect(30)


def test_a_closed_listener_moves_only_streams_that_have_gone_silent():
    health = running()
    health.probe_missed(Miss.REFUSED, "refused", 1)
    health.produced(10, streamed=True)
    assert condition(health, ONE_STREAM, 11) is Condition.UNAVAILABLE
    assert condition(health, ONE_REQUEST, 10 + QUIET_SECONDS) is Condition.UNAVAILABLE
    assert condition(health, ONE_STREAM, 10 + QUIET_SECONDS) is Condition.HUNG


def test_an_engine_that_the_last_coordinator_found_unresponsive_stays_out_until_a_deep_check_passes():
    health = EngineHealth(0)
    health.restore(healthy=False, unresponsive=True)
    health.probe_passed(0, 1)
    assert condition(health, IDLE, 1) is Condition.PAUSED
    health.deep_check_passed(2)
    assert condition(health, IDLE, 2) is Condition.HEALTHY


def test_a_large_fleet_spaces_out_only_the_deep_checks_of_engines_under_no_suspicion():
    health = running()
    health.deep_check_passed(100)
    assert [health.needs_deep_check(now, stretch=6) for now in (129, 130)] == [False, True]
    health.update(ONE_STREAM, 101)
    assert health.needs_deep_check(103, stretch=6)
