"""Weighted aliases, fallbacks, and changes to a model's only replica."""

import contextlib
from collections import Counter

import pytest

from tests.support.cluster import complete
from tests.support.engine import SSE_HEAD, Engine, chunk, event, expected_text
from tests.support.fleet import Fleet, free_port, wait_until
from tests.support.supervised_fleet import Traffic, model_entry, replicas_of, succeeds


@pytest.fixture(scope="module")
def engines():
    with Engine("v1") as old, Engine("v2") as new:
        yield old, new


def settings(engines, **weights):
    old, new = engines
    upstreams = [old.url, {"url": new.url, "max_in_flight": 1}, {"url": f"127.0.0.1:{free_port()}", "models": ["gone"]}]
    fallbacks = {"v2": ["v1"], "gone": ["v2"], "never-listed": ["v1"]}
    return {"upstreams": upstreams, "aliases": {"chat": weights}, "fallbacks": fallbacks}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, engines):
    with Fleet(tmp_path_factory.mktemp("rollout"), config=settings(engines, v1=75, v2=25)) as fleet:
        wait_until(lambda: sum(worker["state"] == "healthy" for worker in fleet.status()["workers"]) == 2)
        yield fleet


def answering_model(fleet, *turns, model="chat", headers=None, **fields):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    body = {"model": model, "messages": [{"role": "system", "content": "Be brief. " * 100}, *messages], **fields}
    # A new connection each time reaches both frontends.
    reply = fleet.http.post("/v1/chat/completions", json=body, headers={"connection": "close", **(headers or {})})
    assert reply.status_code == 200, reply.text
    assert f'"model": "{reply.headers["x-fleet-model"]}"' in reply.text
    return reply.headers["x-fleet-model"]


def test_conversations_are_split_by_weight_and_stay_when_the_weights_change(fleet, engines):
    began = {f"topic {number}": answering_model(fleet, f"topic {number}") for number in range(120)}
    assert 15 <= Counter(began.values())["v2"] <= 45
    for model, count in Counter(began.values()).items():
        wait_until(lambda: fleet.metric("fleet_requests_total", model=model) == count)  # noqa: B023
    sessions = {name: answering_model(fleet, "hi", headers={"x-session-id": name}) for name in map(str, range(20))}
    responses = [fleet.openai().responses.create(model="chat", input=f"task {number}") for number in range(12)]

    fleet.write_config(settings(engines, v1=0, v2=1))
    succeeds(fleet.ctl("reload"))
    assert {topic: answering_model(fleet, topic, "so it is", "go on") for topic in began} == began
    assert {name: answering_model(fleet, "bye", headers={"x-session-id": name}) for name in sessions} == sessions
    for first in responses:
        second = fleet.openai().responses.create(model="chat", input="more", previous_response_id=first.id)
        assert second.model == first.model
    assert {answering_model(fleet, f"new {number}") for number in range(10)} == {"v2"}

    fleet.write_config(settings(engines, v1=1))
    succeeds(fleet.ctl("models", "apply"))
    wait_until(lambda: {answering_model(fleet, topic, "so it is", "go on") for topic in list(began)[:30]} == {"v1"})


def breaks_after_its_role(visit):
    visit.send(SSE_HEAD + chunk(event({"model": "v2", "choices": [{"index": 0, "delta": {"role": "assistant"}}]})))
    visit.wait_for_hang_up(0.5)
    visit.hang_up()


@pytest.mark.parametrize(
    ("script", "stream"),
    [
        (lambda visit: visit.send_json({"error": {"message": "no"}}, 500), False),
        (lambda visit: visit.send_json({"error": {"message": "busy"}}, 429), True),
        (lambda visit: visit.hang_up(), False),
        (breaks_after_its_role, True),
    ],
)
def test_a_fallback_takes_a_request_that_fails_before_any_output(fleet, engines, script, stream):
    wait_until(lambda: answering_model(fleet, "hi", model="v2") == "v2")
    before = fleet.metric("fleet_fallbacks_total", model="v2", fallback="v1")
    engines[1].default_script = script
    try:
        assert answering_model(fleet, "hi", model="v2", stream=stream) == "v1"
    finally:
        engines[1].reset()
    assert fleet.metric("fleet_fallbacks_total", model="v2", fallback="v1") == before + 1


def test_a_bad_request_and_a_begun_answer_stay_with_their_model(fleet, engines):
    old, new = engines
    wait_until(lambda: answering_model(fleet, "hi", model="v2") == "v2")
    seen = len(old.seen)
    new.scripts.append(lambda visit: visit.send_json({"error": {"message": "too long"}}, 400))
    assert fleet.http.post("/v1/completions", json={"model": "v2", "prompt": "a"}).status_code == 400
    new.scripts.append(lambda visit: (visit.generate(stop_after=2), visit.hang_up()))
    cut = fleet.http.post("/v1/completions", json={"model": "v2", "prompt": "a", "stream": True})
    assert '"error"' in cut.text and expected_text("a", 1).strip()[:3] in cut.text
    assert len(old.seen) == seen


def test_a_fallback_takes_the_requests_of_a_model_that_is_full_or_has_no_worker(fleet, engines):
    wait_until(lambda: answering_model(fleet, "hi", model="gone") == "v2")
    assert answering_model(fleet, "hi", model="never-listed") == "v1"
    engines[1].scripts.append(lambda visit: (visit.generate(stop_after=1), visit.wait_for_hang_up()))
    with fleet.http.stream("POST", "/v1/completions", json={"model": "v2", "prompt": "a", "stream": True}) as held:
        assert held.headers["x-fleet-model"] == "v2"
        assert answering_model(fleet, "hi", model="v2") == "v1"
        assert answering_model(fleet, "hi", model="gone") == "v1"


@contextlib.contextmanager
def changed_under_traffic(tmp_path, before, after, **config):
    config |= {"timeouts": {"worker_wait": 0.2}}
    with Fleet(tmp_path, config={"engines": [before], **config}) as fleet:
        (old,) = fleet.pids("engine")
        with Traffic(fleet, "a") as traffic:
            traffic.flows()
            fleet.write_config({"engines": [after], **config})
            result = fleet.ctl("reload")
        yield fleet, result, old


def order_of(fleet, *lines):
    return sorted(lines, key=fleet.log().rindex)


def test_a_changed_only_replica_serves_until_its_successor_is_ready(tmp_path):
    with changed_under_traffic(tmp_path, model_entry("a"), model_entry("a", "--load-seconds", "1")) as change:
        fleet, result, _ = change
        succeeds(result)
        assert list(replicas_of(fleet, "a")) == ["a-1"]
        assert order_of(fleet, "a-1 is ready", "a-0 has stopped") == ["a-1 is ready", "a-0 has stopped"]


@pytest.mark.parametrize("lack", ["port", "memory"])
def test_requests_are_held_while_a_successor_with_no_room_beside_it_loads(tmp_path, lack):
    keys = {"port": free_port()} if lack == "port" else {"memory": "3GiB"}
    entries = model_entry("a", **keys), model_entry("a", "--load-seconds", "2", **keys)
    with changed_under_traffic(tmp_path, *entries, memory_budget="4GiB") as (fleet, result, old):
        succeeds(result)
        assert replicas_of(fleet, "a")["a-0"] != old
        assert order_of(fleet, "a-0 is ready", "a-0 has stopped") == ["a-0 has stopped", "a-0 is ready"]


def test_a_successor_that_fits_and_fails_leaves_the_old_replica_untouched(tmp_path):
    entries = model_entry("a", memory="1GiB"), model_entry("a", "--exit-unless", "/nowhere", memory="1GiB")
    with changed_under_traffic(tmp_path, *entries, memory_budget="4GiB") as (fleet, result, old):
        assert result.returncode == 1 and "out of memory while loading" in result.stderr
        assert fleet.pids("engine") == [old]
        complete(fleet, model="a")
