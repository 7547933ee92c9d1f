"""A response on the request path, with a fake clock: what its client sees of waits, refusals and failures."""

import pytest

from frontends.memory.budget import Claim
from frontends.proxy.request import Fault
from ipc.settings.routing import Limits
from tests.support.proxy_rig import Rig, chat, chunk, completion, engine
from tests.support.responses import ResponsesClient, checked_events

INTERVAL = 15
TOOLS = [{"type": "function", "name": "run"}]
HALF_A_CALL = chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "run", "arguments": '{"cmd": "rm '}}])
OVERFLOW = {"error": {"message": "This model's maximum context length is 8 tokens.", "code": 400}}


async def wait(rig, client, seconds):
    for _ in range(seconds):
        await rig.advance(1, step=1)
        client.run.answer.keep_alive(rig.now, INTERVAL)


async def test_an_event_is_passed_on_before_the_engines_read_callback_returns():
    rig = Rig(engine("a"))
    client = ResponsesClient(rig)
    sent = await rig.sent()
    sent.send(chunk("Hel"))
    sent.send(chunk("lo"))
    assert client.events()[-1]["delta"] == "lo"
    assert b"x-fleet-worker: a\r\n" in client.headers


async def test_a_short_stream_goes_on_when_other_requests_have_used_the_budget_up():
    rig = Rig(engine("a"))
    client = ResponsesClient(rig)
    sent = await rig.sent()
    (exchange,) = rig.proxy.exchanges
    budget = exchange.request.claim.budget
    Claim(budget).resize(budget.ceiling + 1)
    sent.finish(chunk("Hi"))
    await client.task
    assert checked_events(client.body)[-1].response.status == "completed"


async def test_events_break_the_silence_of_a_queue_a_prefill_and_a_pause():
    rig = Rig(engine("a"), limits=Limits(max_in_flight=1, queue_timeout=60))
    await rig.post(chat())
    client = ResponsesClient(rig)
    await wait(rig, client, INTERVAL - 1)
    assert client.status is None
    await wait(rig, client, INTERVAL + 3)
    assert client.kinds() == ["created", "in_progress", "in_progress"]
    (await rig.sent()).reply(completion())
    sent = await rig.sent()
    await wait(rig, client, INTERVAL)
    assert client.kinds().count("in_progress") == 3
    for _ in range(3):
        sent.send(chunk("Hi"))
        await wait(rig, client, INTERVAL - 1)
    assert client.kinds().count("in_progress") == 3
    await wait(rig, client, 2)
    assert checked_events(client.body)[-1].response.output_text == "HiHiHi"
    sent.finish()
    await client.task
    assert checked_events(client.body)[-1].response.status == "completed"


async def test_a_whole_reply_gets_no_keep_alive():
    rig = Rig(engine("a"))
    client = ResponsesClient(rig, stream=False)
    await wait(rig, client, 3 * INTERVAL)
    (await rig.sent()).reply(completion("Hi"))
    await client.task
    assert client.json()["output"][0]["content"][0]["text"] == "Hi"


@pytest.mark.parametrize(("seconds", "status"), [(5, 429), (2 * INTERVAL, 200)])
async def test_a_refusal_is_a_status_until_the_stream_has_begun(seconds, status):
    rig = Rig(engine("a"), limits=Limits(max_in_flight=1, queue_timeout=seconds))
    await rig.post(chat())
    client = ResponsesClient(rig)
    await wait(rig, client, seconds + 2)
    assert (client.status, client.ending) == (status, "ended")
    if status == 200:
        assert checked_events(client.body)[-2].response.error.code == "rate_limit_exceeded"


async def test_a_stream_that_nothing_can_save_fails_with_nothing_done():
    rig = Rig(engine("a"))
    client = ResponsesClient(rig, tools=TOOLS)
    (await rig.sent()).send(chunk("I will"), HALF_A_CALL)
    while not client.ending:
        for sent in list(rig.running):
            sent.fail(Fault.BROKEN)
        await rig.advance(1)
    assert not [kind for kind in client.kinds() if kind.endswith(".done")]
    response = checked_events(client.body)[-2].response
    assert (response.error.code, [item.type for item in response.output]) == ("server_error", ["message"])


@pytest.mark.parametrize("stream", [False, True])
async def test_an_overflow_has_the_form_that_openai_gives_it(stream):
    rig = Rig(engine("a"))
    client = ResponsesClient(rig, stream=stream)
    (await rig.sent()).reply(OVERFLOW, 400)
    await client.task
    error = client.events()[-2]["response"]["error"] if stream else client.json()["error"]
    assert (client.status, error["code"]) == (200 if stream else 400, "context_length_exceeded")


async def test_an_event_that_is_no_chat_chunk_fails_the_response_and_stops_the_engine():
    rig = Rig(engine("a"))
    client = ResponsesClient(rig)
    (await rig.sent()).send(chunk("Hi"), b'data: {"choices": 5}\n\n', chunk("more"))
    await client.task
    assert (client.kinds()[-3:], rig.running) == (["output_text.delta", "failed", "error"], [])


async def test_back_pressure_and_a_hang_up_reach_the_engine():
    rig = Rig(engine("a"))
    client = ResponsesClient(rig)
    sent = await rig.sent()
    client.run.pause()
    assert sent.paused
    client.run.resume()
    assert not sent.paused
    client.hang_up()
    await client.task
    assert rig.running == []
