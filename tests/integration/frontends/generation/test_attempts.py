"""Tokenized requests, through a real proxy to scripted generators."""

import asyncio
import contextlib
import json

import pytest
from msgspec.structs import replace

from frontends.api.engine_errors import error_in
from frontends.api.errors import ApiError
from frontends.generation.attempts import TURN_BYTES
from frontends.memory.budget import Claim, MemoryBudget
from frontends.proxy.request import Fault, KvLeg
from ipc.engines import ChatStyle
from ipc.generation.messages import End, Logprobs, Transfer
from ipc.routing_key import namespace, token_key
from ipc.workers import Worker, WorkerSpec
from tests.support.generator_wire import (
    Generator,
    Reply,
    events,
    proxy_request,
    running_proxy,
    started_tokenizer,
    until,
)
from tests.support.held_memory import PADDING


def worker(name="generator-0", **spec):
    return Worker(spec=WorkerSpec(id=name, kind="generator", **spec))


@pytest.fixture
def path(tmp_path, model_dir, endpoint):
    @contextlib.contextmanager
    def start():
        with (
            running_proxy(endpoint),
            Generator(endpoint) as generator,
            started_tokenizer(tmp_path, model_dir) as tokenizer,
        ):
            yield tokenizer, generator

    return start


async def prepared(tokenizer, *route, **body):
    return await tokenizer.for_generators(proxy_request(*route, **body))


def send(request, worker, receiver):
    return request.tokenized.send(request, worker, receiver)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_second_leg_goes_on_from_inside_a_character_and_a_stop_string(path, endpoint, model, stream):
    said = model.encode("a🙂 the fox", add_special_tokens=False)
    with path() as (tokenizer, generator):
        request, reply = await prepared(tokenizer, prompt="p", n=3, stop="the fo", stream=stream), Reply()
        with Generator(endpoint, "generator-1") as doomed:
            send(request, worker("generator-1"), reply)
            first = await doomed.take(3)
            for sequence, count in zip(first, (len(said), 3, len(said) - 1), strict=True):
                doomed.say(sequence, said[:count])
        await until(lambda: reply.failures)
        send(request, worker(), reply)
        second = await generator.take(2)
        assert [s.submit.output for s in second] == [said[:3], said[:-1]]
        assert [s.submit.sampling for s in second] == [s.submit.sampling for s in first[1:]]
        for sequence in second:
            generator.say(sequence, said[len(sequence.submit.output) :] + said)
        await until(lambda: reply.ended)
        await until(lambda: generator.poll() and all(sequence.ended for sequence in second))
    parts = events(reply.body) if stream else [json.loads(reply.body)]
    choices = [choice for part in parts for choice in part["choices"]]
    assert ["".join(c["text"] for c in choices if c["index"] == index) for index in range(3)] == ["a🙂 "] * 3
    assert (reply.failures, parts[-1]["usage"]["completion_tokens"]) == ([Fault.BROKEN], 3 * len(said))


@pytest.mark.parametrize(
    ("end", "status", "failures"),
    [
        (End.REJECTED, 400, []),
        (End.BUSY, 503, []),
        (End.FAILED, None, [Fault.BROKEN]),
        (End.PEER_FAILED, None, [Fault.PATH_LOST]),
        (End.STOPPING, None, [Fault.UNREACHABLE]),
    ],
)
async def test_one_choices_error_ends_the_leg_and_stops_the_others(path, end, status, failures):
    with path() as (tokenizer, generator):
        reply = Reply()
        send(await prepared(tokenizer, prompt="p", n=2, stream=True), worker(), reply)
        failing, other = await generator.take(2)
        failing.finish(end, "the cause")
        await until(lambda: generator.poll() and other.ended)
    assert (reply.status, reply.failures, reply.ended) == (status, failures, bool(status))
    assert not status or json.loads(reply.body)["error"]["message"] == "the cause"


async def test_a_rejection_in_the_middle_of_a_stream_is_the_requests_error_and_not_the_workers(path):
    with path() as (tokenizer, generator):
        reply = Reply()
        send(await prepared(tokenizer, prompt="p", stream=True), worker(), reply)
        (stream,) = await generator.take()
        generator.say(stream, [70])
        await until(lambda: reply.body)
        generator.say(stream, [], End.REJECTED)
        await until(lambda: reply.ended)
    assert (reply.failures, error_in(reply.body.rpartition(b"data: ")[2]).status) == ([], 400)


async def test_a_cancel_from_inside_the_head_loses_no_token(path):
    with path() as (tokenizer, generator):
        request, reply = await prepared(tokenizer, prompt="p", stream=True), Reply()
        reply.on_head = lambda *_: leg.cancel()
        leg = send(request, worker(), reply)
        (stream,) = await generator.take()
        generator.say(stream, [70])
        await until(lambda: generator.poll() and stream.ended)
        send(request, worker(), Reply())
        assert ((await generator.take())[0].submit.output, reply.body) == ([], b"")


async def test_output_that_a_bug_swallowed_is_not_resumed_past(path):
    with path() as (tokenizer, generator):
        request, faulty, reply = await prepared(tokenizer, prompt="p", stream=True), Reply(), Reply()
        faulty.on_body = lambda data: 1 / 0
        for receiver in (faulty, reply):
            send(request, worker(), receiver)
            generator.say(*await generator.take(), [70])
            await until(lambda r=receiver: r.failures or r.ended)
    assert reply.status == 500


async def test_both_sides_of_a_hand_off_get_every_choice(path, endpoint):
    with path() as (tokenizer, decoder), Generator(endpoint, "prefill-0") as prefiller:
        request = await prepared(tokenizer, prompt=[[5], [6]], max_tokens=1)
        prefill, handed, reply = worker("prefill-0", kv_endpoint="there"), Reply(), Reply()
        send(replace(request, kv_leg=KvLeg("prefill", 9, worker())), prefill, handed)
        send(replace(request, kv_leg=KvLeg("decode", 9, prefill)), worker(), reply)
        sources, sinks = await prefiller.take(2), await decoder.take(2)
        for part, (source, sink) in enumerate(zip(sources, sinks, strict=True)):
            assert source.submit.prompt == sink.submit.prompt == [5 + part]
            assert source.submit.transfer == Transfer(leg="prefill", id=9, part=part, peer="generator-0")
            # On one node, KV stays off the network.
            assert sink.submit.transfer == Transfer(leg="decode", id=9, part=part, peer="prefill-0")
            prefiller.say(source, [], End.STOP)
            decoder.say(sink, [70], End.LENGTH)
        await until(lambda: handed.ended and reply.ended)
    assert (handed.status, handed.body, len(json.loads(reply.body)["choices"])) == (200, b"", 2)


async def test_keys_and_tokenize_use_the_tokens_that_the_generator_gets(path):
    chat = {"messages": [{"role": "user", "content": "x" * 3000}], "cache_salt": "s"}
    with path() as (tokenizer, generator):
        request = await prepared(tokenizer, "/v1/chat/completions", **chat)
        send(request, worker(), Reply())
        (stream,) = await generator.take()
        tokens = stream.submit.prompt
        assert (request.key, stream.submit.cache_salt) == (token_key(namespace("tiny", "", "s"), tokens, 16), "s")

        counted = json.loads(await tokenizer.for_generators(proxy_request("/tokenize", **chat)))
        assert (counted["tokens"], counted["count"], counted["max_model_len"]) == (tokens, len(tokens), 131072)

        relayed = proxy_request("/v1/chat/completions", **chat, lora_path="a")
        unreadable = proxy_request("/v1/chat/completions", messages=5)
        assert await tokenizer.token_key(relayed, 64, [ChatStyle()]) == token_key(
            namespace("tiny", "a", "s"), tokens, 64
        )
        assert await tokenizer.token_key(unreadable, 64, [ChatStyle()]) is None

        with pytest.raises(ApiError, match="no tokenizer"):
            await tokenizer.for_generators(proxy_request(model="other", prompt="a"))


async def test_the_loop_runs_while_a_long_prompt_is_tokenized(path):
    with path() as (tokenizer, _):
        task, turns = asyncio.create_task(prepared(tokenizer, prompt=" the fox" * 50000)), 0
        while not task.done():
            await asyncio.sleep(0)
            turns += 1
        assert task.result().key.num_tokens == 100000 and turns > 10


def with_budget(limit, *route, **body):
    return replace(proxy_request(*route, **body), claim=Claim(MemoryBudget(limit)))


@pytest.mark.parametrize(
    "prompt", [{"prompt": [[5, 6], [7]], "echo": True}, {"messages": [{"role": "user", "content": "é"}]}]
)
async def test_a_heavy_body_submits_what_a_light_one_does(path, prompt):
    body = {**prompt, "n": 2, "seed": 2**70, "logit_bias": {"5": 1}, "min_tokens": 2, "guided_regex": "a+"}
    route = "/v1/completions" if "prompt" in prompt else "/v1/chat/completions"
    with path() as (tokenizer, generator):
        submits = []
        for padding in ({}, PADDING):
            send(await prepared(tokenizer, route, **body, **padding), worker(), Reply())
            streams = await generator.take(4 if "prompt" in prompt else 2)
            submits.append([replace(stream.submit, stream=0) for stream in streams])
    assert submits[0] == submits[1]


async def test_a_prompt_is_tokenized_only_with_the_memory_for_it_but_is_too_long_with_any(path):
    with path() as (tokenizer, _):
        request = with_budget(2**26, prompt=" the" * 20_000)
        await tokenizer.for_generators(request)
        assert 20_000 * 40 < request.claim.size < 2**21
        with pytest.raises(ApiError, match="body_budget_bytes"):
            await tokenizer.for_generators(with_budget(2**22, prompt=" the" * 20_000))
        with pytest.raises(ApiError, match="maximum context length"):
            await tokenizer.for_generators(with_budget(2**22, prompt="a" * 10**6))


async def test_a_reply_that_outgrows_the_budget_ends_its_request_and_blames_no_generator(path):
    with path() as (tokenizer, generator):
        request = await tokenizer.for_generators(with_budget(2**20, prompt="p", n=2, max_tokens=200))
        reply = Reply()
        send(request, worker(), reply)
        first, second = await generator.take(2)
        request.claim.budget.held = request.claim.budget.ceiling - 1000
        generator.say(first, [70] * 100)
        await until(lambda: generator.poll() and second.ended)
    assert (reply.status, reply.failures) == (503, [])


async def test_a_large_reply_is_made_only_as_fast_as_it_is_read(path):
    class SlowReader(Reply):
        def on_body(self, data):
            super().on_body(data)
            attempt.pause()

    with path() as (tokenizer, generator):
        body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20, "n": 2}
        reply = SlowReader()
        attempt = send(await prepared(tokenizer, "/v1/chat/completions", **body, max_tokens=200), worker(), reply)
        for stream in await generator.take(2):
            for _ in range(200):
                stream.emit(70, Logprobs(-1.0, list(range(70, 90)), [-2.0] * 20))
        generator.poll()
        await until(lambda: reply.body)
        for _ in range(10):
            await asyncio.sleep(0)
        assert len(reply.body) < 2 * TURN_BYTES
        await until(lambda: attempt.resume() or reply.ended)
    assert len(reply.body) > 2 * TURN_BYTES
    assert [len(choice["logprobs"]["content"]) for choice in json.loads(reply.body)["choices"]] == [200, 200]
