"""The circuit breaker, the registry and readiness, on a fake clock."""

import pytest

from coordinator.workers.breaker import FAILURES_TO_TRIP, MAX_EJECTION_SECONDS, CircuitBreaker
from coordinator.workers.health import Miss
from coordinator.workers.models import model_statuses
from coordinator.workers.readiness import assess
from coordinator.workers.registry import Registry, WorkerRecord
from coordinator.workers.upstream_host import EngineDescription
from ipc.link import Outcome
from ipc.replicas import GroupStatus
from ipc.workers import EngineFacts, KvEventSource, Worker, WorkerSpec
from tests.support.coordinator_process import MODEL, generator, upstream


def test_the_ejection_doubles_until_a_request_succeeds():
    breaker, now, terms = CircuitBreaker(), 0, []
    assert not any(breaker.failed(now) for _ in range(FAILURES_TO_TRIP - 1))
    for _ in range(6):
        assert breaker.failed(now) and not breaker.failed(now) and not breaker.release(now + 1)
        terms.append(breaker.ejected_until - now)
        now = breaker.ejected_until
        assert breaker.release(now)
    assert terms == [5, 10, 20, 40, MAX_EJECTION_SECONDS, MAX_EJECTION_SECONDS]
    breaker.succeeded()
    assert not breaker.failed(now)


class OneRequestEach:
    def in_flight(self, worker_id):
        return 1

    def streams(self, worker_id):
        return 0


def registry_of(*specs, facts=None, down=(), on_change=lambda: None):
    registry = Registry(on_change, OneRequestEach())
    registry.replace("settings", specs)
    registry.refresh(0)
    for url, engine in registry.hosts.items():
        engine.cards, engine.probed = {MODEL: b"{}"}, True
        engine.description = EngineDescription(facts=facts or EngineFacts())
        if url not in down:
            engine.health.probe_passed(0, 0)
            registry.reassess(engine, 0)
    registry.refresh(0)
    return registry


def states(registry, now=0):
    registry.tick(now)
    return {worker.spec.id: worker.state for worker in registry.refresh(now)}


def fail(registry, worker_id):
    for _ in range(FAILURES_TO_TRIP):
        registry.failed(worker_id, Outcome.FAILED, 0)


def test_a_failing_worker_sits_out_and_keeps_its_incarnation():
    registry = registry_of(generator("a"), generator("b"))
    before = registry.refresh(0)
    fail(registry, "a")
    assert states(registry, 4) == {"a": "unhealthy", "b": "healthy"}
    registry.tick(5)
    assert registry.refresh(5) == before and registry.ejections == 1


@pytest.mark.parametrize(
    "others",
    [(), (generator("b", models=("other",)),), (generator("b", role="context"),)],
    ids=["alone", "another model", "another role"],
)
def test_the_last_worker_of_a_model_is_not_ejected_for_error_replies(others):
    registry = registry_of(generator("a"), *others)
    fail(registry, "a")
    assert states(registry)["a"] == "healthy"


def test_a_last_worker_that_keeps_failing_is_a_warning_until_a_request_succeeds():
    registry = registry_of(generator("a"))
    fail(registry, "a")
    states(registry, now=100)
    assert registry.warnings == ["a fails every request, and no other worker can take them"]
    registry.succeeded(["a"], 100)
    states(registry, now=100)
    assert not registry.warnings


def test_a_busy_engine_is_avoided_unless_all_are_busy_and_keeps_its_incarnation():
    registry = registry_of(upstream("a:1", supervised=True), upstream("b:1", supervised=True))
    before = registry.refresh(0)
    for url, expected in ("http://a:1", "unhealthy"), ("http://b:1", "healthy"):
        host = registry.hosts[url]
        for now in 2, 4:
            host.health.probe_missed(Miss.SILENT, "", now)
        host.health.sampled("computing", 4)
        registry.reassess(host, 4)
        assert host.verdict.state == "busy"
        assert states(registry) == {"a:1": expected, "b:1": "healthy"}
    assert registry.refresh(4) == before


def test_a_restart_clears_the_record_of_failures():
    registry = registry_of(generator("a"), generator("b"))
    fail(registry, "a")
    registry.replace("settings", [generator("a", spawn_serial=1), generator("b")])
    assert states(registry)["a"] == "healthy"


def test_a_supervised_engine_is_probed_only_while_its_process_runs():
    registry = registry_of(upstream("a:1", spawn_serial=1))
    first = registry.refresh(0)[0]
    for process, expected in ("backoff", "unhealthy"), ("starting", "starting"), ("ready", "starting"):
        registry.replace("settings", [upstream("a:1", spawn_serial=2)], {"a:1": process})
        (worker,) = registry.refresh(0)
        assert (worker.state, worker.models) == (expected, (MODEL,))
        assert registry.hosts["http://a:1"].running == (process == "ready")
    assert worker.incarnation > first.incarnation


def test_a_probe_that_was_on_its_way_during_an_ejection_still_brings_the_worker_back():
    changes = []
    registry = registry_of(upstream("a:1"), on_change=lambda: changes.append(1))
    engine = registry.records["a:1"].host
    registry.failed("a:1", Outcome.UNREACHABLE, 0)
    assert states(registry) == {"a:1": "unhealthy"}
    for expected in [1], []:
        changes.clear()
        engine.health.probe_passed(0, 1)
        registry.reassess(engine, 1)
        assert changes == expected and states(registry) == {"a:1": "healthy"}


def test_a_worker_that_is_added_again_is_a_new_incarnation():
    registry = registry_of(generator("a"))
    first = registry.refresh(0)[0]
    registry.replace("settings", [])
    registry.refresh(0)
    registry.replace("settings", [generator("a")])
    assert registry.refresh(0)[0].incarnation > first.incarnation


def test_the_first_source_wins_an_id_or_an_address():
    registry = registry_of(upstream("127.0.0.1:1"))
    registry.replace("etcd", [upstream("localhost:1"), upstream("b:1", id="127.0.0.1:1"), upstream("c:1")])
    assert list(states(registry)) == ["127.0.0.1:1", "c:1"]
    assert len(registry.warnings) == 2 and "localhost:1 (etcd)" in registry.warnings[0]
    assert list(registry.hosts) == ["http://127.0.0.1:1", "http://c:1"]


def test_ranks_get_their_own_event_ports_and_a_missing_rank_is_named():
    events = KvEventSource(endpoint="tcp://[::1]:5557", replay_endpoint="ipc:///run/replay")
    specs = upstream("a:1", dp_aware=True, kv_events=events), upstream("b:1@2")
    registry = registry_of(*specs, facts=EngineFacts(name="sglang", dp_size=2))
    assert states(registry) == {"a:1@0": "healthy", "a:1@1": "healthy", "b:1@2": "unhealthy"}
    assert registry.records["a:1@0"].worker.spec.kv_events == events
    shifted = KvEventSource(endpoint="tcp://[::1]:5558", replay_endpoint="ipc:///run/replay_dp1")
    assert registry.records["a:1@1"].worker.spec.kv_events == shifted
    assert "no DP rank 2" in registry.records["b:1@2"].detail


@pytest.mark.parametrize(
    ("engine", "down", "ready", "summary"),
    [
        ("sglang", [], True, "2 of 2"),
        ("sglang", ["http://p:1"], False, "no healthy prefill worker"),
        ("vllm", ["http://p:1"], True, "1 of 2"),
        ("trtllm", ["http://p:1"], True, "1 of 2"),
        ("vllm", ["http://d:1"], False, "no worker can serve"),
        ("llamacpp", [], False, "set --dialect"),
    ],
)
def test_readiness_follows_whether_decode_can_prefill(engine, down, ready, summary):
    specs = upstream("p:1", role="context"), upstream("d:1", role="generation")
    readiness = assess(registry_of(*specs, facts=EngineFacts(name=engine), down=down).records.values(), {})
    assert readiness.ready == ready and summary in readiness.summary


def test_a_decode_generator_alone_is_ready_and_a_prefill_one_is_not():
    assert assess(registry_of(generator("d", role="generation")).records.values(), {}).ready
    assert not assess(registry_of(generator("p", role="context")).records.values(), {}).ready


@pytest.mark.parametrize(("engine", "state"), [("sglang", "unloaded"), ("vllm", "ready")])
def test_a_model_whose_decode_workers_need_a_prefill_worker_waits_for_one_that_is_loaded_on_demand(engine, state):
    decode = WorkerSpec(id="d", role="generation", models=("m",), dialect=engine)
    records = [WorkerRecord(Worker(spec=decode, state="healthy", models=("m",)))]
    prefill = GroupStatus(name="p", models=("m",), role="context", state="unloaded", max_replicas=1)
    assert model_statuses(records, [prefill])["m"].state == state
