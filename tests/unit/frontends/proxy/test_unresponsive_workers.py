"""What a request does when the coordinator finds its worker hung, paused or only busy."""

import pytest

from tests.support.proxy_rig import Rig, chat, chunk, completion, engine


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_leaves_an_unresponsive_worker_for_another(stream):
    rig = Rig(engine("a"))
    await rig.post(chat(stream=stream))
    rig.set_workers(engine("a", state="unhealthy", unresponsive=True), engine("b"))
    await rig.advance(5)
    assert [sent.worker for sent in rig.running] == ["b"]


async def test_a_request_stays_on_a_worker_that_is_out_but_still_works():
    rig = Rig(engine("a"))
    client = await rig.post(chat())
    sent = await rig.sent()
    rig.set_workers(engine("a", state="unhealthy"), engine("b"))
    await rig.advance(600)
    assert rig.running == [sent]
    sent.reply(completion())
    assert client.status == 200


@pytest.mark.parametrize("supervised", [False, True])
async def test_a_stream_outlasts_a_pause_of_its_only_worker(supervised):
    rig = Rig(engine("a", supervised=supervised))
    client = await rig.post(chat(stream=True))
    sent = await rig.sent()
    sent.send(chunk("Hel"))
    rig.set_workers(engine("a", state="unhealthy", unresponsive=True, supervised=supervised))
    await rig.advance(45)
    sent.finish(chunk("lo"))
    assert client.text() == "Hello"
