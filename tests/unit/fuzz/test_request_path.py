"""Damaged requests and replies through the real proxy: each request ends, and gives its reservation back."""

import asyncio
import logging

import msgspec
import pytest
from msgspec.structs import replace

from frontends.api.errors import ApiError
from frontends.proxy.request import Fault, ProxyRequest
from frontends.upstream.kv_fields import strip_kv_fields
from tests.support.fuzzing import UNREADABLE, bad_json, damaged, fuzz, mutated, odd_value, pieces, read_json
from tests.support.proxy_rig import Client, Rig, engine
from tests.unit.fuzz import samples

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
REQUESTS = [
    (CHAT, samples.CHAT | samples.ENGINE_FIELDS),
    (CHAT, samples.PLAIN_CHAT),
    (CHAT, samples.PLAIN_CHAT | {"tools": samples.CHAT["tools"]}),
    (COMPLETIONS, samples.COMPLETION),
    (COMPLETIONS, {"model": "m", "stream": True, "prompt": "Hello", "max_tokens": 40}),
    (MESSAGES, samples.MESSAGES),
    ("/v1/messages/count_tokens", samples.MESSAGES | {"stream": False}),
    ("/generate", samples.GENERATE),
]
STREAMS = {
    CHAT: samples.CHAT_CHUNKS,
    COMPLETIONS: samples.COMPLETION_CHUNKS,
    MESSAGES: samples.MESSAGE_EVENTS,
    "/generate": samples.GENERATE_CHUNKS,
}
TOKEN_ANSWER = {"tokens": [1, 2, 3], "count": 3, "prompt": "It is", "content": "It is"}
KINDS = ("vllm", "sglang", "trtllm", "llamacpp", "other")
# What a prefill worker of any dialect answers.
PREFILLED = {
    **samples.CHAT_REPLY,
    "choices": [
        {
            "index": 0,
            "text": "It",
            "message": {"content": "It"},
            "finish_reason": "length",
            "disaggregated_params": {"request_type": "context_only", "ctx_request_id": 1, "first_gen_tokens": [1]},
        }
    ],
    "prompt_token_ids": [1, 2],
    "kv_transfer_params": {"do_remote_prefill": True, "remote_engine_id": "e", "remote_block_ids": [1]},
}


class FailOnTraceback(logging.Handler):
    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if record.exc_info:
            self.errors.append(record.exc_info[1])


def run(scenario):
    """The proxy logs a bug and answers 500, so a logged exception counts as raised."""
    handler = FailOnTraceback()
    logging.root.addHandler(handler)
    try:
        asyncio.run(scenario)
    finally:
        logging.root.removeHandler(handler)
    if handler.errors:
        raise handler.errors[0]


def plain_rig(rng):
    kind = rng.choice(KINDS)
    return Rig(*(engine(name, kind) for name in "abc"))


def prefill_decode_rig(rng):
    kind = rng.choice(KINDS[:3])
    workers = [engine(role + name, kind, role=role) for role in ("context", "generation") for name in "ab"]
    return Rig(*(replace(worker, facts=replace(worker.facts, bootstrap_port=1)) for worker in workers))


def start(rig, path, body):
    endpoint = rig.endpoints[path.encode()]
    client = Client()
    request = ProxyRequest(rig.next_id(), endpoint, path, b"POST", endpoint.path, b"", b"", body)
    client.exchange = rig.proxy.open(request, client)
    client.exchange.begin()
    return client


def stream_of(path, payloads):
    if path == MESSAGES:
        return [b"event: any\ndata: %b\n\n" % payload for payload in payloads]
    return [b"data: %b\n\n" % payload for payload in (*payloads, b"[DONE]")]


def answer_whole(sent, body, status=200):
    sent.head(status, events=False, length=len(body))
    sent.send(body)
    sent.end()


def valid_reply(sent):
    if sent.worker.startswith("context"):
        return PREFILLED
    return samples.MESSAGE_REPLY if sent.path == MESSAGES else samples.CHAT_REPLY


def answer_badly(rng, sent):
    if rng.random() < 0.2:
        answer_whole(sent, bad_json(rng, rng.choice(samples.ERRORS)), rng.choice((200, 400, 404, 422, 500, 503)))
    elif sent.stream:
        documents = list(STREAMS.get(sent.path, samples.CHAT_CHUNKS))
        payloads = list(map(msgspec.json.encode, documents))
        place = rng.randrange(len(documents))
        payloads[place] = bad_json(rng, rng.choice([documents[place]] * 20 + samples.ERRORS))
        events = stream_of(sent.path, payloads)
        events[place] = damaged(rng, events[place]) if rng.random() < 0.1 else events[place]
        send_stream(rng, sent, events)
    else:
        answer_whole(sent, bad_json(rng, valid_reply(sent)))


def answer_well(rng, sent):
    if sent.stream:
        send_stream(
            rng, sent, stream_of(sent.path, map(msgspec.json.encode, STREAMS.get(sent.path, samples.CHAT_CHUNKS)))
        )
    else:
        answer_whole(sent, msgspec.json.encode(valid_reply(sent)))


def send_stream(rng, sent, events):
    """Half of the streams break off, so that the next attempt must go on from what the client has."""
    is_cut = rng.random() < 0.5
    events = events[: rng.randint(0, len(events))] if is_cut else events
    sent.send(*(events if rng.random() < 0.5 else pieces(rng, b"".join(events))))
    if is_cut and sent in sent._running:
        sent.fail(Fault.BROKEN)
    sent.end()


async def play(rig, client, answer):
    """Answers every attempt. Returns the attempts."""
    attempts = []
    for _ in range(1000):
        await rig.settle()
        if rig.running:
            attempts.append(rig.running[0])
            answer(rig.running[0])
        elif client.ending:
            break
        else:
            await rig.advance(100, step=100)
    assert client.ending, "the request hangs"
    assert not rig.coordinator.held
    assert not rig.proxy.exchanges
    return attempts


@pytest.mark.parametrize("make_rig", [plain_rig, prefill_decode_rig])
@fuzz
def test_a_damaged_request_is_refused_with_a_reason_or_reaches_the_engine_with_its_prompt(make_rig, rng):
    path, document = rng.choice(REQUESTS)
    body = bad_json(rng, document | rng.choice(({}, {}, {"stream": False})))

    async def scenario():
        rig = make_rig(rng)
        client = start(rig, path, body)
        attempts = await play(rig, client, lambda sent: answer_well(rng, sent))
        if not attempts:
            assert client.status in (400, 404, 413)
            assert client.json()["error"]["message"]
        elif attempts[0].path == path and isinstance(asked := read_json(body), dict):
            relayed = read_json(attempts[0].body)
            for name in ("messages", "text", "tools") if relayed is not UNREADABLE else ():
                assert relayed.get(name) == asked.get(name)

    run(scenario())


@pytest.mark.parametrize("make_rig", [plain_rig, prefill_decode_rig])
@fuzz
def test_damaged_replies_end_the_request_and_free_its_workers(make_rig, rng):
    path, document = rng.choice(REQUESTS)
    body = msgspec.json.encode(document | rng.choice(({}, {}, {"stream": False})))

    def answer_token_route(*_):
        return mutated(rng, TOKEN_ANSWER, odd_value) if rng.random() < 0.3 else TOKEN_ANSWER

    async def scenario():
        rig = make_rig(rng)
        rig.workers.answer_token_route = answer_token_route
        client = start(rig, path, body)
        await play(rig, client, lambda sent: rng.choice((answer_badly, answer_badly, answer_well))(rng, sent))
        assert client.ending == "ended"

    run(scenario())


def test_kv_fields_are_never_relayed_in_a_body_too_deep_to_check():
    body = b'{"bootstrap_host":"elsewhere","a":%b}' % (b"[" * 20_000 + b"]" * 20_000)
    with pytest.raises(ApiError, match="nested too deeply"):
        strip_kv_fields(ProxyRequest(1, None, CHAT, b"POST", b"", b"", b"", body))
