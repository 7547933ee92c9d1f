"""A decode worker's 500 after a hand-off."""

import pytest

from frontends.proxy.request import Fault
from ipc.link import Outcome
from ipc.workers import DECODE, PREFILL
from tests.support.proxy_rig import Rig, chat, chunk, completion, engine, event

ERROR = {"error": {"message": "Internal server error", "code": 500}}
FORMS = {
    "status": lambda sent: sent.reply(ERROR, 500),
    "event": lambda sent: sent.send(event(ERROR)),
    "event after the role": lambda sent: sent.send(chunk(role="assistant"), event(ERROR)),
}
every_form = pytest.mark.parametrize("refuse", FORMS.values(), ids=FORMS)


def fleet(kind, prefills):
    return Rig(engine("d", kind, role=DECODE), *(engine(name, kind, role=PREFILL) for name in prefills))


def blamed(rig):
    return [worker for worker, outcome in rig.coordinator.outcomes if outcome in (Outcome.FAILED, Outcome.UNREACHABLE)]


async def hand_off(rig):
    """Answers vLLM's prefill leg. Returns its worker and the decode leg."""
    prefill = await rig.sent()
    prefill.reply(completion(finish="length", kv_transfer_params={"from": prefill.worker}))
    return prefill.worker, await rig.sent()


async def both_legs(rig):
    await rig.settle()
    prefill, decode = rig.running
    return prefill, decode


@every_form
@pytest.mark.parametrize("prefills", ["p", "pq", "pqr"])
@pytest.mark.parametrize("is_broken", [False, True])
async def test_vllm_tries_another_prefill_worker_then_none_and_only_then_blames_decode(refuse, prefills, is_broken):
    rig = fleet("vllm", prefills)
    client = await rig.post(chat(stream=True))
    used = set()
    for _ in prefills[:2]:
        prefill_id, decode = await hand_off(rig)
        used.add(prefill_id)
        refuse(decode)
    assert len(used) == len(prefills[:2])
    alone = await rig.sent()
    assert (alone.worker, "kv_transfer_params" in alone.json(), client.body) == ("d", False, b"")
    if is_broken:
        alone.reply(ERROR, 500)
    else:
        alone.finish(chunk("Hi"))
    await rig.settle()
    assert (client.status, blamed(rig)) == ((500, ["d"]) if is_broken else (200, []))


@every_form
async def test_sglang_blames_its_only_prefill_worker_if_that_has_died(refuse):
    rig = fleet("sglang", "p")
    client = await rig.post(chat(stream=True))
    refuse((await both_legs(rig))[1])
    (await both_legs(rig))[0].fail(Fault.UNREACHABLE)
    await rig.settle()
    assert (client.status, blamed(rig)) == (502, ["p"])


@every_form
@pytest.mark.parametrize("prefills", ["p", "pq"])
async def test_sglang_blames_decode_for_a_second_500(refuse, prefills):
    rig = fleet("sglang", prefills)
    client = await rig.post(chat(stream=True))
    rooms = set()
    for _ in range(2):
        _, decode = await both_legs(rig)
        rooms.add(decode.json()["bootstrap_room"])
        refuse(decode)
    await rig.settle()
    assert (len(rooms), blamed(rig), rig.running) == (2, ["d"], [])
    assert b"Internal server error" in client.body


async def test_a_500_after_the_first_token_is_the_decode_workers():
    rig = fleet("vllm", "pq")
    client = await rig.post(chat(stream=True))
    _, decode = await hand_off(rig)
    decode.send(chunk(role="assistant"), chunk("Hi"), event(ERROR))
    await rig.settle()
    assert (client.text(), blamed(rig)) == ("Hi", ["d"])


async def test_a_500_with_no_hand_off_is_the_decode_workers():
    rig = fleet("vllm", "pq")
    client = await rig.post(chat())
    (await rig.sent()).reply(completion(finish="length"))
    (await rig.sent()).reply(ERROR, 500)
    await rig.settle()
    assert (client.status, blamed(rig)) == (500, ["d"])
