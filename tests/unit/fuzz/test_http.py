"""Damaged HTTP, forms and event framing: the result never depends on how the bytes were cut."""

import re
from unittest.mock import Mock

from frontends.api import multipart
from frontends.api.errors import ApiError
from frontends.api.request_fields import read_fields, with_model
from frontends.http.sse import SseFramer, data_of, split_events
from frontends.upstream.connection import UpstreamConnection
from tests.support.fuzzing import damaged, fuzz, pieces
from tests.unit.frontends.test_http_parsing import requests_in

REQUESTS = (
    b"POST /v1/a?b=1 HTTP/1.1\r\nHost: h\r\nX-A: 1\r\nContent-Length: 4\r\nConnection: keep-alive, x-a\r\n\r\nbody",
    b"POST http://h/v1/a HTTP/1.1\r\nTransfer-Encoding: chunked\r\nX-B: 2\r\n\r\n4;e=1\r\nbody\r\n0\r\nX-T: 1\r\n\r\n",
    b"POST /a HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 4\r\nExpect: 100-continue\r\n\r\nbody",
    b"GET /v1/realtime HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\nx-session-id: s\r\n\r\n",
    b"GET /health HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
)
REPLIES = (
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 4\r\nConnection: x-a\r\nX-A: 1\r\n\r\nbody",
    b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\nX-T: 1\r\n\r\n",
    b"HTTP/1.0 503 No\r\nRetry-After: 1\r\n\r\nbody",
)
HEADER_LINES = re.compile(rb"(?:[^\0\r\n :]+: [^\0\r\n]*\r\n)*")
FORM_TYPE = b'multipart/form-data; boundary="b0"'
FORM_HEADERS = b"content-type: %b\r\n" % FORM_TYPE


@fuzz
def test_damaged_requests_are_refused_or_read_with_headers_that_are_safe_to_relay(rng):
    data = damaged(rng, b"".join(rng.choices(REQUESTS, k=2)))
    requests, status = requests_in([data])
    assert status in (None, 400, 405)
    assert requests_in(pieces(rng, data)) == (requests, status)
    for path, query, lines, _ in requests:
        assert not re.search(rb"[\0\r\n ]", path + query)
        assert HEADER_LINES.fullmatch(lines)


@fuzz
def test_a_damaged_repetition_of_a_request_is_read_as_if_it_had_been_pipelined(rng):
    first = damaged(rng, REQUESTS[0]) if rng.random() < 0.5 else REQUESTS[0]
    second = rng.choice((first, damaged(rng, first)))
    assert requests_in([first, second, first]) == requests_in([first + second + first])


def test_any_number_of_upgrade_offers_in_one_read_is_served():
    requests, status = requests_in([REQUESTS[2] * 2000])
    assert (len(requests), status) == (2000, None)


@fuzz
def test_a_damaged_reply_ends_once_and_has_a_head_that_is_safe_to_relay(rng):
    connection = UpstreamConnection(Mock())
    requester = Mock(offers_upgrade=False)
    connection.on_idle = Mock()
    connection.connection_made(Mock(get_write_buffer_size=lambda: 0))
    connection.request(requester, b"", b"")
    for part in pieces(rng, damaged(rng, rng.choice(REPLIES))):
        connection.data_received(part)
    connection.connection_lost(None)
    receiver = requester.receiver
    assert receiver.on_end.call_count + requester.on_lost.call_count == 1
    if receiver.on_head.called:
        status, lines, _, length = receiver.on_head.call_args.args
        assert 200 <= status <= 999
        assert HEADER_LINES.fullmatch(lines)
        if receiver.on_end.called and length is not None and status not in (204, 304):
            assert sum(len(call.args[0]) for call in receiver.on_body.call_args_list) == length


def form_of(fields):
    parts = (b'--b0\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % pair for pair in fields.items())
    return b"".join(parts) + b"--b0--\r\n"


def fields_in(form):
    return {name: form[span] for name, span in multipart.field_spans(form, FORM_TYPE).items()}


@fuzz
def test_a_forms_values_are_found_whatever_they_hold(rng):
    tricky = (b"\r\n", b"--b", b"\r\n--", b"x--b0", b'Content-Disposition: form-data; name="model"', b"\xff", b"\r")
    names = rng.sample((b"model", b"file", b"stream", b"prompt"), rng.randint(0, 4))
    fields = {name: b"".join(rng.choices(tricky, k=rng.randint(0, 5))) for name in names}
    assert fields_in(form_of(fields)) == fields
    assert fields_in(with_model(FORM_HEADERS, form_of(fields), "new")) == fields | {b"model": b"new"}


def test_a_part_with_no_value_at_all_can_be_given_one():
    form = b'--b0\r\nContent-Disposition: form-data; name="model"\r\n\r\n--b0--\r\n'
    assert with_model(FORM_HEADERS, form, "new") == form_of({b"model": b"new"})


@fuzz
def test_a_damaged_form_is_refused_or_can_be_given_another_model(rng):
    form = damaged(rng, form_of({b"model": b"m", b"file": b"RIFF\r\n", b"stream": b"true"}))
    try:
        stream = read_fields(FORM_HEADERS, form).stream
    except ApiError as error:
        assert error.status == 400
        return
    renamed = read_fields(FORM_HEADERS, with_model(FORM_HEADERS, form, "new"))
    assert (renamed.model, renamed.stream) == ("new", stream)


def data_by_the_standard(stream):
    """The data of each whole event, by the steps of the HTML standard."""
    found = []
    data = []
    for line in re.split(rb"\r\n|\r|\n", stream)[:-1]:
        if line.startswith(b"data:"):
            data.append(line[5:].removeprefix(b" "))
        elif data and not line:
            found.append(b"\n".join(data))
            data = []
    return found


@fuzz
def test_events_are_framed_as_the_standard_says_with_any_mix_of_line_ends(rng):
    tokens = (b"data: a", b"data:", b": hi", b"event: e", b"\n", b"\n", b"\r", b"\r\n", b"\x0c", b"\xc2\x85")
    stream = b"".join(rng.choices(tokens, k=rng.randint(1, 30)))
    framer = SseFramer()
    passed = [framer.feed(part) for part in pieces(rng, stream)]
    assert b"".join(passed) + framer.pending == stream
    data = [data_of(event) for events in passed for event in split_events(events)]
    assert [each for each in data if each is not None] == data_by_the_standard(stream)
