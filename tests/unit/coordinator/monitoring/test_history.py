"""The charts' points, the events and the problems, on a fake clock."""

import msgspec
import pytest

from coordinator.monitoring.events import MAX_EVENTS, EventLog
from coordinator.monitoring.history import History
from coordinator.monitoring.problems import Recent, find_problems, is_stalled
from coordinator.monitoring.snapshot import Snapshot
from coordinator.monitoring.traffic import counts_of
from ipc import metrics
from ipc.child import FleetState, ProcessInfo, ProcessTable, ReloadResult, Restart
from ipc.replicas import GroupStatus
from ipc.request_log import RequestRecord
from ipc.workers import ModelStatus, Topology, Worker, WorkerSpec

TOKENS = ("m", "tokens", None)
FAILURES = ("m", "failures", (500, "engine_error"))


def saved_and_read(state):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(state), type=type(state))


def test_an_hour_of_points_is_kept_and_a_failure_counts_for_a_minute():
    history = History()
    for second in range(1000, 5000):
        history.sample(second, {TOKENS: 510 * second, FAILURES: 1 + (second >= 4930) + (second >= 4950)}, 3, 0)
    assert len(history.points) == 720
    assert {(point.tokens, point.in_flight, point.first_token_p50) for point in history.points} == {(510, 3, None)}
    assert history.window(60).failures() == {(500, "engine_error"): 1}


def test_a_successor_counts_what_happened_while_no_coordinator_ran():
    history = History()
    for second in range(1000, 1020):
        history.sample(second, {TOKENS: 100 * second}, 0, 0)
    successor = saved_and_read(history)
    successor.sample(1040, {TOKENS: 100 * 1040, FAILURES: 4}, 0, 0)
    assert successor.points[:-1] == history.points
    shown = saved_and_read(successor).traffic(successor.window(60))
    assert (shown.all.tokens_per_second, shown.models["m"].failures) == (100, 4)


def test_requests_that_are_refused_before_routing_count_among_those_of_which_some_failed():
    totals = {
        (metrics.REQUESTS.name, ("/v1/completions", "m", "200")): [90],
        (metrics.REQUESTS.name, ("/v1/completions", "m", "500")): [3],
        (metrics.FAILURES.name, ("m", "engine_error", "500")): [3],
        (metrics.FAILURES.name, ("", "invalid_api_key", "401")): [7],
    }
    history = History()
    history.sample(1000, {}, 0, 0)
    history.sample(1001, counts_of(totals), 0, 0)
    shown = history.traffic(history.window(60))
    assert (shown.all.failures, shown.all.requests, shown.models["m"].requests) == (10, 100, 93)


def test_tokens_that_are_taken_back_are_not_gained_twice():
    history = History()
    for second, tokens in enumerate([0, 100, 90, 100, 120], 1000):
        history.sample(second, {TOKENS: tokens}, 0, 0)
    assert history.window(60).total("tokens") == 120


def test_rates_are_unknown_at_first_and_after_the_clock_is_set_back():
    history = History()
    for now in 1000, 1001, 500:
        history.sample(now, {}, 0, 0)
        assert history.window(10).rate("requests") == (0 if now == 1001 else None)
    assert history.points == []


def test_what_happened_during_a_long_outage_is_not_shown_as_recent():
    history = History()
    for now, tokens in (1000, 0), (1600, 500), (1601, 510):
        history.sample(now, {TOKENS: tokens}, 0, 0)
    assert history.window(60).total("tokens") == 10


def observe(log, now, model="ready", worker="healthy", pid=1, restarts=0, replicas=1, **table):
    topology = Topology(
        workers=(Worker(spec=WorkerSpec(id="w"), state=worker),), models={"m": ModelStatus(state=model)}
    )
    process = ProcessInfo(role="engine", slot=0, name="w", pid=pid, state="ready", restarts=restarts)
    groups = (GroupStatus(name="g", replicas=replicas),)
    known = len(log.events)
    log.observe(now, topology, ProcessTable(processes=(process,), groups=groups, **table), {"w": "it hangs"})
    return [(event.kind, event.text) for event in log.events[known:]]


def test_each_change_is_one_event_across_coordinators():
    log = EventLog()
    assert observe(log, 1) == [("load", "Model m is ready")]
    crash = {"recent_restarts": (Restart(at=2, name="w", cause="was killed"),)}
    assert observe(log, 2, "unavailable", "unhealthy", **crash) == [
        ("outage", "w was killed"),
        ("outage", "Worker w is unhealthy: it hangs"),
        ("outage", "Model m is unavailable"),
    ]
    log = saved_and_read(log)
    assert observe(log, 3, "unavailable", "unhealthy", **crash) == []
    assert observe(log, 4, "loading", "starting", **crash) == [("load", "Model m is loading")]
    assert observe(log, 14, pid=2, restarts=1, **crash) == [
        ("restart", "w was restarted after its failure, and is ready as pid 2"),
        ("recovery", "Model m is ready again after 12 s"),
    ]
    assert observe(log, 15, pid=3, restarts=1, replicas=2, recent_reloads=(ReloadResult(at=15, error="bad key"),)) == [
        ("reload", "A reload was refused: bad key"),
        ("restart", "w was replaced, and is ready as pid 3"),
        ("scaling", "Replicas of g went from 1 to 2"),
    ]


def test_the_log_of_events_is_bounded():
    log = EventLog()
    for now in range(2 * MAX_EVENTS):
        observe(log, now, pid=now + 1)
    assert len(log.events) == MAX_EVENTS
    assert log.events[-1].at == 2 * MAX_EVENTS - 1


def problems(requests=0, failures=None, model="ready", worker="healthy", queued=0, stalled=None, hang_ups=0):
    workers = [{"id": "w", "state": worker}]
    models = [{"name": "org/model", "state": model, "detail": ""}]
    snapshot = Snapshot(FleetState(ready=True), ProcessTable(), workers, [], models, queued, [], "", "", None)
    history = History()
    traffic = history.traffic(history.window(60))
    traffic.all.requests = requests
    return find_problems(snapshot, Recent(traffic, failures or {}, stalled or {}, hang_ups))


@pytest.mark.parametrize(
    ("facts", "level", "words"),
    [
        ({"requests": 1000, "failures": {(500, "engine_error"): 1}}, "warning", "1 of 1,000 requests failed"),
        ({"requests": 1000, "failures": {(429, "queue_full"): 1}}, "warning", "429: The queue is full"),
        ({"requests": 100, "failures": {(400, "bad_request"): 5}}, "warning", "5 of 100"),
        ({"requests": 9, "failures": {(404, "model_not_found"): 9}}, "critical", "The model does not exist"),
        ({"model": "unavailable", "worker": "unhealthy"}, "critical", "org/model is unavailable"),
        ({"worker": "unhealthy"}, "warning", "Unhealthy workers: w"),
        ({"model": "loading", "queued": 2}, "warning", "2 requests wait"),
        ({"requests": 7, "hang_ups": 6}, "warning", "Clients gave up on 6 of 7"),
        ({"stalled": {"m": 2}}, "warning", "2 streams have waited over 30 s for a first token of m"),
    ],
)
def test_the_worst_problem_comes_first_and_says_what_is_wrong(facts, level, words):
    worst = problems(**facts)[0]
    assert worst.level == level
    assert words in worst.text


def test_only_a_stream_with_no_first_token_is_stalled():
    waiting = RequestRecord(2**50, is_stream=True)
    later = waiting.arrived_at + 31
    assert is_stalled(waiting, later)
    assert not is_stalled(waiting, later - 2)
    assert not is_stalled(RequestRecord(2**50, is_stream=True, first_token_after=1), later)
    assert not is_stalled(RequestRecord(2**50), later)


def test_an_idle_model_and_a_clients_rare_mistake_are_no_problem():
    assert problems(1000, {(400, "bad_request"): 3}, model="unloaded") == []
