"""The memory budget, heavy bodies, and clients that read slowly or leave."""

import json
import socket
import time
from contextlib import ExitStack

import pytest

from tests.support.engine import MODEL, expected_text
from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS, RawClient, Stream, chat, completion, post_bytes

MIB = 2**20
BUDGET = 32 * MIB
CONFIG = {
    "http": {"max_body_bytes": 16 * MIB, "body_budget_bytes": BUDGET},
    "timeouts": {"client": 3},
    "aliases": {"other-name": MODEL},
}
LARGE = "word " * 600_000
MANY_TURNS = [{"role": "user", "content": "a"}] * 12_000


@pytest.fixture(autouse=True)
def gives_all_back(pair):
    yield
    wait_until(lambda: pair.fleet.metric("fleet_frontend_held_bytes") == 0, "the budget to be free")


def holds(visit):
    visit.wait_for_hang_up()


def test_a_heavy_body_reaches_the_engine_byte_for_byte(pair):
    body = b'{ "prompt" : %b,\n"model":"words", "max_tokens":2}' % json.dumps(LARGE).encode()
    assert pair.fleet.http.post(COMPLETIONS, content=body).json()["choices"][0]["text"] == expected_text(LARGE, 2)
    assert pair.seen[0].body == body


@pytest.mark.parametrize("messages", [chat(LARGE)["messages"], MANY_TURNS], ids=["large", "many values"])
def test_a_heavy_body_is_edited_and_resumed_like_any_other(pair, messages):
    pair.scripts.append(lambda visit: (visit.generate(stop_after=3), visit.hang_up()))
    body = {"model": "other-name", "messages": messages, "stream": True, "max_tokens": 8, "kv_transfer_params": {}}
    stream = Stream(pair.fleet.http.post(CHAT, json=body).content)
    assert (stream.text, stream.is_whole) == (expected_text("".join(turn["content"] for turn in messages), 8), True)
    first, second = (seen.json for seen in pair.seen)
    assert (first["model"], second["max_tokens"]) == (MODEL, 5)
    assert "kv_transfer_params" not in first | second


def test_a_heavy_messages_request_is_translated(pair):
    pair.scripts.append(lambda visit: visit.send_json({"detail": "Not Found"}, 404))
    reply = pair.fleet.http.post("/v1/messages", json=chat(LARGE, max_tokens=2))
    assert reply.json()["content"][0]["text"] == expected_text(LARGE, 2)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [(json.dumps(chat(LARGE))[:-5], 400, "not valid JSON"), (json.dumps(chat(LARGE, model="none")), 404, "'none'")],
    ids=["cut", "model"],
)
def test_a_heavy_body_is_refused_like_any_other(pair, body, status, words):
    reply = pair.fleet.http.post(CHAT, content=body)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)


def test_past_the_budget_new_requests_get_503_and_running_ones_go_on(pair):
    for engine in pair.engines:
        engine.default_script = holds
    request = post_bytes(COMPLETIONS, completion("a" * 12 * MIB))
    with ExitStack() as stack:
        refused = None
        while refused is None:  # Each of the two frontends has room for two.
            running = pair.running
            assert running <= 4
            client = stack.enter_context(RawClient(pair.fleet.port)).send(request)
            wait_until(lambda: pair.running > running or client.has_reply(), "an answer or an engine's request")  # noqa: B023
            refused = client if pair.running == running else None
        status, headers, body = refused.read_reply()
        assert (status, headers["retry-after"], b"body_budget_bytes" in body) == (503, "1", True)
        assert refused.send(b"GET /health HTTP/1.1\r\n\r\n").read_reply()[0] == 200
        assert pair.running == running >= 2


def test_a_large_body_in_tiny_chunks(pair):
    body = json.dumps(completion("ab" * 400_000, max_tokens=1)).encode()
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(body[at : at + 2]), body[at : at + 2]) for at in range(0, len(body), 2))
    with RawClient(pair.fleet.port) as client:
        client.send(b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n")
        assert client.read_reply()[0] == 200
    assert pair.seen[0].body == body


def test_a_client_that_reads_slowly_but_steadily_is_not_reset(pair):
    reply = json.dumps({"text": "a" * 7 * MIB}).encode()
    pair.scripts.append(lambda visit: visit.send_json(reply))
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(30)
        client.connect(("127.0.0.1", pair.fleet.port))
        client.sendall(post_bytes(COMPLETIONS, completion(), b"connection: close\r\n"))
        received = client.recv(4096)
        for _ in range(
            50
        ):  # This lasts longer than `timeouts.client`, and takes far less than the kernel has buffered.
            time.sleep(0.1)
            received += client.recv(4096)
        with client.makefile("rb") as rest:
            assert (received + rest.read()).endswith(reply)


def test_a_client_that_stops_reading_is_reset(pair):
    pair.scripts.append(lambda visit: visit.send_json({"text": "a" * 7 * MIB}))
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", pair.fleet.port))
        client.sendall(post_bytes(COMPLETIONS, completion()))
        wait_until(lambda: client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), "a reset")


@pytest.mark.parametrize("count", [20, 2000])
def test_a_hang_up_behind_pipelined_requests_ends_the_running_one(pair, count):
    pair.scripts.append(holds)
    with RawClient(pair.fleet.port) as client:
        client.send(post_bytes(COMPLETIONS, completion()) * count)
        wait_until(lambda: pair.running == 1, "the first request to run")
    wait_until(lambda: pair.running == 0, "the engine to see the hang-up")
    assert len(pair.seen) == 1
