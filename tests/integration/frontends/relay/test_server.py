"""The server side of HTTP/1.1."""

import json

import pytest

from tests.support.engine import expected_text
from tests.support.http import COMPLETIONS, RawClient, Stream, completion, post_bytes

CONFIG = {"http": {"max_body_bytes": 100_000}, "timeouts": {"headers": 1, "client": 1, "keep_alive": 2}}
BODY = json.dumps(completion(max_tokens=2)).encode()
POST = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\n"


def text_of(reply):
    return json.loads(reply[2])["choices"][0]["text"]


@pytest.fixture
def client(pair):
    with RawClient(pair.fleet.port) as connection:
        yield connection


def test_a_chunked_body(client):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in BODY)
    client.send(POST + b"transfer-encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n")
    assert text_of(client.read_reply()) == expected_text("Hello", 2)


def test_expect_100_continue(client):
    client.send(POST + b"expect: 100-continue\r\ncontent-length: %d\r\n\r\n" % len(BODY))
    assert client.read_head()[0] == 100
    assert text_of(client.send(BODY).read_reply()) == expected_text("Hello", 2)


def test_pipelined_requests_are_answered_in_order(client):
    requests = [post_bytes(COMPLETIONS, completion(str(n), max_tokens=2)) for n in range(20)]
    between = b"GET /health HTTP/1.1\r\n\r\n" + post_bytes(COMPLETIONS, b"{")
    client.send(between.join(requests))
    for n in range(19):
        assert text_of(client.read_reply()) == expected_text(str(n), 2)
        assert [client.read_reply()[0], client.read_reply()[0]] == [200, 400]
    assert text_of(client.read_reply()) == expected_text("19", 2)


def test_an_offer_to_upgrade_is_declined_and_the_body_still_read(client):
    client.send(post_bytes(COMPLETIONS, BODY, b"connection: upgrade, http2-settings\r\nupgrade: h2c\r\n"))
    assert text_of(client.read_reply()) == expected_text("Hello", 2)


def test_http_1_0_gets_a_stream_with_no_chunks(client):
    client.send(post_bytes(COMPLETIONS, completion(stream=True)).replace(b"HTTP/1.1", b"HTTP/1.0"))
    _, headers, body = client.read_reply()
    assert headers["transfer-encoding"] is None
    assert Stream(body).is_whole


def test_head_has_no_body(client):
    client.send(b"HEAD /health HTTP/1.1\r\n\r\nGET /v1/completions HTTP/1.1\r\n\r\n")
    assert [client.read_head()[0], client.read_reply()[0]] == [200, 405]


def test_a_body_over_the_limit_gets_413_even_from_a_client_that_sends_it_all_first(client):
    status, _, body = client.send(post_bytes(COMPLETIONS, bytes(20_000_000))).read_reply()
    assert (status, json.loads(body)["error"]["message"]) == (
        413,
        "The request body is over the limit of 100000 bytes.",
    )
    assert client.send(post_bytes(COMPLETIONS, BODY)).read_reply()[0] == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (POST + b"expect: 100-continue\r\ncontent-length: 100001\r\n\r\n", 413),
        (POST + b"connection: close\r\ntransfer-encoding: chunked\r\n\r\n30000\r\n" + bytes(0x30000), 413),
        (POST + b"connection: close\r\ncontent-encoding: gzip\r\ncontent-length: 1\r\n\r\nx", 415),
        (POST + b"x: " + b"y" * 400_000, 431),
        (b"GET /health?" + b"y" * 100_000 + b" HTTP/1.1\r\n\r\n", 431),
        (POST + b"cookie: " + b"y" * 100_000 + b"\r\n\r\n", 431),
        (POST + b"transfer-encoding: chunked\r\n\r\n0\r\nx: " + b"y" * 900_000, 431),
        (POST + b"content-length: 2\r\ntransfer-encoding: chunked\r\n\r\n", 400),
        (POST + b"transfer-encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (b"CONNECT example:443 HTTP/1.1\r\n\r\n", 405),
        (POST + b"content-le", 408),
        (POST + b"content-length: 10\r\n\r\nhalf", 408),
    ],
    ids=[
        "expect",
        "chunked",
        "gzip",
        "headers",
        "url",
        "cookie",
        "trailer",
        "smuggling",
        "chunk",
        "tls",
        "connect",
        "slow-head",
        "slow-body",
    ],
)
def test_what_cannot_be_read_is_refused_and_the_connection_ended(pair, client, sent, status):
    found, headers, body = client.send(sent).read_reply()
    assert (found, headers["connection"], pair.seen) == (status, "close", [])
    assert json.loads(body)["error"]["message"]
    assert client.is_closed()


def test_idle_connections_are_closed_but_a_live_stream_has_no_time_limit(pair, client):
    for engine in pair.engines:
        engine.gap = 0.1
    with RawClient(pair.fleet.port) as silent:
        reply = client.send(post_bytes(COMPLETIONS, completion(stream=True, max_tokens=25))).read_reply()
        assert Stream(reply[2]).text == expected_text("Hello", 25)
        assert silent.is_closed()
    assert client.is_closed()
