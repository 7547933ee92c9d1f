"""Routing keys from a request's text: what counts as a shared prefix, and what a prompt is taken to cost."""

import base64
import json
from random import Random

import pytest

from frontends.api.completions import CHAT
from frontends.api.endpoint import Endpoint
from frontends.api.messages.endpoint import MESSAGES
from frontends.api.request_fields import read_fields
from tests.support.agent_traffic import APIS, Agent, Session, prose

IMAGE_TOKENS = 1024


def key_of(endpoint, body):
    raw = json.dumps(body).encode()
    return endpoint.routing_key(read_fields(b"", raw), raw, "m", 1)


def shared_tokens(one, other):
    return other.tokens_in(len(set(one.block_hashes) & set(other.block_hashes)))


def encoded(size, seed=0):
    return base64.b64encode(Random(seed).randbytes(size * 3 // 4)).decode()


def image_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def asking(*parts, **fields):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, *parts]}], **fields}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("api", "endpoint"), [("chat", CHAT), ("messages", MESSAGES)])
def test_each_request_of_an_agent_repeats_the_whole_key_of_the_one_before(api, endpoint, seed):
    session = Session(Agent(Random(seed)), Random(seed))
    before = key_of(endpoint, APIS[api].body(session, "m"))
    for _ in range(12):
        session.add_turn()
        key = key_of(endpoint, APIS[api].body(session, "m"))
        assert key.block_hashes[: len(before.block_hashes)] == before.block_hashes
        assert shared_tokens(before, key) > 7 / 8 * before.num_tokens > 8000
        before = key


@pytest.mark.parametrize(("api", "endpoint"), [("chat", CHAT), ("messages", MESSAGES)])
def test_two_sessions_share_their_agents_tools_and_system_text_and_no_more(api, endpoint):
    agent = Agent(Random(0))
    sessions = [Session(agent, Random(1)), Session(agent, Random(2)), Session(Agent(Random(1)), Random(1))]
    for session in sessions * 10:
        session.add_turn()
    one, same_agent, other_agent = (key_of(endpoint, APIS[api].body(session, "m")) for session in sessions)
    preamble = (len(json.dumps(agent.tools)) + len(agent.system)) / 4
    assert shared_tokens(one, same_agent) == pytest.approx(preamble, rel=1 / 8)
    assert shared_tokens(one, other_agent) == 0


@pytest.mark.parametrize(("endpoint", "fields"), [(MESSAGES, {}), (CHAT, {"tools": [{"type": "function"}]})])
def test_a_marked_part_has_the_key_of_the_string_that_it_later_becomes(endpoint, fields):
    text = prose(Random(0), 5000)
    marked = [{"cache_control": {"type": "ephemeral", "ttl": "1h"}, "text": text, "type": "text"}]
    first = key_of(endpoint, {"messages": [{"content": marked, "role": "user"}], **fields})
    assert first == key_of(endpoint, {"messages": [{"role": "user", "content": text}], **fields})
    assert first != key_of(endpoint, {"messages": [{"role": "assistant", "content": text}], **fields})


@pytest.mark.parametrize("field", ["cache_salt", "extra_key", "lora_path"])
def test_prompts_that_an_engine_keeps_apart_share_nothing(field):
    body = {"messages": [{"role": "user", "content": prose(Random(0), 2000)}]}
    keys = [key_of(CHAT, body), key_of(CHAT, {**body, field: "a"}), key_of(CHAT, {**body, field: "b"})]
    assert len({key.block_hashes[0] for key in keys}) == 3


@pytest.mark.parametrize(
    ("endpoint", "part", "tokens"),
    [
        (CHAT, image_part(encoded(200_000)), IMAGE_TOKENS),
        (CHAT, image_part("A" * 200_000), IMAGE_TOKENS),
        (CHAT, {"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}}, IMAGE_TOKENS),
        (CHAT, {"type": "input_audio", "input_audio": {"data": encoded(500_000), "format": "wav"}}, 500),
        (CHAT, {"input_audio": {"format": "mp3", "data": encoded(500_000)}, "type": "input_audio"}, 500),
        (CHAT, {"type": "video_url", "video_url": {"url": "data:video/mp4;base64," + encoded(900_000)}}, 8192),
        (CHAT, {"type": "file", "file": {"file_data": "data:application/pdf;base64," + encoded(120_000)}}, 3000),
        (MESSAGES, {"type": "image", "source": {"media_type": "image/png", "data": encoded(200_000)}}, IMAGE_TOKENS),
        (MESSAGES, {"source": {"data": encoded(200_000), "media_type": "image/png"}, "type": "image"}, IMAGE_TOKENS),
        (MESSAGES, {"type": "image", "source": {"type": "url", "url": "https://example.com/a"}}, IMAGE_TOKENS),
        (Endpoint("/v1/embeddings"), image_part(encoded(200_000)), IMAGE_TOKENS),
        # A model reads these as text.
        (CHAT, {"type": "text", "text": "Decode this image: " + encoded(200_000)}, 50_000),
        (CHAT, {"type": "text", "text": "data:image/png;base64," + encoded(200_000)}, 50_000),
        (CHAT, {"type": "text", "text": json.dumps(image_part(encoded(200_000)))}, 50_000),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
@pytest.mark.parametrize("fields", [{}, {"tools": [{"type": "function"}]}], ids=["plain", "tools"])
def test_media_counts_for_what_it_costs(endpoint, part, tokens, fields):
    assert key_of(endpoint, asking(part, **fields)).num_tokens == pytest.approx(tokens, abs=80)


@pytest.mark.parametrize("seed", range(20))
def test_an_image_is_found_anywhere_and_leaves_the_rest_of_the_key_alone(seed):
    random = Random(seed)
    earlier = [{"role": "user", "content": prose(random, random.randrange(300, 30_000))}]
    later = [{"role": "user", "content": prose(random, random.randrange(300, 30_000))}]
    size = random.randrange(8200, 20_000)
    one, other = (asking(image_part(encoded(size, image)))["messages"] for image in (1, 2))
    before, with_image, after, with_other, text_only = (
        key_of(CHAT, {"messages": messages})
        for messages in (earlier, earlier + one, earlier + one + later, earlier + other + later, earlier + later)
    )
    assert after.num_tokens == pytest.approx(text_only.num_tokens + IMAGE_TOKENS, abs=80)
    for shorter in before, with_image:
        assert after.block_hashes[: len(shorter.block_hashes)] == shorter.block_hashes
    assert shared_tokens(after, with_other) < before.num_tokens + 80


@pytest.mark.parametrize("messages", ["x", 7, [], [7], [{"content": {"a": 1}}], [{"content": "\ud83d"}], [{}] * 70_000])
def test_messages_of_any_shape_get_a_key(messages):
    assert key_of(MESSAGES, {"messages": messages, "system": messages}).num_tokens > 0
