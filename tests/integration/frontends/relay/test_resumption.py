"""Streams that break after the client has a part of them."""

import openai
import pytest

from tests.support.engine import DONE, LAST_CHUNK, SSE_HEAD, Engine, chunk, event, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.http import CHAT, COMPLETIONS, RawClient, Stream, chat, completion, post_bytes

CONFIG = {"timeouts": {"silence": 1.5}, "relay": {"resume_budget_bytes": 200_000}}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
TEXT = event({"id": "a", "choices": [{"index": 0, "delta": {"content": "Hi"}, "finish_reason": None}]})


def breaks(after, ending=b"", per_event=1):
    def script(visit):
        visit.generate(stop_after=after, per_event=per_event)
        if ending is None:
            visit.wait_for_hang_up()
        else:
            visit.send(ending)
            visit.hang_up()

    return script


def sends(*events):
    return lambda visit: visit.send(SSE_HEAD, *map(chunk, events), LAST_CHUNK)


def stream_of(pair, path, body):
    return Stream(pair.fleet.http.post(path, json=body).content)


@pytest.mark.parametrize(("path", "body"), [(CHAT, chat), (COMPLETIONS, completion)], ids=["chat", "completion"])
@pytest.mark.parametrize(
    "ending",
    [
        b"",
        LAST_CHUNK,
        chunk(b'data: {"choices": [{"te'),
        chunk(event({"error": {"message": "dead", "code": 500}}) + DONE),
        None,
    ],
    ids=["killed", "tidy", "half-event", "error-event", "stalled"],
)
def test_a_broken_stream_continues_on_another_worker(pair, path, body, ending):
    pair.scripts.append(breaks(7, ending))
    resumed = pair.fleet.metric("fleet_resumptions_total")
    stream = stream_of(pair, path, body("one two", max_tokens=20, **USAGE))
    assert (stream.text, stream.is_whole) == (expected_text("one two", 20), True)
    assert (stream.usage["prompt_tokens"], stream.usage["completion_tokens"], stream.usage["total_tokens"]) == (
        2,
        20,
        22,
    )
    assert stream.raw.count(b'"role"') == (path == CHAT)
    assert len({seen.headers["host"] for seen in pair.seen}) == 2
    assert pair.fleet.metric("fleet_resumptions_total") == resumed + 1


@pytest.mark.parametrize(("tokenizes", "left"), [(True, 14), (False, 18)])
def test_the_limit_carries_over_by_the_engines_count_or_else_by_events(pair, tokenizes, left):
    for engine in pair.engines:
        engine.tokenizes = tokenizes
    pair.scripts.append(breaks(2, per_event=3))
    stream_of(pair, CHAT, chat(max_completion_tokens=20, min_tokens=20, seed=2**63 - 1, stream=True))
    resumed = pair.seen[1].json
    assert (resumed["max_completion_tokens"], resumed["min_tokens"], resumed["seed"]) == (left, left, 2**63 - 1)


def test_a_completion_with_no_limit_keeps_the_engines_default(pair):
    pair.scripts.append(breaks(7))
    assert stream_of(pair, COMPLETIONS, completion(stream=True)).text == expected_text("Hello", 16)


def test_a_stream_that_broke_after_its_last_token_is_closed_without_another_request(pair):
    pair.scripts.append(breaks(5))
    stream = stream_of(pair, CHAT, chat(max_tokens=5, stream=True))
    assert (stream.text, stream.is_whole, len(pair.seen)) == (expected_text("Hello", 5), True, 1)
    assert stream.events[-1]["choices"][0]["finish_reason"] == "length"


def test_a_stream_that_had_only_its_role_starts_again_even_with_tools(pair):
    pair.scripts.append(breaks(0))
    stream = stream_of(pair, CHAT, chat(stream=True, tools=[{"type": "function"}]))
    assert (stream.text, stream.is_whole, pair.seen[0].body) == (expected_text("Hello", 16), True, pair.seen[1].body)


@pytest.mark.parametrize(
    ("fields", "said", "cause", "attempts"),
    [
        ({"n": 2}, TEXT, "several choices", 1),
        ({}, TEXT.replace(b'"content": "Hi"', b'"audio": {"id": "a"}'), "neither text nor reasoning", 1),
        ({"response_format": {"type": "json_object"}}, TEXT, "begins differently", 2),
    ],
    ids=["n", "audio", "replay"],
)
def test_what_cannot_be_resumed_ends_in_an_error_that_the_client_raises(pair, fields, said, cause, attempts):
    pair.scripts.append(sends(said))
    with pytest.raises(openai.APIError, match=cause):
        list(pair.fleet.openai().chat.completions.create(**chat(stream=True, **fields)))
    assert len(pair.seen) == attempts


@pytest.mark.parametrize("last", [TEXT.replace(b"null", b'"stop"'), b"data: [DONE]\n"], ids=["finish", "bare-done"])
def test_a_stream_that_has_finished_needs_no_closing_event(pair, last):
    pair.scripts.append(sends(TEXT, last))
    assert stream_of(pair, CHAT, chat(stream=True)).raw.strip() == (TEXT + last).strip()
    assert len(pair.seen) == 1


def test_an_engines_complaint_about_the_request_is_relayed_as_it_is(pair):
    events = (TEXT, event({"error": {"message": "too long", "code": 400}}) + DONE)
    pair.scripts.append(sends(*events))
    assert (stream_of(pair, CHAT, chat(stream=True)).raw, len(pair.seen)) == (b"".join(events), 1)


def test_over_the_budget_a_stream_goes_on_but_is_not_resumed(pair):
    for engine in pair.engines:
        engine.gap = 0.08
    pair.scripts.append(breaks(30))
    stream = stream_of(pair, COMPLETIONS, completion("x" * 300_000, stream=True, max_tokens=40))
    assert stream.text == expected_text("x" * 300_000, 30)
    assert "memory for resumption" in stream.error


def test_a_request_that_keeps_killing_workers_is_given_up(tmp_path):
    with Engine() as a, Engine() as b, Engine() as c, Engine() as d:
        engines = (a, b, c, d)
        with Fleet(tmp_path, config={"upstreams": [engine.url for engine in engines]}) as fleet:
            wait_until(lambda: all(worker["state"] == "healthy" for worker in fleet.status()["workers"]))
            for engine in engines:
                engine.default_script = breaks(2)
            stream = Stream(fleet.http.post(COMPLETIONS, json=completion(stream=True, max_tokens=50)).content)
            assert (stream.text, sum(len(engine.seen) for engine in engines)) == (expected_text("Hello", 6), 3)
            assert "given up" in stream.error
            assert b"[DONE]" not in stream.raw


def test_a_chat_is_replayed_on_an_engine_that_is_not_known_to_continue_one(tmp_path):
    with Engine(owner="someone") as a, Engine(owner="someone") as b:
        b.scripts, b.seen = a.scripts, a.seen
        a.scripts.append(breaks(2))
        with Fleet(tmp_path, config={"upstreams": [a.url, b.url]}) as fleet, RawClient(fleet.port) as client:
            wait_until(lambda: all(worker["state"] == "healthy" for worker in fleet.status()["workers"]))
            stream = Stream(client.send(post_bytes(CHAT, chat(stream=True))).read_reply()[2])
            assert (stream.text, stream.is_whole, a.seen[0].body) == (expected_text("Hello", 16), True, a.seen[1].body)
