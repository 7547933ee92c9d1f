"""Both HTTP parsers, on any chunk boundaries."""

from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from frontends.server.request import RequestParser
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

    def on_request_head(self, request):
        self.request = request

    def on_request_body(self, data):
        self.request.body += data

    def on_request_end(self, data):
        self.whole.append((self.request.path, self.request.query, self.request.lines, self.request.body + data))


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
    connection, requester = UpstreamConnection(), Mock()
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
