"""WebSocket sessions on /v1/realtime, through real frontends."""

import asyncio
import json
import os
import ssl
import threading
from hashlib import sha256

import psutil
import pytest
import trustme
from aiohttp import web
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.fleet import Fleet, wait_until
from tests.support.standins import MODEL, Vllm, expected_text

KEYS = [
    {"name": "ada", "key": "secret-a"},
    {"name": "one-at-a-time", "key": "secret-b", "max_in_flight": 1},
    {"name": "few-tokens", "key": "secret-c", "tokens_per_minute": 4},
]
MEGABYTE = 2**20


class RealtimeEngine(Vllm):
    """With `?digest` it answers each binary message with its digest, once `may_read` is set."""

    def __init__(self):
        super().__init__()
        self.handshakes = []
        self.refusals = []
        self.sessions = 0
        self.may_read = threading.Event()

    async def _realtime(self, request):
        self.handshakes.append(request)
        if self.refusals:
            return web.json_response(self.error_body("not now", self.refusals[-1]), status=self.refusals.pop())
        self.sessions += 1
        try:
            return await (self._digest(request) if "digest" in request.query else super()._realtime(request))
        finally:
            self.sessions -= 1

    async def _digest(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await asyncio.to_thread(self.may_read.wait, 60)
        async for message in socket:
            await socket.send_bytes(sha256(message.data).digest())
        return socket


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with RealtimeEngine() as first, RealtimeEngine() as second:
        second.refusals = first.refusals
        second.handshakes = first.handshakes
        second.may_read = first.may_read
        config = {
            "upstreams": [first.url, second.url],
            "api_keys": KEYS,
            "aliases": {"whisper-1": MODEL},
            "http": {"cors_origins": ["https://app.example"]},
        }
        with Fleet(tmp_path_factory.mktemp("fleet"), config=config) as fleet:
            wait_until(lambda: [worker["state"] for worker in fleet.status()["workers"]] == ["healthy"] * 2)
            yield fleet, first, second


@pytest.fixture
def fleet(site):
    fleet, *engines = site
    yield fleet
    fleet.wait_idle()
    wait_until(lambda: not any(engine.sessions for engine in engines), "the engines' sessions to end")
    assert "Traceback" not in fleet.log()


@pytest.fixture
def engine(site):
    return site[1]


def session(fleet, query="", key="secret-a", scheme="ws", **options):
    url = f"{scheme}://127.0.0.1:{fleet.port}/v1/realtime{query}"
    return connect(url, additional_headers={"authorization": f"Bearer {key}"}, proxy=None, **options)


def refusal(fleet, *arguments, **options):
    with pytest.raises(InvalidStatus) as refused, session(fleet, *arguments, **options):
        pass
    reply = refused.value.response
    return reply.status_code, json.loads(reply.body)["error"]


def transcribe(socket, *pieces):
    for audio in pieces:
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
    socket.send(json.dumps({"type": "input_audio_buffer.commit", "final": True}))
    while (event := json.loads(socket.recv(30)))["type"] != "transcription.done":
        pass
    return event["text"]


def close_of(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            socket.recv(30)
    return closed.value.rcvd


def load(fleet):
    return sum(worker["in_flight"] for worker in fleet.status()["workers"])


def test_a_session_passes_both_ways_and_counts_as_load_and_tokens(fleet):
    tokens = fleet.metric("fleet_completion_tokens_total")
    with session(fleet, f"?model={MODEL}") as socket:
        assert socket.response.headers["x-fleet-worker"].startswith("127.0.0.1")
        assert transcribe(socket, "AAAA", "BBBB") == expected_text("AAAA", 1) + expected_text("BBBB", 1)
        assert transcribe(socket, "CCCC") == expected_text("CCCC", 1)
        assert socket.ping().wait(30)
        wait_until(lambda: load(fleet) == 1, "the session to count as load")
    assert socket.close_code == 1000
    wait_until(lambda: fleet.metric("fleet_completion_tokens_total") == tokens + 3, "both transcripts to be counted")
    assert fleet.metric("fleet_requests_total", route="/v1/realtime", status=101) >= 1


def test_the_openai_sdk_opens_a_session(fleet):
    with fleet.openai("secret-a").realtime.connect(model=MODEL, websocket_connection_options={"proxy": None}) as socket:
        assert socket.recv().type == "session.created"


def test_the_engine_gets_its_own_name_for_the_model_and_not_the_clients_key(fleet, engine):
    with session(fleet, "?intent=transcription&model=whisper-1"):
        handshake = engine.handshakes[-1]
    assert dict(handshake.query) == {"intent": "transcription", "model": MODEL}
    assert "authorization" not in handshake.headers


def test_a_bad_handshake_is_refused_before_any_engine_sees_it(fleet, engine):
    seen = len(engine.handshakes)
    assert refusal(fleet, key="wrong")[0] == 401
    assert refusal(fleet, "?model=other")[1]["code"] == "model_not_found"
    assert refusal(fleet, origin="https://other.example")[0] == 403
    key = {"authorization": "Bearer secret-a"}
    assert "Upgrade: websocket" in fleet.http.get("/v1/realtime", headers=key).json()["error"]["message"]
    assert fleet.http.post("/v1/realtime", headers=key).headers["allow"] == "GET"
    assert len(engine.handshakes) == seen


def test_a_listed_origin_and_the_servers_own_may_connect(fleet):
    for origin in ("https://app.example", fleet.url):
        with session(fleet, origin=origin) as socket:
            assert transcribe(socket, "AAAA")


def test_an_open_session_counts_against_its_keys_limit(fleet):
    with session(fleet, key="secret-b"):
        assert refusal(fleet, key="secret-b")[0] == 429
    fleet.wait_idle()
    with session(fleet, key="secret-b") as socket:
        assert transcribe(socket, "AAAA")


def test_a_sessions_tokens_count_against_its_keys_limit(fleet):
    with session(fleet, key="secret-c") as socket:
        transcribe(socket, *["AAAA"] * 20)
    fleet.wait_idle()
    assert refusal(fleet, key="secret-c")[0] == 429


def test_a_busy_workers_handshake_is_retried_and_any_other_refusal_is_relayed(fleet, engine):
    engine.refusals.append(503)
    with session(fleet) as socket:
        assert transcribe(socket, "AAAA")
    engine.refusals.append(403)
    status, error = refusal(fleet)
    assert (status, error["message"], engine.refusals) == (403, "not now", [])


def test_a_client_that_vanishes_ends_the_engines_session(fleet, site):
    with session(fleet) as socket:
        transcribe(socket, "AAAA")
        socket.close_socket()
        wait_until(lambda: not any(engine.sessions for engine in site[1:]), "the session to end")


def test_a_client_is_held_back_while_the_engine_does_not_read(fleet, engine):
    frontends = [psutil.Process(pid) for pid in fleet.pids("frontend")]
    message = os.urandom(MEGABYTE)
    sent = []

    def send(socket):
        for _ in range(200):
            socket.send(message)
            sent.append(1)

    def has_stalled():
        before = len(sent)
        sender.join(0.5)
        return len(sent) == before

    memory = sum(process.memory_info().rss for process in frontends)
    with session(fleet, "?digest", max_queue=None) as socket:
        sender = threading.Thread(target=send, args=(socket,))
        sender.start()
        try:
            wait_until(has_stalled, "the client to be held back")
            grown = sum(process.memory_info().rss for process in frontends) - memory
            stalled_at = len(sent)
        finally:
            engine.may_read.set()
        assert all(socket.recv(30) == sha256(message).digest() for _ in range(200))
        sender.join()
    assert stalled_at < 100
    assert grown < 50 * MEGABYTE


def test_a_lost_worker_a_silent_one_and_a_reload_each_close_a_tls_session_with_the_reason(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls = ssl.create_default_context()
    authority.configure_trust(tls)
    with RealtimeEngine() as engine:
        config = {"upstreams": [engine.url], "http": {"tls_cert": "server.pem"}, "drain_timeout": 1}
        with Fleet(tmp_path, config=config) as fleet:
            with session(fleet, scheme="wss", ssl=tls) as socket:
                assert transcribe(socket, "AAAA")
                fleet.write_config({**config, "timeouts": {"request": 1}})
                assert fleet.ctl("reload").returncode == 0
                close = close_of(socket)
            assert (close.code, "drain timeout" in close.reason) == (1012, True)

            with session(fleet, scheme="wss", ssl=tls) as socket:
                close = close_of(socket)
            assert (close.code, close.reason) == (1011, "The session had no message from its worker for 1 s.")

            fleet.write_config(config)
            assert fleet.ctl("reload").returncode == 0
            with session(fleet, scheme="wss", ssl=tls) as socket:
                assert transcribe(socket, "AAAA")
                engine.stop()
                close = close_of(socket)
            assert (close.code, close.reason.endswith("failed: it closed the connection.")) == (1011, True)
            fleet.wait_idle()
            assert "Traceback" not in fleet.log()
