"""Requests for a model that is not loaded, with the coordinator and without."""

import pytest
from msgspec.structs import replace

from ipc.settings.frontend import Timeouts
from ipc.settings.routing import Limits
from ipc.workers import ModelStatus
from tests.support.proxy_rig import Rig, engine

BODY = {"model": "m", "messages": [], "stream": True}


def rig_with(state, is_connected=True, **limits):
    rig = Rig(limits=Limits(**limits))
    rig.set_workers(models={"m": ModelStatus(state=state, detail="m-0 exited with code 1", on_demand=True)})
    if not is_connected:
        rig.disconnect()
    return rig


@pytest.mark.parametrize("is_connected", [True, False])
async def test_a_request_outwaits_the_queues_limit_and_gets_keep_alives_until_its_model_is_there(is_connected):
    rig = rig_with("loading", is_connected)
    client = await rig.post(BODY)
    await rig.advance(600, step=5)
    assert client.status == 200 and b"keep-alive" in client.body
    rig.set_workers(engine("a"))
    assert (await rig.sent()).json()["model"] == "m"


@pytest.mark.parametrize("is_connected", [True, False])
async def test_the_wait_for_a_load_has_a_limit(is_connected):
    rig = rig_with("unloaded", is_connected, load_timeout=20)
    client = await rig.post(BODY)
    await rig.advance(19)
    assert not client.status
    await rig.advance(2)
    assert (client.status, client.json()["error"]["code"]) == (503, "load_timeout")


async def test_a_waiting_request_hears_at_once_why_the_load_failed():
    rig = rig_with("loading")
    client = await rig.post(BODY)
    rig.set_workers(models={"m": ModelStatus(state="failed", detail="m-0 exited with code 1")})
    await rig.settle()
    assert (client.status, client.json()["error"]["message"]) == (
        503,
        "The model 'm' cannot run: m-0 exited with code 1",
    )


async def test_the_queues_limit_starts_when_the_model_is_there():
    rig = rig_with("loading", max_in_flight=1, queue_timeout=10)
    await rig.post(BODY)
    second = await rig.post(BODY)
    await rig.advance(50, step=5)
    rig.set_workers(engine("a"))
    await rig.advance(9)
    assert not second.status
    await rig.advance(2)
    assert second.json()["error"]["code"] == "queue_timeout"


@pytest.mark.parametrize(("on_demand", "model"), [(True, None), (False, "m")])
async def test_a_fallback_takes_the_requests_of_a_loading_model_unless_that_is_loaded_on_demand(on_demand, model):
    rig = Rig()
    rig.deps.topology.set_names({}, {}, {"new": ("m",)})
    rig.set_workers(engine("a"), models={"new": ModelStatus(state="loading", on_demand=on_demand)})
    await rig.post({**BODY, "model": "new"})
    assert next((sent.json()["model"] for sent in rig.running), None) == model
    rig.set_workers(engine("a"), models={"new": ModelStatus(state="failed", on_demand=on_demand)})
    assert (await rig.sent()).json()["model"] == "m"


async def test_a_fallback_gets_a_whole_time_limit_of_its_own():
    rig = Rig(engine("a"), replace(engine("b"), models=("slow",)), timeouts=Timeouts(request=10))
    rig.deps.topology.set_names({}, {}, {"slow": ("m",)})
    client = await rig.post({"model": "slow", "messages": []})
    await rig.advance(19)
    assert ((await rig.sent()).worker, client.status) == ("a", None)
    await rig.advance(3)
    assert client.status == 504
