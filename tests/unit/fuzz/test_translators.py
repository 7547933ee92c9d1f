"""Messages and Responses, to chat and back: a clear error, or a translation that says the same."""

import json

import msgspec
import pytest

from frontends.api.errors import ApiError
from frontends.api.messages.reply import MessageFilter
from frontends.api.messages.request import to_chat
from frontends.api.translation import read_completion, read_completions
from frontends.responses.builder import Ending, ResponseBuilder
from frontends.responses.items import read_input
from frontends.responses.request import chat_request, new_response, read_request
from tests.support.fuzzing import bad_json, fuzz
from tests.support.scripted_answers import documents
from tests.unit.fuzz import samples


def assert_is_clear(error, statuses):
    reply = error.reply()
    assert reply.status in statuses
    assert json.loads(reply.body)["error"]["message"]


def assert_is_a_chat(chat):
    """The shape that engines' own validation and chat templates demand."""
    for message in chat["messages"]:
        assert message["role"] in ("system", "user", "assistant", "tool")
        content = message["content"]
        for part in content if isinstance(content, list) else [{"type": "text", "text": content or ""}]:
            assert isinstance(part["text"] if part["type"] == "text" else part["image_url"]["url"], str)
        for call in message.get("tool_calls", ()):
            assert isinstance(call["id"], str)
            assert isinstance(call["function"]["name"], str)
            assert isinstance(call["function"]["arguments"], str)
    for tool in chat.get("tools", ()):
        assert isinstance(tool["function"]["name"], str)


def responses_to_chat(body):
    request, options = read_request(body)
    items = read_input(request.input or [], "resp_1")
    items = [item for item in items if item["type"] != "item_reference"]
    chat, toolbox = chat_request(request, options, items)
    response = new_response(request, "resp_1", "m", 0)
    return chat, response, toolbox


@fuzz
def test_a_damaged_messages_request_is_refused_or_becomes_a_chat(rng):
    try:
        chat = to_chat(bad_json(rng, samples.MESSAGES))
    except ApiError as error:
        assert_is_clear(error, (400,))
    else:
        assert_is_a_chat(chat)


@fuzz
def test_a_damaged_responses_request_is_refused_or_becomes_a_chat(rng):
    try:
        chat, response, _ = responses_to_chat(bad_json(rng, samples.RESPONSES))
    except ApiError as error:
        assert_is_clear(error, (400,))
    else:
        assert_is_a_chat(chat)
        msgspec.json.encode([chat, response])


def damaged_chunks(rng):
    payloads = list(map(msgspec.json.encode, samples.CHAT_CHUNKS))
    place = rng.randrange(len(payloads))
    payloads[place] = bad_json(rng, samples.CHAT_CHUNKS[place])
    return [b"data: %b\n\n" % payload for payload in payloads]


def text_of(events):
    chunks = [chunk for event in events for chunk in read_completions(event)]
    deltas = [choice.delta for chunk in chunks for choice in (chunk.choices or ())[:1] if choice.delta]
    return "".join(delta.content or "" for delta in deltas)


@fuzz
def test_a_damaged_chat_stream_fails_or_becomes_one_whole_message(rng):
    events = damaged_chunks(rng)
    translator = MessageFilter(1, "m", None)
    try:
        translated = b"".join(map(translator.events, events)) + translator.end()
    except ApiError as error:
        assert_is_clear(error, range(400, 600))
        return
    first, *middle, _, last = documents(translated)
    assert (first["type"], last["type"]) == ("message_start", "message_stop")
    opened = [event["index"] for event in middle if event["type"] == "content_block_start"]
    closed = [event["index"] for event in middle if event["type"] == "content_block_stop"]
    assert opened == closed == list(range(len(opened)))
    deltas = [event["delta"] for event in middle if event["type"] == "content_block_delta"]
    assert "".join(delta.get("text", "") for delta in deltas) == text_of(events)
    for delta in deltas:
        assert_is_strict_json(delta.get("partial_json", "{}"))


def assert_is_strict_json(text):
    """Clients in JavaScript and Rust read no NaN."""
    json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@fuzz
def test_a_damaged_chat_reply_fails_or_becomes_a_message(rng):
    try:
        message = MessageFilter(1, "m", None).reply(bad_json(rng, samples.CHAT_REPLY))
    except ApiError as error:
        assert_is_clear(error, range(400, 600))
    else:
        assert_is_strict_json(message)


@pytest.mark.parametrize("streamed", [True, False])
@fuzz
def test_a_damaged_chat_fails_or_becomes_a_response_that_its_events_add_up_to(streamed, rng):
    _, response, toolbox = responses_to_chat(msgspec.json.encode(samples.RESPONSES))
    builder = ResponseBuilder(response, toolbox.tools, streaming=True)
    try:
        if streamed:
            for event in damaged_chunks(rng):
                for chunk in read_completions(event):
                    builder.feed(chunk)
        else:
            builder.feed(read_completion(bad_json(rng, samples.CHAT_REPLY)))
        builder.announce(Ending.of(builder.complete(0)))
    except ApiError as error:
        assert_is_clear(error, range(400, 600))
        msgspec.json.encode(builder.interrupt())
        return
    events = documents(builder.take_events())
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    parts = [part for item in output if item["type"] == "message" for part in item["content"]]
    deltas = [event["delta"] for event in events if event["type"] == "response.output_text.delta"]
    assert "".join(deltas) == "".join(part.get("text", "") for part in parts)
