"""Fleet in front of one real vLLM or SGLang: every API, aborts, and LoRA adapters."""

import contextlib
import functools
import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS
from tests.support.real_engines import MODEL, REPLY_SECONDS
from tests.support.real_fleet import TOKENS, RealFleet, assert_undisturbed, sample_sum, undisturbed
from tests.support.real_requests import (
    GENERATE,
    MESSAGES,
    STREAM,
    OpenStream,
    answer,
    assert_same_reply,
    counting,
    finish_reasons,
    post_unmerged,
    text_of,
)

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def fleets(tmp_path_factory):
    """One fleet for each engine, started when a test first needs it."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda engine: stack.enter_context(RealFleet(tmp_path_factory.mktemp("fleet"), engine)))


@pytest.fixture
def fleet(fleets, engine):
    fleet = fleets(engine)
    fleet.wait_healthy()
    return fleet


TOOL = {
    "name": "lamp",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"to": {"enum": ["on", "off"]}},
        "required": ["to"],
        "additionalProperties": False,
    },
}
REQUESTS = {
    "chat": (CHAT, counting(CHAT, 3, logprobs=True, top_logprobs=2)),
    "chat stream": (CHAT, counting(CHAT, 3, **STREAM)),
    "chat in parts": (
        CHAT,
        counting(CHAT, 3, messages=[{"role": "user", "content": [{"type": "text", "text": "世界 🙂"}]}]),
    ),
    "completion": (COMPLETIONS, counting(COMPLETIONS, 3, echo=True, logprobs=1)),
    "completion stream with no usage": (COMPLETIONS, counting(COMPLETIONS, 3, stream=True, stop=["6"])),
    "token ids": (COMPLETIONS, counting(COMPLETIONS, 2, prompt=[[33, 28], [34, 28]])),
    "samples": (CHAT, counting(CHAT, 2, n=2, temperature=1, top_k=1)),
    "message": (MESSAGES, counting(MESSAGES, 3)),
    "message stream": (MESSAGES, counting(MESSAGES, 3, stream=True)),
    "count tokens": (f"{MESSAGES}/count_tokens", counting(MESSAGES, 1)),
    "tokenize": ("/tokenize", {"model": MODEL, "prompt": "Hello there"}),
    "detokenize": ("/detokenize", {"model": MODEL, "tokens": [19556, 665]}),
    "too long": (COMPLETIONS, counting(COMPLETIONS, 1, prompt="a " * 3000, stream=True)),
}
SGLANG_REQUESTS = {
    "generate": (GENERATE, counting(GENERATE, 3, return_logprob=True, logprob_start_len=0)),
    "generate stream": (GENERATE, counting(GENERATE, 3, stream=True)),
    "score": ("/v1/score", {"model": MODEL, "query": "1, 2,", "items": [" 3", " 4"], "label_token_ids": [28, 30]}),
}


def compare(fleet, engine, path, body):
    if path == MESSAGES:
        answer(engine.http, path, counting(path, 1))  # Its `input_tokens` leaves out what is cached.
    direct = post_unmerged(engine.http, path, body)
    relayed = post_unmerged(fleet.http, path, body)
    assert_same_reply(relayed, direct)
    return relayed


def test_the_engine_is_recognised_and_its_model_listed(fleet, engine):
    # A first answer about itself can take an engine so long that Fleet serves with it, and asks again later.
    version = wait_until(lambda: fleet.worker(engine=engine.name)["version"], "the engine's version", REPLY_SECONDS)
    assert version == {"vllm": "0.35.0", "sglang": "1.0.1"}[engine.name]
    (card,) = fleet.openai().models.list()
    assert (card.id, card.owned_by, card.max_model_len) == (MODEL, engine.name, 2048)


@pytest.mark.parametrize("name", REQUESTS)
def test_a_reply_equals_the_engines_own(fleet, engine, name):
    assert compare(fleet, engine, *REQUESTS[name]).status_code == (400 if name == "too long" else 200)


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
@pytest.mark.parametrize("name", SGLANG_REQUESTS)
def test_a_reply_on_sglangs_own_routes_equals_its_own(fleet, engine, name):
    assert compare(fleet, engine, *SGLANG_REQUESTS[name]).status_code == 200


def test_a_forced_tool_call_arrives_whole(fleet):
    chunks = fleet.openai().chat.completions.create(
        **counting(CHAT, 60, messages=[{"role": "user", "content": "Switch the lamp on."}], stream=True),
        tools=[{"type": "function", "function": TOOL}],
        tool_choice={"type": "function", "function": {"name": "lamp"}},
        parallel_tool_calls=False,
    )
    calls = [call.function for chunk in chunks for choice in chunk.choices for call in choice.delta.tool_calls or ()]
    assert "".join(call.name or "" for call in calls) == "lamp"
    assert json.loads("".join(call.arguments or "" for call in calls))["to"] in ("on", "off")


def test_a_response_has_the_chats_text_and_can_be_followed(fleet, engine):
    body = counting(CHAT, 4)
    options = {"model": MODEL, "max_output_tokens": 4, "temperature": 0}
    first = fleet.openai().responses.create(input=body["messages"], **options)
    assert first.output_text == text_of(answer(engine.http, CHAT, body))

    body["messages"] += [{"role": "assistant", "content": first.output_text}, {"role": "user", "content": "Go on."}]
    events = list(
        fleet.openai().responses.create(input="Go on.", previous_response_id=first.id, stream=True, **options)
    )
    direct = answer(engine.http, CHAT, body)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text_of(direct)
    assert events[-1].response.usage.input_tokens == direct["usage"]["prompt_tokens"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES])
def test_a_left_out_model_is_filled_in(fleet, path):
    body = counting(path, 1)
    del body["model"]
    assert answer(fleet.http, path, body)["model"] == MODEL


def test_the_engines_admin_routes_are_refused(fleet, engine):
    for path in ("/pause", "/abort_requests", "/abort_request", "/flush_cache", "/v1/load_lora_adapter"):
        reply = fleet.http.post(path, json={"model": MODEL})
        assert (reply.status_code, "x-fleet-worker" in reply.headers) == (404, False), path


def running_requests(engine):
    if engine.name == "sglang":
        return engine.http.get("/v1/loads").json()["loads"][0]["num_running_reqs"]
    return sample_sum(engine.http.get("/metrics"), "vllm:num_requests_running")


def test_a_hang_up_stops_the_engines_work(fleet, engine):
    opened = OpenStream(fleet.http, COMPLETIONS, counting(COMPLETIONS, 2000, ignore_eos=True))
    wait_until(lambda: running_requests(engine) == 1, "the engine to report the request", REPLY_SECONDS)
    opened.close()
    wait_until(lambda: running_requests(engine) == 0, "the engine to drop the request")


def test_aborted_requests_go_on_and_nobody_is_blamed(fleet, engine):
    before = fleet.metric("fleet_resumptions_total")
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(fleet.http.post, COMPLETIONS, json=counting(COMPLETIONS, TOKENS))
        streams = [fleet.open(path) for path in (CHAT, COMPLETIONS)]
        engine.abort_all()
        for opened in streams:
            assert_undisturbed(opened, engine)
        retried = whole.result()
    assert (text_of(retried.json()), len(fleet.selections(retried))) == (text_of(undisturbed(engine, COMPLETIONS)), 2)
    assert [fleet.blamed(reply) for reply in (retried, *(opened.reply for opened in streams))] == [[], [], []]
    wait_until(lambda: fleet.metric("fleet_resumptions_total") == before + 2, "two resumptions")


@pytest.mark.parametrize(("engine", "path"), [("vllm", MESSAGES), ("sglang", GENERATE)], indirect=["engine"])
def test_an_aborted_stream_of_another_api_never_looks_whole(fleet, engine, path):
    opened = fleet.open(path)
    engine.abort_all()
    stream = opened.finish()
    assert stream.error or finish_reasons(stream.events) in (["max_tokens"], ["length"]), stream.raw[-600:]
    assert fleet.blamed(opened.reply) == []


def test_an_adapter_answers_under_each_of_its_names(fleet, engine, adapter_path):
    def text(client, path, **fields):
        return text_of(answer(client, path, counting(path, 2, **fields)))

    def listed():
        return {card.id for card in fleet.openai().models.list()}

    own_name = f"{MODEL}:sql" if engine.name == "sglang" else "sql"
    with engine.adapter("sql", adapter_path):
        wait_until(lambda: listed() == {MODEL, "sql"}, "the adapter to be listed", REPLY_SECONDS)
        for path in (COMPLETIONS, CHAT, MESSAGES):
            tuned = text(engine.http, path, model=own_name)
            assert {text(fleet.http, path, model=name) for name in {"sql", own_name}} == {tuned}, path
            assert text(fleet.http, path) != tuned

        base = text(engine.http, COMPLETIONS)
        unnamed = {name: value for name, value in counting(COMPLETIONS, 2).items() if name != "model"}
        assert text_of(answer(fleet.http, COMPLETIONS, unnamed)) == base
        if engine.name == "sglang":
            tuned = text(engine.http, GENERATE, lora_path="sql")
            assert text(fleet.http, GENERATE, model="sql") == text(fleet.http, GENERATE, lora_path="sql") == tuned
            assert text(fleet.http, GENERATE) == base != tuned
    wait_until(lambda: listed() == {MODEL}, "the adapter to be unlisted", REPLY_SECONDS)
    assert fleet.http.post(COMPLETIONS, json=counting(COMPLETIONS, 1, model="sql")).status_code == 404


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
async def test_a_realtime_session_reaches_the_engine(fleet, engine):
    """This model cannot transcribe, so all that the engine does is say so and close."""

    async def session(url):
        async with aiohttp.ClientSession() as client, client.ws_connect(f"{url}/v1/realtime?model={MODEL}") as socket:
            return [message.json()["error"] async for message in socket], socket.close_code

    errors, _ = direct = await session(engine.url)
    assert [error["code"] for error in errors] == ["not_supported"]
    assert await session(fleet.url) == direct
