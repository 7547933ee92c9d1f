"""Cache events from real vLLM and SGLang, which the fleet finds and follows with only a tokenizer configured."""

import uuid

import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.real_engines import MODEL, REPLY_SECONDS, model_path

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

CHAT = "/v1/chat/completions"
FLUSH_ROUTES = {"vllm": "/reset_prefix_cache", "sglang": "/flush_cache"}


def new_chat():
    """About 150 tokens that no cache holds."""
    text = f"{uuid.uuid4()}: " + "The quick brown fox jumps over the lazy dog. " * 9
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], "max_tokens": 1}


def test_the_index_follows_what_the_engine_stores_and_drops(tmp_path, engine):
    before_the_fleet, beside_the_fleet = new_chat(), new_chat()
    engine.post(CHAT, before_the_fleet)
    with Fleet(tmp_path, "--upstream", engine.url, config={"tokenizers": {MODEL: model_path()}}) as fleet:

        def entries():
            return fleet.status()["workers"][0]["index_entries"]

        def shares(body):
            """The share of the prompt that the router expected in the cache, and the share that the engine found."""
            reply = fleet.http.post(CHAT, json=body, timeout=REPLY_SECONDS)
            assert reply.status_code == 200, reply.text
            explanation = fleet.admin.get(f"/explain/{reply.headers['x-fleet-request-id']}").json()
            usage = reply.json()["usage"]
            assert explanation["selections"][0]["prompt_tokens"] == usage["prompt_tokens"]
            found = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) / usage["prompt_tokens"]
            return explanation["selections"][0]["candidates"][0]["cached_share"], found

        wait_until(entries, "the replay of the engine's history")
        known = entries()
        engine.post(CHAT, beside_the_fleet)
        wait_until(lambda: entries() >= known + 7, "live events")
        for body in before_the_fleet, beside_the_fleet:
            expected, found = shares(body)
            assert expected > 0.85
            assert found == pytest.approx(expected, abs=0.12)  # A key's blocks are 16 tokens.

        salted = {**new_chat(), "cache_salt": "tenant"}
        known = entries()
        engine.post(CHAT, salted)
        wait_until(lambda: entries() >= known + 7, "the salted prompt's events")
        assert shares(salted)[0] > 0.85
        assert shares({**salted, "cache_salt": "another"}) == (0, 0)

        wait_until(lambda: engine.http.post(FLUSH_ROUTES[engine.name]).status_code == 200, "the engine to be idle")
        engine.post(CHAT, {**new_chat(), "messages": [{"role": "user", "content": "Hi"}]})  # Events go with a step.
        wait_until(lambda: entries() < 7, "the flush")
        assert max(shares(beside_the_fleet)) < 0.25  # The template's own system prompt is cached again.
        assert fleet.status()["warnings"] == []
