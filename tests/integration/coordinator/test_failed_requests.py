"""Failures by cause, `explain`, the events and the chat route, on a real fleet."""

import contextlib
import os
import signal
from urllib.parse import quote

import httpx
import pytest

from tests.support.engine import MODEL, Engine, expected_text
from tests.support.fleet import Fleet, wait_until

KEY = "key-of-the-red-team"
TOKEN = "token-of-the-admin"
BODY = {"model": MODEL, "prompt": "a b"}


@pytest.fixture(scope="module")
def engines():
    with Engine(MODEL, "pair", gap=0.01) as first, Engine("pair", "frail", gap=0.01) as second:
        yield first, second


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, engines):
    config = {
        "upstreams": [engine.url for engine in engines],
        "admin_token": TOKEN,
        "api_keys": [{"name": "red", "key": KEY}],
        "relay": {"resume": False},
        "fallbacks": {"frail": [MODEL]},
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), config=config) as fleet:
        fleet.http.headers.update({"authorization": f"Bearer {KEY}", "connection": "close"})
        yield fleet


def explained(fleet, name):
    return fleet.admin.get(f"/explain/{quote(name, safe='')}").json()


def causes(fleet):
    return {(failure["status"], failure["cause"]): failure["total"] for failure in fleet.status()["failures"]}


def error(status, message):
    return lambda visit: visit.send_json({"error": {"message": message, "code": "queue_full"}}, status)


def cut(visit):
    visit.generate(stop_after=3)
    visit.hang_up()


def test_each_failure_counts_once_under_its_cause_and_is_explained_by_its_clients_id(fleet, engines):
    stranger = {"authorization": "Bearer wrong"}
    cases = [
        (400, "bad_request", "not valid JSON", "/v1/completions", {"content": b"{"}, None),
        (401, "invalid_api_key", "not valid", "/v1/completions", {"json": BODY, "headers": stranger}, None),
        (401, "invalid_api_key", "not valid", "/v1/responses", {"json": BODY, "headers": stranger}, None),
        (404, "model_not_found", "'nope'", "/v1/completions", {"json": BODY | {"model": "nope"}}, None),
        (404, "model_not_found", "'nope'", "/v1/responses", {"json": {"model": "nope", "input": "a"}}, None),
        (404, "not_found", "/v1/nothing", "/v1/nothing", {"json": BODY}, None),
        (400, "engine_refused", "too long", "/v1/completions", {"json": BODY}, error(400, "too long")),
        (429, "engine_busy", "full", "/v1/completions", {"json": BODY}, error(429, "full")),
        (500, "engine_error", "out of memory", "/v1/completions", {"json": BODY}, error(500, "out of memory")),
        (502, "stream_cut", "cannot be resumed", "/v1/completions", {"json": BODY | {"stream": True}}, cut),
    ]
    expected = causes(fleet)
    for number, (status, cause, words, path, options, script) in enumerate(cases):
        engines[0].scripts.extend([script] if script else [])
        own_id = f"trace/{number}?é"
        headers = {**options.pop("headers", {}), "x-request-id": own_id.encode()}
        reply = fleet.http.post(path, headers=headers, **options)
        expected[status, cause] = expected.get((status, cause), 0) + 1
        assert causes(fleet) == expected
        found = explained(fleet, own_id)
        assert found["request_id"] == reply.headers["x-fleet-request-id"]
        assert (found["status"], found["cause"], found["route"]) == (status, cause, path)
        assert words in found["message"]
        assert fleet.admin.get(f"/failures?cause={cause}&limit=1").json()["failures"][0]["client_request_id"] == own_id
    assert fleet.metric("fleet_failures_total") == sum(expected.values())
    assert KEY not in fleet.admin.get("/failures").text

    shown = fleet.ctl("explain", "trace/8?é").stdout
    assert "500, engine_error" in shown and "Message: out of memory" in shown and "key red" in shown
    wait_until(lambda: [p for p in fleet.status()["problems"] if p["label"] == "requests failing"], "the problem")
    assert "requests failed in the last minute" in fleet.ctl("top", "--interval", "0.1").stdout


def test_a_success_shows_where_its_time_went_and_what_its_first_worker_said(fleet, engines):
    def slow_failure(visit):
        for engine in engines:
            engine.scripts.clear()
        visit.wait_for_hang_up(0.3)
        error(500, "out of memory")(visit)

    for engine in engines:
        engine.scripts.append(slow_failure)
    before = causes(fleet)
    body = BODY | {"model": "pair", "stream": True}
    first, second = (fleet.http.post("/v1/completions", json=body, headers={"x-request-id": "7"}) for _ in range(2))
    found = explained(fleet, first.headers["x-fleet-request-id"])
    assert (found["status"], found["cause"], found["failed_attempts"]) == (200, None, 1)
    assert found["message"] == "out of memory"
    phases = {phase["name"]: phase["seconds"] for phase in found["phases"]}
    assert phases["retries"] >= 0.25 and phases["decode"] > 0
    assert sum(phases.values()) == pytest.approx(found["seconds"], abs=0.03)
    newest = explained(fleet, "7")
    assert newest["request_id"] == second.headers["x-fleet-request-id"]
    assert newest["same_client_id"] == [found["request_id"]]
    assert causes(fleet) == before


def test_a_response_that_fails_after_its_engine_has_answered_counts_once_and_probes_do_not(fleet, engines):
    before = sum(causes(fleet).values())
    assert fleet.http.head("/").status_code == fleet.http.options("/").status_code == 404
    engines[0].scripts.append(lambda visit: visit.send_json({"choices": 7}))
    reply = fleet.http.post("/v1/responses", json={"model": MODEL, "input": "a"}, headers={"x-request-id": "odd"})
    assert reply.status_code == explained(fleet, "odd")["status"] == 502
    assert sum(causes(fleet).values()) == before + 1


def test_a_fallbacks_success_shows_what_the_first_model_said(fleet, engines):
    engines[1].scripts.append(error(500, "out of memory"))
    reply = fleet.http.post("/v1/completions", json=BODY | {"model": "frail"})
    name = reply.headers["x-fleet-request-id"]
    wait_until(lambda: explained(fleet, name).get("status"), "the request's end")
    found = explained(fleet, name)
    assert (found["status"], found["failed_attempts"], found["message"]) == (200, 1, "out of memory")


def test_the_chat_route_needs_an_api_key_and_no_other_site_can_call_it(fleet, engines):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
    page = {"x-fleet-page": "1"}
    seen = len(engines[0].seen)
    for headers in page, {"authorization": f"Bearer {TOKEN}"}, {"authorization": f"Bearer {KEY}", **page}:
        assert fleet.admin.post("/chat", json=body, headers=headers).json()["error"]["code"] == "invalid_api_key"
    for headers in {}, {"host": "rebound.example", **page}:
        assert fleet.admin.post("/chat", json=body, headers={"x-fleet-api-key": KEY, **headers}).status_code == 401
    assert "access-control-allow-origin" not in fleet.admin.options("/chat", headers={"origin": "http://a"}).headers
    assert len(engines[0].seen) == seen

    reply = fleet.admin.post("/chat", json=body, headers={"x-fleet-api-key": KEY, **page})
    assert reply.json()["choices"][0]["message"]["content"] == expected_text("hi", 3)


def test_streams_that_die_with_their_frontend_count_once_even_if_the_coordinator_dies_too(fleet):
    wait_until(lambda: fleet.admin.get("/history").json()["points"], "a point")
    points = fleet.admin.get("/history").json()["points"]
    with contextlib.ExitStack() as stack:
        for number in range(4):
            body = BODY | {"stream": True, "max_tokens": 10_000}
            stack.enter_context(
                fleet.http.stream("POST", "/v1/completions", json=body, headers={"x-request-id": f"s{number}"})
            )
        wait_until(lambda: all("phases" in explained(fleet, f"s{number}") for number in range(4)), "running streams")
        assert explained(fleet, "s3")["status"] is None
        for pid in fleet.pids("coordinator") + fleet.pids("frontend"):
            os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(httpx.TransportError):
            stack.close()
    wait_until(lambda: causes(fleet).get((502, "frontend_lost")), "the lost streams")
    fleet.wait_ready()
    assert fleet.ctl("reload").returncode == 0

    def events():
        return [event["text"] for event in fleet.admin.get("/events").json()["events"]]

    wait_until(lambda: "The settings were reloaded" in events(), "the reload's event")
    assert events().count(f"Model {MODEL} is ready") == 1
    assert sum("was killed by SIGKILL" in text for text in events()) == 3
    assert causes(fleet)[502, "frontend_lost"] == 4
    assert [explained(fleet, "s3")[name] for name in ("cause", "model", "key")] == ["frontend_lost", MODEL, "red"]
    assert fleet.admin.get("/history").json()["points"][0] == points[0]
    assert "Traceback" not in fleet.log()
