"""What crosses the relay, and what does not."""

import json
import threading

import pytest

from ipc.snowflake import Snowflake
from tests.support.engine import DONE, LAST_CHUNK, MODEL, SSE_HEAD, chunk, event, expected_text
from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS, RawClient, Stream, chat, completion, post_bytes

CONFIG = {"aliases": {"gpt": MODEL}, "relay": {"extra_routes": ["/score"]}}
ODD_BODY = (
    b'{ "model":"words","logit_bias":{"1":-Infinity},"prompt":"\\ud83d \\u00e9",'
    b' "seed":9223372036854775807,"stop":null,"x":{"y":1.10}}'
)


def test_the_openai_client_gets_its_answer_streaming_and_not(pair):
    client = pair.fleet.openai()
    reply = client.chat.completions.create(**chat(max_tokens=5))
    chunks = list(client.chat.completions.create(**chat(max_tokens=5, stream=True)))
    assert reply.choices[0].message.content == expected_text("Hello", 5)
    assert "".join(each.choices[0].delta.content for each in chunks) == expected_text("Hello", 5)


@pytest.mark.parametrize("status", [200, 400, 422])
def test_bodies_and_statuses_pass_unchanged(pair, status):
    pair.scripts.append(lambda visit: visit.send_json(ODD_BODY, status))
    reply = pair.fleet.http.post(f"{COMPLETIONS}?api-version=1", content=ODD_BODY)
    assert (reply.status_code, reply.content) == (status, ODD_BODY)
    assert [(seen.path, seen.body) for seen in pair.seen] == [(f"{COMPLETIONS}?api-version=1", ODD_BODY)]


@pytest.mark.parametrize(
    "route", ["/v1/embeddings", "/v1/rerank", "/v1/messages", "/v1/audio/speech", "/tokenize", "/generate", "/score"]
)
def test_every_relayed_route_counts_as_load(pair, route):
    release = threading.Event()
    pair.scripts.append(lambda visit: release.wait(30) and visit.send_json({"ok": route}))
    with RawClient(pair.fleet.port) as client:
        client.send(post_bytes(route, {"input": "x"}))
        wait_until(lambda: sum(worker["in_flight"] for worker in pair.fleet.status()["workers"]) == 1, "the load")
        release.set()
        assert json.loads(client.read_reply()[2]) == {"ok": route}


@pytest.mark.parametrize("path", ["/flush_cache", "/v1/../flush_cache", "/v1/completions/../../abort_request"])
def test_other_routes_never_reach_an_engine(pair, path):
    with RawClient(pair.fleet.port) as client:
        status, _, body = client.send(post_bytes(path, completion())).read_reply()
    assert (status, pair.seen) == (404, [])
    assert "relay.extra_routes" in json.loads(body)["error"]["message"]


def test_headers_that_travel_and_headers_that_do_not(pair):
    engine_headers = b"x-engine: 1\r\nconnection: x-hop\r\nx-hop: 1\r\naccess-control-allow-origin: *\r\n"
    pair.scripts.append(lambda visit: visit.send_json({}, headers=engine_headers))
    kept = {"authorization": "Bearer s", "x-api-key": "s", "cookie": "s", "te": "trailers", "accept-encoding": "gzip"}
    reply = pair.fleet.http.post(CHAT, json=chat(), headers={**kept, "traceparent": "00-1", "x-request-id": "mine"})
    sent = pair.seen[0].headers
    assert (sent["traceparent"], sent.get_all("x-request-id")) == ("00-1", ["mine"])
    assert [name for name in kept if name in sent] == []
    assert (reply.headers["x-engine"], reply.headers["x-request-id"]) == ("1", "mine")
    assert {"x-hop", "access-control-allow-origin"}.isdisjoint(reply.headers)


def test_a_reply_names_its_request_frontend_and_worker(pair):
    headers = pair.fleet.http.post(CHAT, json=chat()).headers
    assert headers["x-request-id"] == headers["x-fleet-request-id"] == pair.seen[0].headers["x-request-id"]
    assert Snowflake.parse(int(headers["x-fleet-request-id"])).node == 0
    assert headers["x-fleet-frontend"] in ("0", "1")
    assert headers["x-fleet-worker"] == pair.seen[0].headers["host"]


def test_an_alias_changes_only_the_model(pair):
    pair.fleet.http.post(COMPLETIONS, content=ODD_BODY.replace(b"words", b"gpt")).raise_for_status()
    assert pair.seen[0].json == json.loads(ODD_BODY)


def test_a_multipart_form_is_routed_by_its_model_and_otherwise_untouched(pair):
    audio = bytes(range(256)) * 600 + b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nother'
    request = pair.fleet.http.build_request(
        "POST", "/v1/audio/transcriptions", data={"model": "gpt"}, files={"file": ("model", audio)}
    )
    body = request.read()
    pair.scripts.append(lambda visit: visit.send_json({"text": "hi"}))
    assert pair.fleet.http.send(request).json() == {"text": "hi"}
    assert pair.seen[0].body == body.replace(b"\r\n\r\ngpt\r\n", b"\r\n\r\nwords\r\n")


def test_usage_is_asked_for_and_shown_only_to_a_client_that_wants_it(pair):
    before = pair.fleet.metric("fleet_completion_tokens_total")
    unasked = Stream(pair.fleet.http.post(CHAT, json=chat(stream=True, max_tokens=3)).content)
    asked = pair.fleet.http.post(CHAT, json=chat(stream=True, max_tokens=4, stream_options={"include_usage": True}))
    assert (unasked.usage, Stream(asked.content).usage["completion_tokens"]) == (None, 4)
    assert asked.headers["x-accel-buffering"] == "no"
    wait_until(lambda: pair.fleet.metric("fleet_completion_tokens_total") == before + 7, "both to be counted")


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False, "other": [[1.5]] * 20_000}])
def test_asking_for_usage_keeps_the_other_options_and_fields_of_any_size(pair, options):
    body = chat(stream=True, stream_options=options, cache_salt=[[]] * 30_000, priority="high")
    assert Stream(pair.fleet.http.post(CHAT, json=body).content).usage is None
    assert pair.seen[0].json == body | {"stream_options": {**(options or {}), "include_usage": True}}


def test_each_event_arrives_before_the_engine_sends_the_next(pair):
    turn, events = threading.Semaphore(0), [b"data: {}\r\n\r\n", b": ping\n\n", b"event: a\rdata: {}\r\r", DONE]

    def lockstep(visit):
        visit.send(SSE_HEAD)
        for each in events:
            visit.send(chunk(each[:5]), chunk(each[5:]))
            turn.acquire(timeout=30)
        visit.send(LAST_CHUNK)

    pair.scripts.append(lockstep)
    with RawClient(pair.fleet.port) as client:
        client.send(post_bytes(CHAT, chat(stream=True))).read_head()
        for each in events:
            assert client.read_chunk() == each
            turn.release()


def test_a_reply_that_ends_by_closing_is_relayed(pair):
    def close_delimited(visit):
        visit.send(b"HTTP/1.0 200 OK\r\ncontent-type: audio/wav\r\n\r\n", b"RIFF" * 50_000)
        visit.hang_up()

    pair.scripts.append(close_delimited)
    assert pair.fleet.http.post("/v1/audio/speech", json={"input": "x"}).content == b"RIFF" * 50_000


def test_a_client_that_does_not_read_holds_back_the_engine(pair):
    piece, sent, stalled = event({"choices": [{"text": "x" * 60_000}]}), [], threading.Event()

    def flood(visit):
        visit.send(SSE_HEAD)
        while not stalled.is_set() and len(sent) < 5000:
            if not visit.can_send(1):
                stalled.set()
            visit.send(chunk(piece))
            sent.append(1)
        visit.send(chunk(DONE), LAST_CHUNK)

    pair.scripts.append(flood)
    with RawClient(pair.fleet.port) as client:
        client.send(post_bytes(COMPLETIONS, completion(stream=True)))
        assert stalled.wait(30)
        assert client.read_reply()[2] == piece * len(sent) + DONE


def test_models_are_listed_with_their_aliases_and_extra_fields(pair):
    cards = {card["id"]: card for card in pair.fleet.http.get("/v1/models").json()["data"]}
    assert (set(cards), cards["gpt"]["max_model_len"]) == ({MODEL, "gpt"}, 9999)
    assert pair.fleet.openai().models.retrieve(MODEL).id == MODEL


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b'{"model": ', 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"model": 5}', 400, "`model` has the wrong type"),
        (b'{"stream": "yes"}', 400, "`stream` has the wrong type"),
        (b'{"model": "\xff"}', 400, "not valid JSON"),
        (b'{"model": "gpt", "\xe9": 1}', 400, "not valid JSON"),
        (b'{"messages": ' + b"[" * 100_000, 400, "nested too deeply"),
        (b'{"model": "nope\\ud83d"}', 404, "Known models: words, gpt"),
    ],
    ids=range(9),
)
def test_a_bad_request_gets_its_cause_and_reaches_no_engine(pair, body, status, cause):
    reply = pair.fleet.http.post(CHAT, content=body)
    assert (reply.status_code, pair.seen) == (status, [])
    assert cause in reply.json()["error"]["message"]
    assert "nope" not in pair.fleet.admin.get("/metrics").text
