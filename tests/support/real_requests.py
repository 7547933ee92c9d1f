"""Requests whose answers the small model is sure of, and streams that a test can interrupt."""

import json
import re

import pytest

from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS, Stream
from tests.support.real_engines import MODEL, REPLY_SECONDS

MESSAGES = "/v1/messages"
GENERATE = "/generate"
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_TEXT_FIELD = re.compile(r'"(?:text|content)": ?"[^"]')
_PROMPT = "1, 2, 3, 4,"
_QUESTION = "Write the numbers from 1 to 30, separated by commas."


def counting(path, tokens, **fields):
    """A greedy request that makes the model count, which it does for well over a hundred tokens."""
    if path == GENERATE:
        return {"text": _PROMPT, "sampling_params": {"max_new_tokens": tokens, "temperature": 0}, **fields}
    prompt = {"prompt": _PROMPT} if path == COMPLETIONS else {"messages": [{"role": "user", "content": _QUESTION}]}
    return {"model": MODEL, **prompt, "max_tokens": tokens, "temperature": 0, **fields}


def counted(tokens):
    """The right answer to `counting(COMPLETIONS, tokens)`. Each digit, comma and space is a token."""
    return "".join(f" {number}," for number in range(5, 5 + tokens))[:tokens]


def answer(client, path, body):
    """The JSON of a reply that must succeed."""
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def text_of(document):
    if "choices" in document:
        choice = document["choices"][0]
        return choice["message"]["content"] if "message" in choice else choice["text"]
    return document["content"][0]["text"] if "content" in document else document["text"]


def finish_reasons(events):
    """Every reason that a stream gives for its end, in any of the APIs."""
    reasons = []
    for event in events:
        reasons += [choice["finish_reason"] for choice in event.get("choices", ()) if choice.get("finish_reason")]
        if event.get("type") == "message_delta":
            reasons.append(event["delta"]["stop_reason"])
        if reason := event.get("meta_info", {}).get("finish_reason"):
            reasons.append(reason["type"])
    return reasons


class OpenStream:
    """A stream that has delivered its first events. `finish` reads the rest."""

    def __init__(self, client, path, body, events=4):
        asked = STREAM if path in (CHAT, COMPLETIONS) else {"stream": True}
        self.path = path
        self.reply = client.send(client.build_request("POST", path, json={**body, **asked}), stream=True)
        assert self.reply.status_code == 200, self.reply.read()
        self.worker = self.reply.headers.get("x-fleet-worker")
        self._chunks = self.reply.iter_bytes()
        self._raw = b""
        while self._raw.count(b"data: ") < events:
            chunk = next(self._chunks, None)
            assert chunk is not None, f"the stream ended early: {self._raw}"
            self._raw += chunk

    def finish(self):
        return Stream(self._raw + b"".join(self._chunks))

    def close(self):
        self.reply.close()


def documents_of(reply):
    """A stream's events, or a list of the one JSON document."""
    if reply.headers["content-type"].startswith("text/event-stream"):
        return Stream(reply.content).events
    return [json.loads(reply.content)]


def post_unmerged(client, path, body):
    """A reply whose stream, if it is one, has an event for each token.

    An engine puts several tokens in one event when its HTTP server falls behind, so the request may be repeated.
    """

    def attempt():
        reply = client.post(path, json=body)
        if not reply.headers["content-type"].startswith("text/event-stream"):
            return reply
        tokens = body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        return reply if len(_TEXT_FIELD.findall(reply.text)) >= tokens else None

    return wait_until(attempt, "a stream with an event for each token", REPLY_SECONDS)


# What differs between two replies to one request: ids, times, and how much of the prompt was cached.
_VARYING = {"id", "created", "prompt_tokens_details", "cached_tokens", "cached_tokens_details", "e2e_latency"}
_VARYING |= {"cache_read_input_tokens", "cache_creation_input_tokens", "response_sent_to_client_ts"}
_VARYING |= {"system_fingerprint"}  # vLLM moves it to the usage event, which Fleet asks for and removes.


def _comparable(value, number):
    if isinstance(value, dict):
        return {name: _comparable(item, number) for name, item in value.items() if name not in _VARYING}
    if isinstance(value, list):
        return [_comparable(item, number) for item in value]
    return number(value) if isinstance(value, float) else value


def assert_same_reply(relayed, direct):
    assert relayed.status_code == direct.status_code, relayed.text
    assert relayed.headers["content-type"] == direct.headers["content-type"]
    assert documents_of(relayed)
    # Floats differ a little with the batch and the cache.
    expected = _comparable(documents_of(direct), lambda value: pytest.approx(value, abs=1e-3))
    assert _comparable(documents_of(relayed), float) == expected
