"""Requests whose only prefill worker is being restarted."""

import pytest

from frontends.proxy.request import Fault
from ipc.workers import DECODE, PREFILL
from tests.support.proxy_rig import Rig, chat, completion, engine


def pair(state, kind="sglang", supervised=True):
    return engine("d", kind, role=DECODE), engine("p", kind, state, role=PREFILL, supervised=supervised)


async def kill_prefill(rig):
    await rig.settle()
    prefill, _decode = rig.running
    rig.set_workers(*pair("draining"))
    prefill.fail(Fault.BROKEN)
    await rig.advance(20)


@pytest.mark.parametrize("was_sent", [False, True])
async def test_a_request_waits_for_the_prefill_worker_that_sglang_needs(was_sent):
    rig = Rig(*pair("healthy" if was_sent else "draining"))
    client = await rig.post(chat())
    await (kill_prefill(rig) if was_sent else rig.advance(20))
    assert (rig.running, client.status) == ([], None)
    rig.set_workers(*pair("healthy"))
    await rig.advance(2)
    prefill, decode = rig.running
    prefill.reply(completion())
    decode.reply(completion())
    await rig.settle()
    assert client.status == 200


async def test_the_wait_ends_at_its_limit():
    rig = Rig(*pair("draining"))
    client = await rig.post(chat())
    await rig.advance(29)
    assert client.status is None
    await rig.advance(2)
    assert client.status == 503


async def test_a_request_that_kills_each_new_prefill_worker_is_given_up():
    rig = Rig(*pair("healthy"))
    client = await rig.post(chat())
    for _ in range(3):
        assert client.status is None
        await kill_prefill(rig)
        rig.set_workers(*pair("healthy"))
        await rig.advance(2)
    assert (rig.running, client.status) == ([], 502)


async def test_no_request_waits_for_a_worker_that_fleet_does_not_restart():
    client = await Rig(*pair("draining", supervised=False)).post(chat())
    assert client.status == 503


async def test_no_request_waits_where_decode_can_do_the_prefill():
    rig = Rig(*pair("draining", "vllm"))
    await rig.post(chat())
    assert (await rig.sent()).worker == "d"
