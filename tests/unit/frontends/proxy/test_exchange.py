"""Single requests through the proxy, in the orders and over the spans that real processes cannot arrange."""

import pytest

from frontends.proxy.request import Fault
from frontends.proxy.states import State
from ipc.link import Outcome
from ipc.settings.frontend import RelaySettings
from ipc.settings.routing import Limits
from tests.support.proxy_rig import Rig, chat, chunk, completion, engine, event, generator


async def test_a_queued_request_goes_to_a_generator_that_joins_its_model():
    rig = Rig(engine("a"), limits=Limits(max_in_flight_per_worker=1))
    await rig.post(chat())
    queued = await rig.post(chat())
    rig.set_workers(engine("a"), generator("g"))
    await rig.settle()
    assert [sent.worker for sent in rig.running] == ["a", "g"]
    rig.running[1].reply(completion())
    assert queued.status == 200


async def test_a_retry_goes_to_a_generator_that_joined_during_the_first_attempt():
    rig = Rig(engine("a"))
    await rig.post(chat())
    rig.set_workers(engine("a"), generator("g"))
    (await rig.sent()).fail(Fault.BROKEN)
    assert (await rig.sent()).worker == "g"


@pytest.mark.parametrize("coordinator", ["current", "older", "away"])
async def test_what_generators_refuse_goes_to_the_models_http_engine(coordinator):
    rig = Rig(generator("g"), generator("h"), engine("a"))
    rig.coordinator.ignores_needs = coordinator == "older"
    if coordinator == "away":
        rig.disconnect()
    for _ in range(3):
        await rig.post(chat(best_of=2))
    assert [sent.worker for sent in rig.running] == ["a"] * 3


async def test_what_generators_refuse_gets_their_error_if_the_model_has_no_http_engine():
    client = await Rig(generator("g")).post(chat(best_of=2))
    assert client.status == 400
    assert "`best_of`" in client.json()["error"]["message"]


@pytest.mark.parametrize("fault", [Fault.BROKEN, Fault.PATH_LOST])
async def test_time_spent_running_does_not_count_as_waiting_for_a_worker(fault):
    down, up = (engine("a", state=state, supervised=True) for state in ("draining", "healthy"))
    rig = Rig(down)
    client = await rig.post(chat())
    await rig.advance(1)
    rig.set_workers(up)
    await rig.advance(40)
    rig.set_workers(down)
    (await rig.sent()).fail(fault)
    await rig.advance(25)
    rig.set_workers(up)
    (await rig.sent()).reply(completion())
    assert client.status == 200


async def test_the_wait_for_a_worker_ends_at_its_limit():
    rig = Rig(engine("a", state="draining", supervised=True))
    client = await rig.post(chat())
    await rig.advance(29)
    assert client.exchange.state is State.WAITING_FOR_WORKER
    await rig.advance(2)
    assert client.status == 503


async def test_a_selection_that_gets_no_answer_ends_at_its_deadline():
    rig = Rig(engine("a"))
    rig.coordinator.selector.select = lambda select, now: None
    client = await rig.post(chat())
    await rig.advance(66)
    assert client.json()["error"]["code"] == "queue_timeout"


async def test_a_stream_cut_after_an_event_that_only_sounds_final_ends_in_an_error():
    rig = Rig(engine("a"), relay=RelaySettings(extra_routes=("/v1/responses",)))
    client = await rig.post({"model": "m", "stream": True}, "/v1/responses")
    sent = await rig.sent()
    sent.send(event({"type": "response.created"}), event({"type": "response.web_search_call.completed"}))
    sent.end()
    assert client.events()[-1]["error"]["code"] == "worker_failed"


async def test_a_stream_is_resumed_after_a_minute_of_silence_but_not_while_its_client_holds_it_back():
    rig = Rig(engine("a"), engine("b"))
    client = await rig.post(chat(stream=True))
    first = await rig.sent()
    first.send(chunk("one "))
    client.exchange.pause()
    await rig.advance(100)
    client.exchange.resume()
    await rig.advance(59)
    assert await rig.sent() is first
    await rig.advance(2)
    (await rig.sent()).finish(chunk("two"))
    assert client.text() == "one two"


async def test_each_attempt_is_made_from_the_clients_own_request():
    rig = Rig(engine("a"), engine("b"), aliases={"gpt": "m"})
    client = await rig.post(chat(model="gpt", stream=True))
    first = await rig.sent()
    first.fail(Fault.BROKEN)
    assert (await rig.sent()).json() == first.json() == chat(stream=True, stream_options={"include_usage": True})
    assert b'"gpt"' in client.exchange.request.body


async def test_fleets_own_error_on_messages_has_anthropics_shape():
    client = await Rig(engine("a")).post(chat(model="none"), "/v1/messages")
    assert client.status == 404
    assert client.json()["type"] == "error"
    assert client.json()["error"]["type"] == "not_found_error"


@pytest.mark.parametrize("reason", ["abort", "server_interrupted"])
@pytest.mark.parametrize("workers", ["a", "ab"])
async def test_an_aborted_stream_is_resumed_and_nobody_is_blamed(reason, workers):
    rig = Rig(*map(engine, workers))
    client = await rig.post(chat(stream=True))
    (await rig.sent()).send(chunk("one "), chunk("two "), chunk(finish=reason) + b"data: [DONE]\n\n")
    (await rig.sent()).finish(chunk("three"))
    await rig.settle()
    assert client.text() == "one two three"
    assert reason.encode() not in client.body
    assert rig.coordinator.outcomes == [("a", Outcome.CANCELLED), (workers[-1], Outcome.OK)]


@pytest.mark.parametrize(
    ("path", "aborted"),
    [
        ("/v1/chat/completions", completion(finish="abort")),
        ("/v1/messages", {"type": "message", "content": [], "stop_reason": None}),
        ("/generate", {"text": "", "meta_info": {"finish_reason": {"type": "abort"}}}),
    ],
)
async def test_a_whole_reply_that_is_always_aborted_ends_in_an_error(path, aborted):
    rig = Rig(engine("a"))
    client = await rig.post(chat(), path)
    for _ in range(3):
        (await rig.sent()).reply(aborted)
    assert client.status == 502


async def test_a_reply_that_only_mentions_an_abort_is_whole():
    rig = Rig(engine("a"))
    client = await rig.post(chat())
    (await rig.sent()).reply(completion("abort"))
    assert client.status == 200


async def test_a_bug_in_one_request_spares_the_deadlines_of_the_others(caplog):
    rig = Rig(engine("a"))
    clients = [await rig.post(chat()) for _ in range(5)]
    rig.running[2].tick = lambda now: 1 / 0
    await rig.advance(1801, step=1801)
    assert [client.status for client in clients] == [504, 504, 500, 504, 504]
    caplog.clear()


async def test_a_bug_in_one_request_spares_the_rest_of_the_coordinators_batch(caplog):
    rig = Rig(engine("a"))
    send = rig.workers.send
    rig.workers.send = lambda request, *rest: 1 / 0 if b"fatal" in request.body else send(request, *rest)
    rig.start(chat(user="fatal"))
    other = rig.start(chat())
    (await rig.sent()).reply(completion())
    assert other.status == 200
    caplog.clear()
