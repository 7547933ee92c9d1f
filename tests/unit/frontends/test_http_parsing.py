"""Both HTTP parsers, on any chunk boundaries."""

from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frontends.api.errors import ApiError
from frontends.server.parser import RequestParser
from frontends.upstream.connection import UpstreamConnection
from tests.unit.frontends.test_event_parsing import cut, cuts

bodies = st.lists(st.binary(min_size=1, max_size=60), max_size=4)


def framed(parts, framing):
    if framing == "chunked":
        chunks = b"".join(b"%x;ext=1\r\n%b\r\n" % (len(part), part) for part in parts)
        return b"Transfer-Encoding: chunked\r\n\r\n%b0\r\nX-Trailer: 1\r\n\r\n" % chunks
    body = b"".join(parts)
    return (b"Content-Length: %d\r\n\r\n" % len(body) if framing == "length" else b"\r\n") + body


class Requests:
    def __init__(self):
        self.whole = []

    def on_request_head(self, head, length):
        self.head, self.body = head, b""

    def on_request_body(self, data):
        self.body += data

    def on_request_end(self, data):
        self.whole.append((self.head.path, self.head.query, self.head.lines, self.body + data))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(bodies, st.sampled_from(["length", "chunked"]), st.booleans()), max_size=3), cuts)
def test_pipelined_requests_are_read_alike_however_they_are_cut(requests, sizes):
    def encode(parts, framing, upgrade):
        connection = b"Upgrade: h2c\r\nConnection: Upgrade, X-Hop" if upgrade else b"Connection: X-Hop"
        head = b"POST /v1/a?b=1 HTTP/1.1\r\nHost: h\r\nX-Hop: 1\r\nTraceParent: t\r\n%b\r\n" % connection
        return head + framed(parts, framing)

    listener = Requests()
    parser = RequestParser(listener)
    for part in cut(b"".join(encode(*request) for request in requests), sizes):
        parser.feed(part)
    assert listener.whole == [(b"/v1/a", b"?b=1", b"traceparent: t\r\n", b"".join(parts)) for parts, _, _ in requests]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(bodies, st.sampled_from(["length", "chunked", "close"]), st.booleans(), cuts, st.integers(0, 300))
def test_a_reply_ends_well_only_if_all_of_it_came(parts, framing, informational, sizes, kept):
    head = b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" * informational + b"HTTP/1.1 200 OK\r\nX-Engine: 1\r\n"
    reply = head + framed(parts, framing)
    connection, requester = UpstreamConnection(Mock()), Mock()
    connection.on_idle = Mock()
    connection.connection_made(Mock(get_write_buffer_size=lambda: 0))
    connection.request(requester, b"", b"")
    for part in cut(reply[:kept], sizes):
        connection.data_received(part)
    connection.connection_lost(None)
    receiver = requester.receiver
    whole = kept >= (len(head) + 2 if framing == "close" else len(reply))
    assert (receiver.on_end.call_count, requester.on_lost.call_count) == (whole, not whole)
    assert connection.on_idle.called == (whole and framing != "close")
    if kept >= len(reply):
        assert receiver.on_head.call_args.args[:2] == (200, b"x-engine: 1\r\n")
        assert b"".join(call.args[0] for call in receiver.on_body.call_args_list) == b"".join(parts)


def requests_in(reads):
    listener = Requests()
    parser = RequestParser(listener)
    try:
        for read in reads:
            parser.feed(read)
    except ApiError as error:
        return listener.whole, error.status
    return listener.whole, None


def post(length, body, header=b"X-A: 1"):
    return b"POST /v1/a HTTP/1.1\r\nContent-Length: %b\r\n%b\r\n\r\n%b" % (length, header, body)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(bodies, st.sampled_from([b"X-A: 1", b"X-A: 1", b"X-A: 2"]), st.integers(0, 200))), cuts)
def test_a_repeated_head_is_read_like_a_new_one(requests, sizes):
    encoded = [post(b"%d" % len(b"".join(parts)), b"".join(parts), header) for parts, header, _ in requests]
    expected = [(b"/v1/a", b"", header.lower() + b"\r\n", b"".join(parts)) for parts, header, _ in requests]
    in_two = [
        read for request, (*_, at) in zip(encoded, requests, strict=True) for read in (request[:at], request[at:])
    ]
    for reads in (encoded, in_two, [*encoded[:1], *cut(b"".join(encoded[1:]), sizes)]):
        assert requests_in(reads) == (expected, None)


@pytest.mark.parametrize(
    "length", [b"", b"+4", b"4 ", b"04", b"4_0", b"-4", b"9" * 30, b"4\r\nContent-Length: 4", b"4\r\nX-B: 1", b"\xb2"]
)
def test_no_length_means_more_to_a_repeated_head_than_to_a_new_one(length):
    first, second = post(b"4", b"body"), post(length, b"body")
    assert requests_in([first, second]) == requests_in([first + second])


def test_a_repeated_head_is_not_parsed_again():
    listener = Requests()
    parser = RequestParser(listener)
    heads = []
    for body in (b"body", b"a longer body"):
        parser.feed(post(b"%d" % len(body), body))
        heads.append(listener.head)
    assert heads[0] is heads[1]


def test_no_repeated_head_is_read_after_the_connections_last_request():
    first, last = post(b"4", b"body"), post(b"4", b"body", b"Connection: close")
    assert requests_in([first, last, first]) == requests_in([first + last + first])
