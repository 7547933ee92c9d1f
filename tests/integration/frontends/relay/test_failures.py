"""Hang-ups, retries and time-outs, before any of the reply has been sent."""

import contextlib
import random
import threading

import httpx
import pytest

from tests.support.engine import LAST_CHUNK, SSE_HEAD, Visit, chunk, event, expected_text
from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS, RawClient, Stream, chat, completion, post_bytes

CONFIG = {"timeouts": {"first_token": 2, "request": 2}}


def answers(status):
    return lambda visit: visit.send_json({"error": {"message": f"status {status}"}}, status)


def sends(*parts):
    def script(visit):
        visit.send(*parts)
        visit.hang_up()

    return script


def hosts(pair):
    return [seen.headers["host"] for seen in pair.seen]


@pytest.mark.parametrize(
    "failure",
    [
        answers(500),
        answers(503),
        answers(429),
        sends(b"not http\r\n\r\n"),
        sends(SSE_HEAD),
        sends(SSE_HEAD, LAST_CHUNK),
        sends(SSE_HEAD, chunk(b'data: {"choi')),
        sends(SSE_HEAD, chunk(event({"error": {"message": "engine dead", "code": 500}}))),
        Visit.wait_for_hang_up,
    ],
    ids=["500", "503", "429", "garbage", "head-only", "empty", "half-event", "error-event", "silent"],
)
def test_a_failed_attempt_goes_to_another_worker(pair, failure):
    pair.scripts.append(failure)
    reply = pair.fleet.http.post(COMPLETIONS, json=completion(stream=True, n=1))
    stream = Stream(reply.content)
    assert (stream.is_whole, stream.text) == (True, expected_text("Hello", 16))
    assert len(set(hosts(pair))) == len(pair.seen) == 2


@pytest.mark.parametrize("framing", [b"content-length: 100\r\n", b""], ids=["length", "close"])
def test_a_json_reply_cut_in_the_middle_is_retried(pair, framing):
    pair.scripts.append(
        sends(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n" + framing + b'\r\n{"choices": [{}')
    )
    reply = pair.fleet.http.post(COMPLETIONS, json=completion())
    assert reply.json()["choices"][0]["text"] == expected_text("Hello", 16)
    assert reply.headers["x-fleet-worker"] == hosts(pair)[1]


def test_when_every_worker_fails_the_last_ones_reply_is_relayed(pair):
    pair.scripts.extend([answers(500), answers(503)])
    reply = pair.fleet.http.post(CHAT, json=chat())
    assert (reply.status_code, reply.json(), len(pair.seen)) == (503, {"error": {"message": "status 503"}}, 2)


def test_a_4xx_is_never_retried_and_never_counts_against_a_worker(pair):
    pair.scripts.extend([answers(400)] * 30)
    assert {pair.fleet.http.post(CHAT, json=chat()).status_code for _ in range(30)} == {400}
    assert len(pair.seen) == 30
    assert {worker["state"] for worker in pair.fleet.status()["workers"]} == {"healthy"}


def test_a_pooled_connection_that_the_engine_closes_is_never_an_error(pair):
    def closes_on_its_second_request(visit):
        if getattr(visit, "used", False):
            visit.hang_up()
        else:
            visit.used = True
            visit.generate()

    for engine in pair.engines:
        engine.default_script = closes_on_its_second_request
    retries = pair.fleet.metric("fleet_retries_total")
    assert {pair.fleet.http.post(CHAT, json=chat()).status_code for _ in range(40)} == {200}
    assert len(pair.seen) > 60
    assert pair.fleet.metric("fleet_retries_total") == retries


def test_a_non_streaming_request_has_one_overall_limit(pair):
    pair.scripts.append(Visit.wait_for_hang_up)
    reply = pair.fleet.http.post(CHAT, json=chat())
    assert (reply.status_code, reply.json()["error"]["code"], len(pair.seen)) == (504, "timeout", 1)
    wait_until(lambda: not pair.running, "the engine's request to be closed")


def test_a_binary_reply_that_is_cut_never_looks_whole(pair):
    pair.scripts.append(
        sends(b"HTTP/1.1 200 OK\r\ncontent-type: audio/wav\r\ntransfer-encoding: chunked\r\n\r\n", chunk(b"RIFF"))
    )
    with pytest.raises(httpx.TransportError):
        pair.fleet.http.post("/v1/audio/speech", json={"input": "x"})


@pytest.mark.parametrize(
    "before", [b"", SSE_HEAD, SSE_HEAD + chunk(event({"choices": []}))], ids=["sent", "head", "event"]
)
def test_a_hang_up_closes_the_engines_request(pair, before):
    arrived, closed = threading.Event(), threading.Event()

    def waits(visit):
        visit.send(before)
        arrived.set()
        if visit.wait_for_hang_up():
            closed.set()

    pair.scripts.append(waits)
    left = pair.fleet.metric("fleet_requests_total", status=499)
    with RawClient(pair.fleet.port) as client:
        client.send(post_bytes(CHAT, chat(stream=True)))
        assert arrived.wait(30)
    assert closed.wait(30)
    wait_until(lambda: pair.fleet.metric("fleet_requests_total", status=499) == left + 1, "it to be counted")
    assert len(pair.seen) == 1


def test_load_returns_to_zero_after_any_mix_of_cancels_and_failures(pair):
    rng = random.Random(7)
    broken = [
        answers(429),
        answers(400),
        sends(),
        sends(SSE_HEAD),
        lambda visit: visit.generate(stop_after=2) or visit.hang_up(),
    ]
    pair.scripts.extend(rng.choice([*broken, *[Visit.generate] * 10]) for _ in range(300))
    before = pair.fleet.metric("fleet_requests_total")
    with contextlib.ExitStack() as connections:
        clients = [connections.enter_context(RawClient(pair.fleet.port)) for _ in range(120)]
        for client in clients:
            client.send(post_bytes(CHAT, chat(stream=rng.random() < 0.7)))
            if rng.random() < 0.3:
                client.__exit__()
        for client in clients:
            if not client.file.closed:
                client.read_head()
    wait_until(lambda: pair.fleet.metric("fleet_requests_total") == before + 120, "each to be counted once")
    wait_until(lambda: not pair.running, "the engines to be idle")
