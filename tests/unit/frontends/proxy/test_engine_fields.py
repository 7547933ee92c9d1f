"""What reaches an engine of a client's fields and headers."""

import json

import pytest

from frontends.upstream import transport
from ipc.settings.routing import Limits
from ipc.workers import DECODE, PREFILL
from tests.support.proxy_rig import CHAT, Rig, chat, completion, engine


@pytest.fixture
def on_the_wire(monkeypatch):
    """Sends a request through the proxy and the real transport. Returns the head and the body that would be written."""
    written = []
    monkeypatch.setattr(transport, "HttpRequest", lambda pool, head, body, *_: written.append((head, json.loads(body))))

    async def send(workers, body, path=CHAT, headers=b""):
        rig = Rig(*workers)
        rig.workers.send = transport.WorkerTransport(1).send
        await rig.post(body, path, headers)
        return written

    return send


HINT = {"supernode_peer": "elsewhere", "mine": 1}
SGLANGS = [[engine("a", "sglang")], [engine("p", "sglang", role=PREFILL), engine("d", "sglang", role=DECODE)]]


@pytest.mark.parametrize("workers", SGLANGS, ids=["plain", "two legs"])
@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"kv_hints": {"a": 1}}, {}),
        ({"encoder_handoff": {"a": 1}}, {}),
        ({"encoder_urls": ["elsewhere"]}, {}),
        ({"custom_params": HINT}, {"custom_params": {"mine": 1}}),
        ({"vllm_xargs": {"kv_transfer_params": "x"}}, {"vllm_xargs": {}}),
        ({"sampling_params": [{"custom_params": HINT}]}, {"sampling_params": [{"custom_params": {"mine": 1}}]}),
    ],
)
async def test_a_clients_transfer_field_is_removed(on_the_wire, workers, given, kept):
    written = await on_the_wire(workers, {"text": "a", **given}, "/generate")
    bodies = [{name: value for name, value in body.items() if "bootstrap" not in name} for _, body in written]
    assert bodies == [{"text": "a", **kept}] * len(workers)


@pytest.mark.parametrize("workers", SGLANGS, ids=["plain", "two legs"])
async def test_a_clients_transfer_header_is_removed(on_the_wire, workers):
    written = await on_the_wire(workers, chat(), headers=b"x-sgl-supernode-peer: elsewhere\r\nx-mine: 1\r\n")
    assert [(b"elsewhere" in head, b"x-mine" in head) for head, _ in written] == [(False, True)] * len(workers)


async def test_the_priority_header_overrides_the_field_unless_it_is_no_number():
    rig = Rig(engine("a"), limits=Limits(max_in_flight_per_worker=1))
    await rig.post(chat(user="running"))
    await rig.post(chat(user="third", priority=1), headers=b"x-vllm-priority: 9\r\n")
    await rig.post(chat(user="second", priority=5), headers=b"x-vllm-priority: high\r\n")
    await rig.post(chat(user="first"), headers=b"x-vllm-priority: 2\r\n")
    for user in ("running", "first", "second", "third"):
        sent = await rig.sent()
        assert sent.json()["user"] == user
        sent.reply(completion())


HINTS = {"prompt_cache_key": "session", "verbosity": "low", "parallel_tool_calls": False, "store": False, "priority": 1}


@pytest.mark.parametrize(
    ("kind", "given", "kept"),
    [
        ("trtllm", HINTS, {}),
        ("trtllm", {"priority": 0.9, "mine": 1}, {"priority": 0.9, "mine": 1}),
        ("vllm", HINTS, HINTS),
    ],
)
async def test_only_an_engine_that_refuses_an_optional_field_goes_without_it(on_the_wire, kind, given, kept):
    [(_, body)] = await on_the_wire([engine("a", kind)], chat(**given))
    assert body == chat(**kept)
