import json
import ssl
from contextlib import ExitStack

import pytest
import trustme

from ipc.link import FirstToken, Outcome
from tests.support.coordinator_process import MODEL, Supervised, upstream
from tests.support.fleet import wait_until
from tests.support.scripted_engine import HANG, Scripted, listing


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    with Supervised(tmp_path_factory.mktemp("run"), tokenized_models=(MODEL,)) as coordinator:
        yield coordinator


@pytest.fixture
def serve(coordinator):
    with ExitStack() as stack:
        yield lambda *routes, **options: stack.enter_context(Scripted(*routes, **options))
        coordinator.reconfigure(upstreams=())
        wait_until(lambda: not coordinator.workers(), "the workers to go")


def test_a_loading_engine_is_waited_for_and_a_dead_one_returns_as_a_new_incarnation(coordinator, serve):
    engine = serve({"/health": 503, "/v1/models": listing(MODEL, max_model_len=2**63 - 1)})
    coordinator.reconfigure(upstreams=(upstream(engine.url),))
    coordinator.wait_for(engine.id, state="starting", detail="GET /health answered 503")
    assert coordinator.tcp.get("/health").status_code == 503
    assert "answered 503" in coordinator.status()["summary"]

    engine.routes["/health"] = {}
    first = coordinator.wait_for(engine.id, state="healthy", engine="other")
    assert coordinator.tcp.get("/health").status_code == 200
    engine.stop()
    coordinator.wait_for(engine.id, state="unhealthy", models=[MODEL])
    assert json.loads(coordinator.link().topology().model_cards[MODEL])["max_model_len"] == 2**63 - 1

    engine.routes["/v1/models"] = listing("another")
    engine.start()
    assert coordinator.wait_for(engine.id, state="healthy", models=["another"])["incarnation"] > first["incarnation"]


def test_silence_ejects_an_engine_but_not_one_that_is_busy(coordinator, serve):
    sglang = {"/server_info": {"dp_size": 1}}
    frozen, busy = [serve(), serve(sglang)], [serve(), serve(), serve(sglang)]
    slow, refusing, _prefilling = busy
    coordinator.reconfigure(upstreams=tuple(upstream(engine.url) for engine in frozen + busy))
    before = {engine.id: coordinator.wait_for(engine.id, state="healthy") for engine in frozen + busy}
    for engine in frozen + busy:
        engine.routes["/health"] = 503 if engine is refusing else HANG
    for engine in frozen:
        engine.routes["/v1/models"] = HANG
    link = coordinator.link()

    def frozen_have_left():
        link.sync(active=[slow.id, refusing.id])
        return [worker.unresponsive for worker in link.topology().workers] == [True, True, False, False, False]

    wait_until(frozen_have_left, "the frozen engines to leave")
    assert all(coordinator.workers()[engine.id] == before[engine.id] for engine in busy)
    for engine in frozen:
        assert coordinator.workers()[engine.id]["state"] == "unhealthy"
        engine.routes |= {"/health": {}, "/v1/models": listing(MODEL)}
    for engine in frozen:
        coordinator.wait_for(engine.id, state="healthy")


def test_deep_checks_find_a_scheduler_that_hangs_or_pauses_behind_a_live_server(coordinator, serve):
    vllm = {"/v1/models": listing(MODEL, owned_by="vllm")}
    sglang = {"/server_info": {"dp_size": 1}, "/ready": {}}
    llamacpp = {"/v1/models": listing(MODEL, owned_by="llamacpp")}
    # The engine, whether it holds a request, the routes that change, and the cause that it should be given.
    cases = [
        (
            serve({**vllm, "/health_generate": {}}),
            False,
            {"/health_generate": HANG},
            "GET /health_generate got no answer in time",
        ),
        (serve({**vllm, "/is_sleeping": {}}), False, {"/is_sleeping": {"is_sleeping": True}}, "it is asleep or paused"),
        (serve(sglang), False, {"/server_info": HANG, "/health_generate": HANG}, "GET /health_generate got no"),
        (serve(sglang), True, {"/health_generate": HANG}, "GET /health_generate got no answer in time"),
        (serve(sglang), True, {"/ready": 503, "/health_generate": HANG}, "it says that it is not ready"),
        (serve(llamacpp), True, {"/slots": HANG}, "it is in a long step"),
    ]
    idle = serve(sglang)
    engines = [idle, *(case[0] for case in cases)]
    coordinator.reconfigure(upstreams=tuple(upstream(engine.url) for engine in engines))
    link = coordinator.link()
    for engine in engines:
        coordinator.wait_for(engine.id, state="healthy")
    for number, (engine, holds_request, routes, _) in enumerate(cases):
        if holds_request:
            link.select(number, pinned=engine.id)
        engine.routes |= routes

    def all_but_the_idle_one_have_left():
        link.sync()
        first, *others = link.topology().workers
        have_left = first.state == "healthy" and {worker.state for worker in others} == {"unhealthy"}
        # Only llama.cpp keeps its request.
        return have_left and [worker.unresponsive for worker in others] == [True] * (len(cases) - 1) + [False]

    wait_until(all_but_the_idle_one_have_left, "the engines to leave")
    for engine, _, _, cause in cases:
        assert coordinator.workers()[engine.id]["detail"].startswith(cause)
    assert idle.hits["/health"] == 1, "only the probe that came before the engine was known"
    assert idle.hits["/health_generate"] == 0
    link.connection.close()


def test_silent_streams_leave_an_engine_whose_listener_has_closed(coordinator, serve):
    engine = serve()
    coordinator.reconfigure(upstreams=(upstream(engine.url),))
    coordinator.wait_for(engine.id, state="healthy")
    link = coordinator.link()
    link.select(1)
    link.send(FirstToken(1, "any"))
    engine.stop()
    assert link.topology(lambda topology: topology.workers[0].unresponsive)
    link.connection.close()


def test_what_requests_show_counts(coordinator, serve):
    one, other = serve(), serve()
    coordinator.reconfigure(upstreams=(upstream(one.url), upstream(other.url)))
    for engine in one, other:
        coordinator.wait_for(engine.id, state="healthy")
    link = coordinator.link()
    for outcome in [Outcome.REJECTED, Outcome.BUSY, Outcome.CANCELLED] * 6 + [Outcome.FAILED, Outcome.OK] * 6:
        link.serve(1, one.id, outcome)
    assert coordinator.workers()[one.id]["state"] == "healthy"
    for _ in range(5):
        link.serve(1, one.id, Outcome.FAILED)
    coordinator.wait_for(one.id, detail="its requests keep failing")
    link.sync()
    assert not link.topology().workers[0].unresponsive, "its running streams must be left alone"

    other.routes["/health"] = HANG
    link.serve(2, other.id, Outcome.UNREACHABLE)
    assert {name: worker["state"] for name, worker in coordinator.workers().items()} == {
        one.id: "healthy",  # the last one left
        other.id: "unhealthy",
    }


def test_key_ca_file_prefix_and_a_missing_health_route(coordinator, serve, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    ca_file = str(tmp_path / "ca.pem")
    engine = serve({"/health": 404}, prefix="/team/a", key="s3cret", tls=tls)
    coordinator.reconfigure(upstreams=(upstream(engine.url, ca_file=ca_file),))
    for trusted, advice in (trustme.CA(), "check `ca_file`"), (authority, "check this worker's `api_key`"):
        trusted.cert_pem.write_to_path(ca_file)
        wait_until(lambda advice=advice: advice in coordinator.status()["summary"], advice)
    coordinator.reconfigure(upstreams=(upstream(engine.url, ca_file=ca_file, api_key="s3cret"),))
    coordinator.wait_for(engine.id, state="healthy")
    assert "s3cret" not in coordinator.unix.get("/status").text + coordinator.log()
    asked = engine.hits["/v1/models"]
    wait_until(lambda: engine.hits["/v1/models"] > asked, "a probe of /v1/models in place of /health")


def test_dp_ranks_are_workers_of_their_own_behind_one_probe(coordinator, serve):
    events = {"endpoint_host": "*", "endpoint_port_base": 1, "replay_endpoint_port_base": 11, "block_size": 64}
    engine = serve({"/server_info": {"dp_size": 1, "attn_dp_size": 4, "version": "1.0.1", "kv_events": events}})
    engine.routes["/v1/models"] = listing("untokenized")
    coordinator.reconfigure(upstreams=(upstream(engine.url, dp_aware=True),))
    coordinator.wait_for(f"{engine.id}@3", state="healthy", url=engine.url, dp_rank=3, engine="sglang")
    workers = coordinator.link().topology().workers
    assert [(worker.spec.dp_rank, worker.facts.dp_size) for worker in workers] == [(rank, 4) for rank in range(4)]
    source = workers[2].spec.kv_events
    assert (source.endpoint, source.replay_endpoint) == ("tcp://127.0.0.1:3", "tcp://127.0.0.1:13")
    assert engine.hits["/server_info"] == 1

    coordinator.link().serve(1, f"{engine.id}@0", Outcome.OK)
    engine.stop()
    coordinator.wait_for(f"{engine.id}@0", state="unhealthy")
    assert {worker["state"] for worker in coordinator.workers().values()} == {"unhealthy"}


def test_adapters_reach_frontends_with_their_base_model(coordinator, serve):
    cards = [{"id": MODEL, "parent": None}, {"id": "sql", "parent": MODEL}, {"id": "odd", "parent": ["x"]}]
    engine = serve({"/v1/models": {"data": cards}})
    coordinator.reconfigure(upstreams=(upstream(engine.url),))
    coordinator.wait_for(engine.id, state="healthy")
    assert coordinator.link().topology().workers[0].adapters == {"sql": MODEL}


def test_an_engine_that_orders_priorities_the_other_way_is_named(coordinator, serve):
    info = {"dp_size": 1, "enable_priority_scheduling": True}
    wrong = serve({"/server_info": info})
    right = serve({"/server_info": {**info, "schedule_low_priority_values_first": True}})
    coordinator.reconfigure(upstreams=(upstream(wrong.url), upstream(right.url)))
    for engine in wrong, right:
        coordinator.wait_for(engine.id, state="healthy")
    (warning,) = coordinator.status()["warnings"]
    assert warning.startswith(wrong.id)
    assert warning.endswith("--schedule-low-priority-values-first")


def test_an_unknown_dialect_says_what_to_set(coordinator, serve):
    prefill, decode = serve(), serve()

    def configure(dialect):
        roles = (prefill, "context"), (decode, "generation")
        coordinator.reconfigure(upstreams=tuple(upstream(e.url, role=role, dialect=dialect) for e, role in roles))

    configure("auto")
    coordinator.wait_for(decode.id, state="healthy")
    status = coordinator.status()
    assert not status["ready"] and "set --dialect" in status["summary"] and "set --dialect" in status["warnings"][0]
    assert "set --dialect" in coordinator.log()
    configure("vllm")
    wait_until(lambda: coordinator.status()["ready"] and not coordinator.status()["warnings"], "readiness")


def test_a_restarted_coordinator_has_no_gap(tmp_path):
    with Scripted({"/server_info": {"dp_size": 2}}) as engine, Scripted() as dead:
        upstreams = upstream(engine.url, dp_aware=True), upstream(dead.url)
        with Supervised(tmp_path, upstreams=upstreams) as coordinator:
            coordinator.wait_for(dead.id, state="healthy")
            dead.stop()
            coordinator.wait_for(dead.id, state="unhealthy")
            coordinator.wait_for(f"{engine.id}@1", state="healthy")
            before = coordinator.link().topology()
            engine.routes["/health"] = HANG
            coordinator.restart()
            link = coordinator.link()
            assert link.topology() == before
            assert link.select(1).worker.startswith(engine.id)
