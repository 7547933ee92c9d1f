"""Cache events from real vLLM and SGLang, which the fleet finds and follows with only a tokenizer configured."""

import uuid
from random import Random

import pytest

from tests.support.agent_traffic import APIS, Agent, Session, Turn, prose
from tests.support.engine_controls import ADMIN_HEADERS
from tests.support.fleet import Fleet, wait_until
from tests.support.real_engines import MODEL, REPLY_SECONDS
from tests.support.real_requests import answer

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

CHAT = APIS["chat"].path
MESSAGES = APIS["messages"].path
FLUSH_ROUTES = {"vllm": "/reset_prefix_cache", "sglang": "/flush_cache"}
BLOCK_TOKENS = 32  # vLLM's; SGLang's keys have 16


def new_chat(**fields):
    """About 120 tokens that no cache holds."""
    text = f"{uuid.uuid4()}: " + "The quick brown fox jumps over the lazy dog. " * 6
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], "max_tokens": 1, **fields}


def agent_request(api, seed):
    random = Random(seed)
    session = Session(Agent(random, tool_bytes=40, system_bytes=40, tools=2), random, result_bytes=40)
    # The last turn fills a block, so that a wrong token in any other turn would show.
    session.turns = [
        Turn(None, "Which?", "This."),
        Turn("call_1", "é.txt", "Yes."),
        Turn("call_2", "b", prose(random, 160)),
    ]
    return APIS[api].body(session, MODEL) | {APIS[api].limit_field: 1}


def requests_of_each_shape():
    parts = new_chat()
    text = parts["messages"][0]["content"]
    parts["messages"][0]["content"] = [{"type": "text", "text": text[:60]}, {"type": "text", "text": text[60:]}]
    unusual_tools = agent_request("chat", 2) | {"tool_choice": "none"}
    reordered = agent_request("chat", 3)
    reordered["tools"][1]["function"] = {"parameters": {"type": "object"}, "name": "bare"}
    claude_code = agent_request("messages", 4)
    claude_code["messages"][5]["content"][0]["content"] = [{"type": "text", "text": text} for text in ("One.", "Two.")]
    return {
        "text parts": (CHAT, parts),
        "tools in another order": (CHAT, reordered),
        "tools that may not be called": (CHAT, unusual_tools),
        "plain Messages": (MESSAGES, new_chat()),
        "Messages from an agent": (MESSAGES, claude_code),
    }


def prompt_tokens(usage):
    names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return sum(usage.get(name) or 0 for name in names)


def flush(engine):
    route = FLUSH_ROUTES[engine.name]
    wait_until(lambda: engine.http.post(route, headers=ADMIN_HEADERS).status_code == 200, "the engine to be idle")
    answer(engine.http, CHAT, new_chat(messages=[{"role": "user", "content": "Hi"}]))  # Events go with a step.


def test_token_keys_match_what_the_engine_stores_and_drops(tmp_path, engine):
    flush(engine)  # With a full cache, new blocks would not add to the index's size.
    before_the_fleet = new_chat()
    answer(engine.http, CHAT, before_the_fleet)
    config = {"tokenizers": {MODEL: str(engine.tokenizer_path)}}
    with Fleet(tmp_path, "--upstream", engine.url, config=config) as fleet:

        def entries():
            return fleet.status()["workers"][0]["index_entries"]

        def uncached(path, body):
            """How many of the prompt's tokens the router did not expect in the cache."""
            reply = fleet.http.post(path, json=body, timeout=REPLY_SECONDS)
            assert reply.status_code == 200, reply.text
            (selection,) = fleet.admin.get(f"/explain/{reply.headers['x-fleet-request-id']}").json()["selections"]
            assert selection["prompt_tokens"] == prompt_tokens(reply.json()["usage"]), body
            return round(selection["prompt_tokens"] * (1 - selection["candidates"][0]["cached_share"]))

        def cache_beside_the_fleet(path, body):
            known = entries()
            answer(engine.http, path, body)
            wait_until(lambda: entries() >= known + 2, "the prompt's events")

        def is_keyed_by_tokens():
            reply = fleet.http.post(CHAT, json=new_chat(messages=[{"role": "user", "content": "Hi"}]))
            (selection,) = fleet.admin.get(f"/explain/{reply.headers['x-fleet-request-id']}").json()["selections"]
            return selection["prompt_tokens"] == prompt_tokens(reply.json()["usage"])

        wait_until(lambda: entries() >= 3 and is_keyed_by_tokens(), "the replay of the engine's history")
        assert uncached(CHAT, before_the_fleet) < BLOCK_TOKENS

        for shape, (path, body) in requests_of_each_shape().items():
            cache_beside_the_fleet(path, body)
            assert uncached(path, body) < BLOCK_TOKENS, shape

        salted = new_chat(cache_salt="tenant")
        cache_beside_the_fleet(CHAT, salted)
        assert uncached(CHAT, salted) < BLOCK_TOKENS
        assert uncached(CHAT, salted | {"cache_salt": "another"}) > 3 * BLOCK_TOKENS

        # New prompts are what would raise a false warning.
        assert uncached(APIS["responses"].path, agent_request("responses", 5)) > 3 * BLOCK_TOKENS
        for _ in range(4):
            assert uncached(MESSAGES, new_chat()) > 2 * BLOCK_TOKENS
        assert "mismatch" not in fleet.log()

        flush(engine)
        wait_until(lambda: entries() < 4, "the flush")
        assert uncached(CHAT, before_the_fleet) > 2 * BLOCK_TOKENS
        assert fleet.status()["warnings"] == []
