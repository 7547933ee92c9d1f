"""Splitting and merging give the reply that one engine would, however the parts' bytes arrive."""

import json
import random

import pytest

from frontends.api.completions import COMPLETIONS
from frontends.disagg.dialects.trtllm import signature
from frontends.disagg.merge import Merge
from frontends.disagg.split import split
from frontends.http import json_body
from frontends.memory.budget import unlimited_claim
from tests.support.disagg_fleet import events_of
from tests.support.standins.model import Completion

PATH = "/v1/completions"


class Client:
    def __init__(self):
        self.body, self.calls = b"", []

    def on_head(self, status, headers, events, length):
        self.calls.append(status)

    def on_body(self, data):
        self.body += data

    def on_end(self):
        self.calls.append("end")

    def on_failure(self, failure):
        self.calls.append(failure.message)


def merged(body, draw, spoil=lambda index, reply: reply):
    parts, client = split(COMPLETIONS, json_body.fields_of(json.dumps(body).encode()), draw.random() < 0.5), Client()
    merge, pending = Merge(parts, client, unlimited_claim()), []
    for index, (part, branch) in enumerate(zip(parts, merge.branches, strict=True)):
        completion, end = (
            Completion(PATH, json.loads(json_body.encode(part.fields)), index),
            draw.choice(["\n", "\r\n"]),
        )
        events = [*map(json.dumps, completion.events()), "[DONE]"]
        stream = "".join(f": ping{end}{end}data: {event}{end}{end}" for event in events)
        pending.append(
            (branch, bytearray(spoil(index, stream if body["stream"] else json.dumps(completion.whole())).encode()))
        )
        branch.on_head(200, b"", body["stream"], None)
    while pending and not merge.closed:
        branch, rest = entry = draw.choice(pending)
        size = draw.randint(1, 200)
        branch.on_body(bytes(rest[:size]))
        del rest[:size]
        if not rest:
            pending.remove(entry)
            branch.on_end()
    return client


@pytest.mark.parametrize("seed", range(40))
def test_the_merged_reply_equals_the_whole(seed):
    draw = random.Random(seed)
    body = {"prompt": ["é" * draw.randint(1, 9) for _ in range(draw.randint(1, 3))], "n": draw.randint(2, 4), "seed": 5}
    body |= {"max_tokens": draw.randint(1, 4), "stream": seed % 2 == 0, "stream_options": {"include_usage": True}}
    client, whole = merged(body, draw), Completion(PATH, body, 0)
    assert client.calls == [200, "end"]
    if not body["stream"]:
        assert json.loads(client.body) == whole.whole()
        return
    *events, last = events_of(client.body.decode())
    *wanted, usage = whole.events()
    choices = [sorted((e["choices"][0] for e in each), key=lambda choice: choice["index"]) for each in (events, wanted)]
    assert (choices[0], last["usage"]) == (choices[1], usage["usage"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_part_that_ends_early_fails_the_whole(stream):
    body = {"prompt": "a", "n": 2, "max_tokens": 4, "stream": stream}
    client = merged(body, random.Random(0), lambda index, reply: reply[: len(reply) // 2] if index else reply)
    assert client.calls[-1] == ("its stream ended early" if stream else "its reply is not a completion")
    assert b"[DONE]" not in client.body


def test_the_trtllm_signature_matches_a_known_value():
    wanted = b"sha256=5b42cd0da309313a312312acb0c76466051df2a8d6748d8cea2c540475f4d596"
    assert signature("k", {"encoded_opaque_state": "AAEC", "first_gen_tokens": [1]}) == wanted
    assert signature("k", {"encoded_opaque_state": None}) is None
