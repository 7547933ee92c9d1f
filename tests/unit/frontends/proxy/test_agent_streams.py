import json

import pytest

from frontends.proxy.request import Fault
from ipc.link import Outcome
from ipc.settings.frontend import RelaySettings, Timeouts
from ipc.settings.routing import Limits
from tests.support.proxy_rig import Rig, chat, chunk, completion, engine, generator
from tests.support.scripted_answers import (
    Answer,
    answer_token_route,
    chat_events,
    documents,
    message_event,
    message_events,
    play,
    read_chat,
    read_message,
)

MESSAGES = "/v1/messages"
TOOLS = [{"type": "function", "function": {"name": "a"}}]
ANTHROPIC_TOOLS = [{"name": "a", "input_schema": {}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QQ=="}}
WITH_CALL = Answer(text="Hi", calls=(("a", {"path": "x"}),))


def two(kind="vllm", **settings):
    return Rig(engine("a", kind), engine("b", kind), **settings)


def error_of(client):
    assert client.ending == "ended"
    return documents(client.body)[-1]["error"]


# Tool calls.


async def test_text_goes_on_at_once_and_a_tool_call_only_when_the_stream_is_whole():
    rig = two()
    client = await rig.post(chat(stream=True, tools=TOOLS))
    *events, done = chat_events(WITH_CALL)
    (await rig.sent()).send(*events)
    assert client.text() == "Hi" and b"tool_calls" not in client.body
    (await rig.sent()).send(done)
    assert read_chat(client.body)[0] == WITH_CALL


@pytest.mark.parametrize("first", ["a", "g"])
async def test_in_a_mixed_fleet_only_an_http_engines_calls_are_held_back(first):
    rig = Rig(*sorted([engine("a"), generator("g")], key=lambda worker: worker.spec.id != first))
    client = await rig.post(chat(stream=True, tools=TOOLS))
    failing = await rig.sent()
    failing.head()
    failing.fail(Fault.BROKEN)
    sent = await rig.sent()
    sent.send(*chat_events(WITH_CALL)[:4])
    assert (failing.worker, b"tool_calls" in client.body) == (first, sent.worker == "g") and sent.worker != first


@pytest.mark.parametrize("relay", [RelaySettings(hold_tool_calls=False), RelaySettings(resume_budget_bytes=1)])
async def test_a_call_that_is_not_held_back_streams_and_its_cut_is_an_error(relay):
    rig = two(relay=relay)
    client = await rig.post(chat(stream=True, tools=TOOLS))
    sent = await rig.sent()
    sent.send(*chat_events(WITH_CALL)[:4])
    rig.proxy.enforce_resume_budget()
    assert b"tool_calls" in client.body
    sent.fail(Fault.BROKEN)
    assert error_of(client)["code"] == "worker_failed" and b"finish_reason" not in client.body


@pytest.mark.parametrize("path", ["/v1/chat/completions", MESSAGES])
async def test_a_call_that_nothing_can_finish_never_reaches_the_client(path):
    rig = Rig(engine("a"))
    client = await rig.post(chat(stream=True, tools=ANTHROPIC_TOOLS), path)
    sent = await rig.sent()
    sent.send(*(message_events if path == MESSAGES else chat_events)(WITH_CALL)[:-4])
    sent.fail(Fault.BROKEN)
    await rig.settle()
    assert error_of(client)["type"] == ("api_error" if path == MESSAGES else "server_error")
    assert b"Hi" in client.body and b"tool_" not in client.body


@pytest.mark.parametrize("stop_reason", [None, "end_turn"])
async def test_a_message_that_is_aborted_inside_a_call_is_resumed_and_nobody_is_blamed(stop_reason):
    rig = two("sglang")
    client = await rig.post(chat(stream=True, tools=ANTHROPIC_TOOLS), MESSAGES)
    ending = message_event("message_delta", delta={"stop_reason": stop_reason}), message_event("message_stop")
    (await rig.sent()).send(*message_events(WITH_CALL)[:-4], message_event("content_block_stop", index=1), *ending)
    await play(rig, WITH_CALL)
    assert read_message(client.body)[:2] == (WITH_CALL, "tool_use")
    assert [outcome for _, outcome in rig.coordinator.outcomes] == [Outcome.CANCELLED, Outcome.OK]


# Continuations and replays.


@pytest.mark.parametrize(
    "fields",
    [
        {"input_ids": [1]},
        {"include_reasoning": False},
        {"stop_regex": "x"},
        {"session_params": {"id": "s"}},
        {"return_output_ids_in_sglext": True},
        {"regex": "H.*"},
        {"tools": TOOLS, "tool_choice": "required"},
        {"messages": [{"role": "assistant", "content": "So"}]},
    ],
)
async def test_a_request_that_cannot_be_continued_is_replayed_unchanged(fields):
    rig = two("sglang")
    client = await rig.post(chat(stream=True, **fields))
    first = await rig.sent()
    first.send(chunk("Hel"))
    first.fail(Fault.BROKEN)
    second = await rig.sent()
    assert second.body == first.body
    second.finish(chunk("He"), chunk("llo"))
    assert client.text() == "Hello"


@pytest.mark.parametrize(
    "replayed",
    [[chunk("Ha")], [chunk("H"), chunk(finish="stop")], [chunk("Hello")], [chunk(reasoning="So, no")]],
)
async def test_a_replay_that_differs_ends_in_an_error_with_no_blame(replayed):
    rig = two("other")
    client = await rig.post(chat(stream=True))
    first = await rig.sent()
    first.send(chunk(reasoning="So"), chunk("He"))
    first.fail(Fault.BROKEN)
    (await rig.sent()).send(*([] if replayed == [chunk("Hello")] else [chunk(reasoning="So")]), *replayed)
    await rig.settle()
    assert "begins differently" in error_of(client)["message"] and client.text() == "He"
    assert rig.coordinator.outcomes[-1][1] is Outcome.CANCELLED and not rig.running


async def test_a_refused_continuation_is_replayed_and_a_refused_replay_is_no_fault_of_the_client():
    rig = two()
    client = await rig.post(chat(stream=True))
    first = await rig.sent()
    first.send(chunk("Hel"))
    first.fail(Fault.BROKEN)
    continuation = await rig.sent()
    assert continuation.json()["continue_final_message"]
    continuation.reply({"error": {"message": "No."}}, 400)
    replay = await rig.sent()
    assert replay.body == first.body
    replay.reply({"error": {"message": "No."}}, 400)
    assert error_of(client)["type"] == "server_error" and "(No)" in error_of(client)["message"]


async def test_a_message_that_no_chat_can_express_ends_in_an_error_that_clients_retry():
    rig = two()
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "QQ=="}}
    client = await rig.post(chat(stream=True, messages=[{"role": "user", "content": [pdf]}]), MESSAGES)
    sent = await rig.sent()
    sent.send(*message_events(Answer(text="Hello there"))[:3])
    sent.fail(Fault.BROKEN)
    await rig.settle()
    assert error_of(client)["type"] == "api_error"


async def test_a_chat_is_replayed_once_no_engine_is_left_that_could_continue_it():
    rig = Rig(engine("a"))
    client = await rig.post(chat(stream=True, temperature=0))
    first = await rig.sent()
    first.send(chunk("Hel"))
    rig.set_workers(engine("a"), engine("b", "ollama"))
    first.fail(Fault.BROKEN)
    (await rig.sent()).finish(chunk("Hello"))
    assert client.text() == "Hello"


async def test_a_stream_returns_to_its_first_worker_when_the_only_other_fails_after_more_output():
    rig = two()
    client = await rig.post(chat(stream=True))
    workers = []
    for text in "AB":
        sent = await rig.sent()
        workers.append(sent.worker)
        sent.send(chunk(text))
        sent.fail(Fault.BROKEN)
    last = await rig.sent()
    last.finish(chunk("C"))
    assert last.worker == workers[0] != workers[1] and client.text() == "ABC"


async def test_an_overflow_inside_a_passed_through_stream_has_the_words_that_claude_code_needs():
    rig = two("sglang")
    client = await rig.post(chat(stream=True), MESSAGES)
    error = {"type": "invalid_request_error", "message": "The input is longer than the model's context length."}
    start = message_events(Answer())[0]
    (await rig.sent()).send(start, message_event("error", error=error), message_event("message_stop"))
    assert client.status == 400 and json.loads(client.body)["error"]["message"].startswith("prompt is too long")


async def test_reasoning_is_replayed_if_the_template_would_drop_it():
    def drops_reasoning(path, question):
        for message in question.get("messages", ()):
            message["reasoning"] = ""
        return answer_token_route(path, question)

    rig = two()
    rig.workers.answer_token_route = drops_reasoning
    await rig.post(chat(stream=True))
    first = await rig.sent()
    first.send(chunk(reasoning="So"), chunk("He"))
    first.fail(Fault.BROKEN)
    assert (await rig.sent()).body == first.body


async def test_an_answer_is_not_continued_as_reasoning():
    rig = two()
    client = await rig.post(chat(stream=True))
    first = await rig.sent()
    first.send(chunk("He"))
    first.fail(Fault.BROKEN)
    (await rig.sent()).send(chunk(reasoning="llo"))
    assert "for reasoning" in error_of(client)["message"]


@pytest.mark.parametrize(
    ("kind", "fields", "gets_seed"),
    [
        ("vllm", {}, False),
        ("vllm", {"response_format": {"type": "text"}}, False),
        ("vllm", {"response_format": {"type": "json_object"}}, True),
        ("vllm", {"response_format": {"type": "json_object"}, "temperature": 0}, False),
        ("vllm", {"tools": TOOLS, "tool_choice": "auto"}, False),
        ("vllm", {"tools": TOOLS, "tool_choice": "required"}, True),
        ("vllm", {"tools": TOOLS, "messages": [{"role": "user", "content": [IMAGE]}]}, True),
        ("vllm", {"include_reasoning": False}, True),
        ("trtllm", {}, True),
        ("trtllm", {"n": 2}, False),
        ("trtllm", {"stream": False}, False),
        ("other", {"response_format": {"type": "json_object"}}, False),
    ],
)
async def test_only_a_sampled_stream_that_may_need_a_replay_gets_a_seed(kind, fields, gets_seed):
    rig = two(kind)
    for _ in range(2):
        await rig.post(chat(**{"stream": True, **fields}))
    assert len({sent.json().get("seed") for sent in rig.running} - {None}) == 2 * gets_seed


async def test_a_clients_own_seed_is_kept():
    rig = two("trtllm")
    await rig.post(chat(stream=True, seed=0))
    assert (await rig.sent()).json()["seed"] == 0


# Messages on a worker that lacks them.


async def test_a_worker_is_asked_for_a_missing_route_once_until_the_topology_changes():
    worker = engine("a", "other")
    rig = Rig(worker)
    paths = []
    for turn in range(3):
        client = await rig.post(chat(max_tokens=9), MESSAGES)
        while rig.running:
            sent = await rig.sent()
            paths.append(sent.path.rpartition("/")[2])
            sent.reply(*(({}, 404) if sent.path == MESSAGES else (completion(),)))
            await rig.settle()
        assert client.json()["content"] == [{"type": "text", "text": "Hi"}]
        if turn == 1:
            rig.set_workers(worker)
    assert paths == ["messages", "completions", "completions", "messages", "completions"]


async def test_a_translated_requests_errors_have_anthropics_shape():
    rig = Rig(engine("a", "other"))
    client = await rig.post(chat(stream=True), MESSAGES)
    (await rig.sent()).reply({}, 404)
    (await rig.sent()).send(b'data: {"error": {"message": "too hot", "code": 400}}\n\n')
    assert (client.status, client.json()["type"], client.json()["error"]["message"]) == (400, "error", "too hot")


async def test_tokens_are_counted_by_a_chat_of_one_token():
    rig = Rig(engine("a", "other"))
    client = await rig.post(chat(), MESSAGES + "/count_tokens")
    (await rig.sent()).reply({}, 404)
    sent = await rig.sent()
    assert sent.json()["max_tokens"] == 1
    sent.reply(completion())
    assert client.json() == {"input_tokens": 5}


# Long waits.


@pytest.mark.parametrize("fields", [{"tools": TOOLS}, {"include_reasoning": False}])
@pytest.mark.parametrize("first_events", [[], [chunk("Hi")]])
async def test_a_healthy_engine_may_be_silent_while_it_writes_a_call_or_thinks(fields, first_events):
    rig = two()
    client = await rig.post(chat(stream=True, **fields))
    sent = await rig.sent()
    sent.send(*first_events)
    await rig.advance(1790, step=10)
    assert rig.running == [sent] and client.body.count(b": keep-alive") >= 1790 // 20
    await rig.advance(20, step=10)
    assert sent not in rig.running


@pytest.mark.parametrize("has_left", [False, True])
async def test_an_engine_that_is_unhealthy_or_has_left_gets_only_the_usual_silence(has_left):
    rig = two()
    await rig.post(chat(stream=True, tools=TOOLS))
    sent = await rig.sent()
    sent.send(chunk("Hi"))
    others = [engine(name) for name in "ab" if name != sent.worker]
    rig.set_workers(*others, *([] if has_left else [engine(sent.worker, state="unhealthy")]))
    await rig.advance(70, step=5)
    assert sent not in rig.running


async def test_a_client_gets_pings_while_a_call_is_held_back():
    rig = two()
    client = await rig.post(chat(stream=True, tools=ANTHROPIC_TOOLS), MESSAGES)
    sent = await rig.sent()
    answer = Answer(calls=(("a", {"text": "x" * 40}),))
    events = message_events(answer)
    for event in events:
        sent.send(event)
        await rig.advance(5, step=5)
    assert client.body.count(b"event: ping") >= len(events) // 3 - 1
    assert read_message(client.body)[0] == answer


async def test_a_stream_with_no_head_gets_keep_alives_and_is_still_retried():
    rig = two()
    client = await rig.post(chat(stream=True))
    await rig.advance(31, step=1)
    assert (client.status, client.body) == (200, b": keep-alive\n\n" * 2)
    (await rig.sent()).fail(Fault.BROKEN)
    (await rig.sent()).reply({"error": {"message": "too long"}}, 400)
    assert error_of(client)["message"] == "too long"


@pytest.mark.parametrize(("queue_timeout", "status"), [(60, 429), (120, 200)])
async def test_only_a_queue_with_a_long_limit_gives_up_its_status_for_keep_alives(queue_timeout, status):
    rig = Rig(engine("a", max_in_flight=1), limits=Limits(queue_timeout=queue_timeout))
    await rig.post(chat())
    client = await rig.post(chat(stream=True))
    await rig.advance(16, step=1)
    assert bool(client.body) == (status == 200)
    await rig.advance(queue_timeout - 14, step=1)
    refusal = error_of(client) if status == 200 else json.loads(client.body)["error"]
    assert (client.status, refusal["code"]) == (status, "queue_timeout")


async def test_a_reply_that_does_not_stream_gets_no_keep_alive():
    rig = Rig(generator("g"), timeouts=Timeouts(heartbeat=1))
    client = await rig.post(chat())
    await rig.advance(100, step=10)
    assert client.status is None
