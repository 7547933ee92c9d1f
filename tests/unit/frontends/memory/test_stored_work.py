"""Responses and jobs under the memory budget, from a client's connection to the store."""

import asyncio
import contextlib
import json

import pytest

from frontends.jobs.routes import routes as job_routes
from frontends.memory import offload
from frontends.proxy.request import Fault
from frontends.responses import run, translation
from frontends.responses.routes import routes as response_routes
from frontends.responses.runs import Runs
from frontends.routes.app import create_app
from frontends.server.connection import ClientConnection
from frontends.server.gateway import Gateway
from frontends.server.state import ServerState
from frontends.store.leases import LeasedRuns
from frontends.store.store import open_store
from ipc.settings.frontend import FrontendSettings, HttpSettings
from tests.support.fake_transport import FakeTransport
from tests.support.held_memory import PADDING
from tests.support.proxy_rig import CHAT, Rig, chat, chunk, completion, engine, event
from tests.support.responses import checked_events

MIB = 2**20
RESPONSES = "/v1/responses"
SETTINGS = FrontendSettings(http=HttpSettings(max_body_bytes=4 * MIB, body_budget_bytes=16 * MIB))
SCORE = {"token": "a", "logprob": -1.0, "bytes": [97], "top_logprobs": []}


class Call(FakeTransport):
    """One request, on a connection of its own."""

    def __init__(self, gateway, method, path, document):
        super().__init__()
        body = b"" if document is None else json.dumps(document).encode()
        self.connection = ClientConnection({"gateway": gateway, "connections": set()})
        self.connection.connection_made(self)
        # In HTTP/1.0 a stream has no framing, and the end of any reply closes the connection.
        head = f"{method} {path} HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n"
        self.connection.data_received(head.encode() + body)

    def can_write_eof(self):
        return False

    def get_write_buffer_size(self):
        return 0

    @property
    def status(self):
        return int(self.written[0].split()[1])

    @property
    def body(self):
        return b"".join(self.written).partition(b"\r\n\r\n")[2]

    def json(self):
        return json.loads(self.body)


class Frontend:
    def __init__(self, rig, store):
        self.rig = rig
        self.runs = Runs(store)
        routes = response_routes(rig.proxy, store, self.runs, SETTINGS.http.max_body_bytes)
        routes += job_routes(rig.proxy, store, LeasedRuns(store), rig.next_id)
        app = create_app(rig.proxy.topology, rig.proxy.telemetry, routes, None)
        self.gateway = Gateway(SETTINGS, ServerState(SETTINGS.http, 0), rig.proxy, app, rig.next_id)
        self.budget = self.gateway.state.budget

    def start(self, document=None, path=RESPONSES):
        return Call(self.gateway, "GET" if document is None else "POST", path, document)

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                await self.rig.settle()
                await asyncio.sleep(0.001)

    async def sent(self):
        await self.until(lambda: self.rig.running)
        return self.rig.running[0]

    async def ended(self, call):
        await self.until(lambda: call.ended)
        return call

    async def ask(self, document, reply=None):
        call = self.start(document)
        (await self.sent()).reply(reply or completion())
        return (await self.ended(call)).json()


@pytest.fixture
def serving(tmp_path):
    """At its end, nothing may be left of any claim."""

    @contextlib.asynccontextmanager
    async def start(*workers):
        store = open_store(SETTINGS.store, str(tmp_path))
        frontend = Frontend(Rig(*(workers or [engine("a")])), store)
        try:
            yield frontend
            await frontend.until(lambda: not (len(frontend.runs) or frontend.gateway.cycles or frontend.budget.held))
        finally:
            await frontend.runs.close()
            await store.close()

    return start


def scored_chunks(count):
    choice = {"index": 0, "delta": {"content": "a"}, "logprobs": {"content": [SCORE | {"token": "a" * 110_000}]}}
    return [event({"choices": [choice]})] * count


async def test_background_runs_are_admitted_only_while_they_fit_and_then_go_on(serving):
    async with serving() as frontend:
        calls = [await frontend.ended(frontend.start({"input": "a" * MIB, "background": True})) for _ in range(8)]
        statuses = [call.status for call in calls]
        accepted = statuses.count(200)
        assert 2 < accepted < 8 and statuses == [200] * accepted + [503] * (8 - accepted)
        assert frontend.budget.held > accepted * MIB
        for _ in range(accepted):
            (await frontend.sent()).reply(completion())
        await frontend.until(lambda: not len(frontend.runs))
        for call in calls[:accepted]:
            stored = await frontend.ended(frontend.start(path=f"{RESPONSES}/{call.json()['id']}"))
            assert stored.json()["status"] == "completed"


async def test_a_heavy_request_becomes_the_same_chat_as_a_light_one(serving, monkeypatch):
    forks = []
    run_forked = offload.run_forked
    monkeypatch.setattr(offload, "run_forked", lambda *how: forks.append(1) or run_forked(*how))
    async with serving() as frontend:
        first = await frontend.ask({"input": "Hello"})
        tools = [{"type": "namespace", "name": "fs", "tools": [{"type": "custom", "name": "write"}]}]
        reference = {"type": "item_reference", "id": first["output"][0]["id"]}
        document = {"input": [reference], "previous_response_id": first["id"], "tools": tools, "instructions": "é"}
        results = []
        for padding in ({}, PADDING):
            assert not forks
            call = frontend.start(document | padding)
            sent = await frontend.sent()
            reply = completion()
            reply["choices"][0]["message"]["tool_calls"] = [{"function": {"name": "write", "arguments": "{}"}}]
            sent.reply(reply)
            response = (await frontend.ended(call)).json()
            results.append((sent.json(), response["tools"], response["output"][1]["namespace"]))
        assert forks and results[0] == results[1]


async def test_history_is_not_read_from_the_store_unless_it_fits(serving):
    async with serving() as frontend:
        stored = await frontend.ask({"input": "a" * 3 * MIB})
        frontend.budget.held += 14 * MIB
        again = frontend.start({"input": "More", "previous_response_id": stored["id"]})
        items = frontend.start(path=f"{RESPONSES}/{stored['id']}/input_items")
        assert [(await frontend.ended(call)).status for call in (again, items)] == [503, 503]
        frontend.budget.held -= 14 * MIB
        items = await frontend.ended(frontend.start(path=f"{RESPONSES}/{stored['id']}/input_items"))
        assert len(items.json()["data"][0]["content"][0]["text"]) == 3 * MIB


async def test_a_large_stream_ends_with_the_same_events_and_waits_for_its_reader(serving):
    async with serving() as frontend:
        call = frontend.start({"input": "Hello", "stream": True})
        sent = await frontend.sent()
        sent.send(b"".join(scored_chunks(10)))
        assert call.body.count(b"event: response.output_text.delta") == 0  # So much at once takes several turns.
        await frontend.until(lambda: call.body.count(b"event: response.output_text.delta") == 10)
        assert frontend.budget.held > run.LARGE_OUTPUT_BYTES
        call.connection.pause_writing()
        size = len(call.body)
        sent.finish()
        await frontend.until(lambda: frontend.budget.held > 4 * MIB and not frontend.rig.proxy.exchanges)
        assert len(call.body) == size
        call.connection.resume_writing()
        response = checked_events((await frontend.ended(call)).body)[-1].response
        assert (response.status, len(response.output[0].content[0].logprobs)) == ("completed", 10)
        stored = await frontend.ended(frontend.start(path=f"{RESPONSES}/{response.id}"))
        assert stored.json()["output"][0]["content"][0]["text"] == "a" * 10


async def test_a_reply_that_outgrows_the_budget_fails_with_that_cause_and_stops_its_engine(serving):
    async with serving() as frontend:
        call = frontend.start({"input": "Hello", "stream": True})
        sent = await frontend.sent()
        frontend.budget.held += 17 * MIB
        sent.send(*scored_chunks(20))
        await frontend.ended(call)
        frontend.budget.held -= 17 * MIB
        assert "http.body_budget_bytes" in checked_events(call.body)[-2].response.error.message
        assert not frontend.rig.running


async def test_what_a_response_repeats_of_its_request_has_a_limit(serving, monkeypatch):
    monkeypatch.setattr(translation, "MAX_ECHOED_BYTES", 5000)
    async with serving() as frontend:
        call = await frontend.ended(frontend.start({"input": "Hello", "instructions": "a" * 5000}))
        assert call.status == 413 and b"Move long text to `input`" in call.body


async def test_the_replies_of_a_split_request_are_claimed_and_joined_in_order(serving):
    async with serving(engine("p", "sglang", role="context"), engine("d", "sglang", role="generation")) as frontend:
        call = frontend.start(chat(n=3, seed=0), CHAT)
        await frontend.sent()
        for sent in reversed(frontend.rig.running.copy()):
            if sent.worker == "d" and sent.json()["seed"] == 0:
                assert frontend.budget.held > 2 * MIB
            sent.reply(completion(str(sent.json()["seed"]) * (MIB if sent.worker == "d" else 1)))
        choices = (await frontend.ended(call)).json()["choices"]
        assert [(each["index"], each["message"]["content"]) for each in choices] == [
            (n, str(n) * MIB) for n in range(3)
        ]


async def test_an_abort_inside_a_large_reply_of_a_split_request_is_no_success(serving):
    async with serving(engine("p", "sglang", role="context"), engine("d", "sglang", role="generation")) as frontend:
        call = frontend.start(chat(n=2), CHAT)

        def answer():
            for sent in frontend.rig.running.copy():
                sent.reply(completion("a" * MIB, "abort") if sent.worker == "d" else completion())
            return call.ended

        await frontend.until(answer)
        assert call.status == 503 and b"aborted" in call.body


@pytest.mark.parametrize("padding", [{}, PADDING], ids=["light", "heavy"])
@pytest.mark.parametrize("ending", ["reply", "error", "failure", "hang-up", "early hang-up"])
@pytest.mark.parametrize(
    ("path", "document"),
    [
        (RESPONSES, {"input": "Hello"}),
        (RESPONSES, {"input": "Hello", "stream": True, "background": True}),
        (RESPONSES, {"input": "Hello", "previous_response_id": "none"}),
        (CHAT, chat(n=2)),
        ("/v1/images/edits", {"prompt": "a"}),
        ("/v1/videos", {"prompt": "a"}),
    ],
)
async def test_every_ending_gives_the_claim_back(serving, path, document, ending, padding):
    async with serving(engine("p", role="context"), engine("d", role="generation")) as frontend:
        rig = frontend.rig
        call = frontend.start(document | padding, path)
        if ending == "early hang-up":
            await rig.settle()
        else:
            await frontend.until(lambda: rig.running or call.ended)
        if "hang-up" in ending:
            call.connection.connection_lost(None)

        def answer():
            for sent in rig.running[:1]:
                if ending == "failure":
                    sent.fail(Fault.BROKEN)
                elif ending == "error":
                    sent.reply({"error": {"message": "no"}}, 400)
                elif sent.stream:
                    sent.finish(chunk("Hi"))
                else:
                    sent.reply(completion(finish="length", kv_transfer_params={"a": 1}))
            return not (rig.proxy.exchanges or len(frontend.runs) or frontend.gateway.cycles)

        await frontend.until(answer)
