"""A finished request is freed at once on every route, with the cycle collector off."""

import asyncio
import contextlib
import json
import tracemalloc

import pytest

from frontends.generation.tokenizer import LocalTokenizer
from frontends.jobs.routes import routes as job_routes
from frontends.proxy.request import Fault
from frontends.responses.routes import routes as response_routes
from frontends.responses.runs import Runs
from frontends.routes.app import create_app
from frontends.server.connection import ClientConnection
from frontends.server.gateway import Gateway
from frontends.server.state import ServerState
from frontends.store.leases import LeasedRuns
from frontends.store.store import open_store
from ipc.generation.proxies import Proxies
from ipc.settings.frontend import FrontendSettings
from ipc.settings.generation import LocalModel
from tests.support.fake_transport import FakeTransport
from tests.support.proxy_rig import CHAT, MODEL, Rig, chat, chunk, completion, engine, generator

TEXT = "word " * 100_000
PLAIN = [engine("a"), engine("b")]
IN_TURN = [engine("p", role="context"), engine("d", role="generation")]
AT_ONCE = [engine("p", "sglang", role="context"), engine("d", "sglang", role="generation")]
LONG_CHAT = chat(messages=[{"role": "user", "content": TEXT}])
CASES = {
    "chat": (PLAIN, CHAT, LONG_CHAT),
    "stream": (PLAIN, CHAT, LONG_CHAT | {"stream": True}),
    "legs in turn": (IN_TURN, CHAT, LONG_CHAT),
    "legs at once": (AT_ONCE, CHAT, LONG_CHAT | {"stream": True, "n": 2}),
    "messages": (PLAIN, "/v1/messages", LONG_CHAT | {"stream": True}),
    "response": (PLAIN, "/v1/responses", {"input": TEXT}),
    "streamed response": (PLAIN, "/v1/responses", {"input": TEXT, "stream": True, "store": False}),
    "refused response": (PLAIN, "/v1/responses", {"input": TEXT, "previous_response_id": "none"}),
    "invalid response": (PLAIN, "/v1/responses", {"input": TEXT, "truncation": "auto"}),
    "image": (PLAIN, "/v1/images/edits", {"prompt": TEXT}),
    "video": (PLAIN, "/v1/videos", {"prompt": TEXT}),
    "unknown route": (PLAIN, "/v1/none", {"prompt": TEXT}),
    "unknown model": (PLAIN, CHAT, LONG_CHAT | {"model": "none"}),
    "over-long prompt": ([generator("g")], CHAT, LONG_CHAT),
}


@contextlib.asynccontextmanager
async def serving(rig, state_dir):
    settings = FrontendSettings()
    store = open_store(settings.store, str(state_dir))
    runs = Runs(store)
    routes = response_routes(rig.proxy, store, runs, 2**24)
    routes += job_routes(rig.proxy, store, LeasedRuns(store), rig.next_id)
    app = create_app(rig.proxy.topology, rig.proxy.telemetry, routes, None)
    yield Gateway(settings, ServerState(settings.http, 0), rig.proxy, app, rig.next_id), runs
    await runs.close()
    await store.close()


def answer(sent, ending):
    if ending == "failure":
        sent.fail(Fault.BROKEN)
    elif ending == "error":
        sent.reply({"error": {"message": "no"}}, 400)
    elif sent.stream:
        sent.finish(chunk("Hi"))
    else:
        sent.reply(completion(finish="length", kv_transfer_params={"a": 1}))


async def post(rig, gateway, runs, path, body, ending):
    connection = ClientConnection({"gateway": gateway, "connections": set()})
    transport = FakeTransport()
    connection.connection_made(transport)
    connection.data_received(b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (path.encode(), len(body), body))
    async with asyncio.timeout(20):
        while gateway.cycles or len(runs) or rig.proxy.exchanges:
            await rig.settle()
            if rig.running and ending == "hang-up":
                connection.connection_lost(None)
                connection = None
                ending = None
            elif rig.running and ending:
                answer(rig.running[0], ending)
    await rig.settle()
    if connection:
        assert transport.written
        connection.connection_lost(None)
    await rig.settle()


@pytest.mark.parametrize("ending", ["reply", "error", "failure", "hang-up"])
@pytest.mark.parametrize("case", CASES)
async def test_no_copy_of_the_body_outlives_its_request(case, ending, tmp_path, model_dir, endpoint, live_objects):
    workers, path, document = CASES[case]
    body = json.dumps(document).encode()
    rig = Rig(*workers)
    if case == "over-long prompt":
        model = LocalModel(name=MODEL, directory=str(model_dir), max_context=64)
        rig.workers.for_generators = LocalTokenizer([model], Proxies(endpoint, 1, "")).for_generators
    async with serving(rig, tmp_path) as (gateway, runs):
        await post(rig, gateway, runs, path, body, ending)
        tracemalloc.start()
        try:
            for _ in range(3):
                await post(rig, gateway, runs, path, body, ending)
            # A thread may hold its last job for a moment longer, so only a copy for each request is a leak.
            async with asyncio.timeout(5):
                while tracemalloc.get_traced_memory()[0] > 2.5 * len(body):
                    await rig.settle()
        finally:
            tracemalloc.stop()
