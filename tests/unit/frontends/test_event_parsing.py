import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frontends.api.completions import CHAT
from frontends.api.registry import relayed_endpoints
from frontends.api.transcript import TextTranscript, Transcript
from frontends.http.sse import SseFramer, data_of, split_events
from frontends.proxy.event_stream import EventStream

line_ends = st.sampled_from([b"\n", b"\r\n", b"\r"])
cuts = st.lists(st.integers(1, 120), min_size=1, max_size=20)
tricky_text = st.one_of(st.text(max_size=8), st.sampled_from(["error", "[DONE]", '_tokens"', "\n\n", "data: x"]))
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}


def cut(data, sizes):
    start, turn = 0, 0
    while start < len(data):
        end = start + sizes[turn % len(sizes)]
        yield data[start:end]
        start, turn = end, turn + 1


def chunk(text=None, finish=None, index=0):
    return json.dumps({"id": "a", "choices": [{"index": index, "text": text, "finish_reason": finish}]}).encode()


def relayed(stream, data):
    passed = stream.try_passthrough(data)
    return stream.feed(data) if passed is None else passed


def fed(*payloads, endpoint=CHAT):
    stream = EventStream(endpoint, hide_usage=False)
    stream.feed(b"".join(b"data: %b\n\n" % payload for payload in payloads))
    return stream


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from([b"data: x", b": hi", b"event: e"]), min_size=1, max_size=3), max_size=6),
    line_ends,
    cuts,
)
def test_an_event_is_passed_on_as_soon_as_it_is_whole_and_never_before(events, end, sizes):
    encoded = [end.join(lines) + end + end for lines in events]
    whole, framer, received, passed = b"".join(encoded), SseFramer(), 0, b""
    boundaries = [len(b"".join(encoded[:count])) for count in range(len(encoded) + 1)]
    # A CR alone ends a line, so a CRLF event is whole one byte before its last.
    boundaries += [boundary - 1 for boundary in boundaries[1:] if end == b"\r\n"]
    for part in cut(whole, sizes):
        received += len(part)
        passed += framer.feed(part)
        assert passed == whole[: max(boundary for boundary in boundaries if boundary <= received)]
    assert split_events(whole) == encoded


@settings(derandomize=True, max_examples=120, deadline=None)
@given(st.lists(tricky_text, max_size=6), line_ends, st.none() | cuts, st.booleans())
def test_a_stream_passes_unchanged_but_for_the_usage_that_we_asked_for(texts, end, sizes, hide_usage):
    usage = json.dumps({"choices": [], "usage": USAGE}).encode()
    payloads = [*map(chunk, texts), chunk(finish="stop"), usage, b"[DONE]"]
    stream = EventStream(CHAT, hide_usage)
    events = [b"data: " + each + end + end for each in payloads]
    passed = b"".join(relayed(stream, part) for part in (cut(b"".join(events), sizes) if sizes else events))
    if hide_usage:
        assert [data for event in split_events(passed) if (data := data_of(event))] == [*payloads[:-2], b"[DONE]"]
    else:
        assert passed == b"".join(events)
    assert (stream.done, stream.error, stream.counts) == (True, None, (7, 4, 3))
    assert stream.transcript.is_finished(1, clean_eof=False)
    assert stream.transcript.text.decode() == "".join(texts)


def test_a_long_stream_keeps_its_text_rather_than_its_events():
    stream = EventStream(CHAT, hide_usage=False)
    for _ in range(5000):
        relayed(stream, b"data: %b\n\n" % chunk("ab"))
    assert stream.transcript.size < 2**16
    stream.transcript.parse_buffered()
    assert (stream.transcript.text, stream.transcript.content_events) == (b"ab" * 5000, 5000)


@pytest.mark.parametrize(
    ("payloads", "choices", "finished"),
    [
        ([], 1, False),
        ([chunk("a")], 1, False),
        ([chunk("a", "stop")], 1, True),
        ([chunk("a", "stop")], 2, False),
        ([chunk("a", index=1), chunk("a", "stop")], 1, False),
        ([chunk("a", "stop"), chunk("a", "length", index=1)], 2, True),
        ([b'{"type": "message_start"}', b'{"type": "content_block_stop"}'], 1, False),
        ([b'{"type": "message_start"}', b'{"type": "message_stop"}'], 1, True),
        ([b'{"text": "a", "meta_info": {"finish_reason": null}}'], 1, False),
        ([b'{"text": "a", "meta_info": {"finish_reason": {"type": "length"}}}'], 1, True),
        ([b'{"type": "speech.audio.delta"}'], 1, False),
        ([b'{"type": "speech.audio.delta"}', b'{"type": "speech.audio.done"}'], 1, True),
        ([b'{"type": "response.created"}', b'{"type": "response.web_search_call.completed"}'], 1, False),
        ([b'{"type": "response.created"}', b'{"type": "response.audio.done"}'], 1, False),
        ([b'{"type": "response.created"}', b'{"type": "response.completed"}'], 1, True),
        ([b'{"of": "an unknown kind"}'], 1, True),
    ],
)
def test_whether_a_stream_with_a_clean_eof_and_no_done_is_finished(payloads, choices, finished):
    endpoint = relayed_endpoints(["/custom"])[b"/custom"]
    assert fed(*payloads, endpoint=endpoint).transcript.is_finished(choices, clean_eof=True) == finished


def test_usage_is_gathered_across_the_events_of_a_message():
    usage = {"input_tokens": 3, "cache_read_input_tokens": 9, "cache_creation_input_tokens": 4}
    start = json.dumps({"type": "message_start", "message": {"usage": usage}}).encode()
    assert fed(start, b'{"type": "message_delta", "usage": {"output_tokens": 5}}').counts == (16, 9, 5)


@pytest.mark.parametrize(
    "filler",
    [b": keep-alive\n\n", b"\n\n", b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'],
)
def test_filler_is_passed_on_but_is_no_first_token(filler):
    stream = EventStream(CHAT, hide_usage=False)
    assert (stream.feed(filler), stream.had_output) == (filler, False)
    stream.feed(b"data: %b\n\n" % chunk("a"))
    assert stream.had_output


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b'data: {"error": {"message": "m", "code": 503}}', 503),
        (b'data: {"error": {"message": "m", "type": "invalid_request_error", "code": "too_long"}}', 400),
        (b'data: {"object": "error", "message": "m", "code": 400}', 400),
        (b'data: {"type": "error", "error": {"message": "m", "type": "overloaded_error"}}', 503),
        (b'data: {"type": "error", "error": {"message": "m", "type": "rate_limit_error"}}', 429),
        (b'error: {"message": "m"}', 500),
    ],
)
def test_an_error_event_of_any_shape_is_held_back_in_the_shape_that_clients_raise(sent, status):
    stream = EventStream(CHAT, hide_usage=False)
    assert (stream.feed(sent + b"\n\ndata: [DONE]\n\n"), stream.error.error.status, stream.done) == (b"", status, False)
    assert json.loads(data_of(split_events(stream.error.events)[0]))["error"]["message"] == "m"


def test_an_event_with_infinite_logprobs_is_still_read():
    transcript = fed(b'{"choices": [{"text": "NaN", "logprobs": [-Infinity], "finish_reason": "stop"}]}').transcript
    assert (transcript.is_finished(1, clean_eof=False), transcript.text) == (True, b"NaN")


DELTAS = [
    {"content": "é"},
    {"reasoning": "r"},
    {"role": "assistant", "content": ""},
    {"content": "b", "tool_calls": None},
]
ODD_CHOICES = [
    {"delta": {}, "finish_reason": "stop"},
    {"index": 1, "delta": {}},
    {"delta": {"audio": 1}},
    {"text": "t"},
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([{"delta": delta} for delta in DELTAS] * 3 + ODD_CHOICES), max_size=6), st.booleans())
def test_the_quick_reading_of_text_events_agrees_with_the_general_one(choices, done):
    events = [b"data: %b\n\n" % json.dumps({"id": at, "choices": [each]}).encode() for at, each in enumerate(choices)]
    events = b"".join(events) + b"data: [DONE]\n\n" * done
    quick, general = TextTranscript(), TextTranscript()
    quick._parse(events)
    Transcript._parse(general, events)
    for name in (*Transcript.__slots__, *TextTranscript.__slots__):
        if name != "_open":
            assert getattr(quick, name) == getattr(general, name)
    assert quick.is_finished(1, clean_eof=True) == general.is_finished(1, clean_eof=True)
