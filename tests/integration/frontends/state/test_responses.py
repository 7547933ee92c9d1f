"""The Responses API through a real fleet, with the `openai` client. These also run on PostgreSQL."""

import json
import os
import signal
import threading
import time

import httpx
import openai
import pydantic
import pytest

from frontends.store.store import LEASE_SECONDS
from tests.support.engine import DONE, LAST_CHUNK, MODEL, SSE_HEAD, Engine, chunk, event, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.state_clients import as_bob, client_per_frontend, config_for, once_steady
from tests.support.store_access import on_store

TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


def says(finish_reason="stop", **message):
    def script(visit):
        if json.loads(visit.body)["stream"]:
            choices = [{"index": 0, "delta": message, "finish_reason": finish_reason}]
            visit.send(SSE_HEAD + chunk(event({"choices": choices}) + DONE) + LAST_CHUNK)
        else:
            visit.send_json({"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})

    return script


def held(gate, script):
    def waiting(visit):
        while not gate.is_set():
            if visit.wait_for_hang_up(0.02):
                return
        script(visit)

    return waiting


def starts_and_stalls(visit):
    visit.generate(stop_after=2)
    visit.wait_for_hang_up()


def ended(client, response_id):
    def poll():
        response = client.responses.retrieve(response_id)
        return response if response.status not in ("queued", "in_progress") else None

    return wait_until(poll, "the response to end")


def until(stream, kind):
    return next(item for item in stream if item.type == kind)


class TestResponses:
    @pytest.fixture(scope="class")
    @staticmethod
    def running(tmp_path_factory, new_store_url):
        config = config_for(new_store_url(), aliases={"nickname": MODEL}, drain_timeout=60)
        with (
            Engine() as engine,
            Fleet(tmp_path_factory.mktemp("fleet"), "--upstream", engine.url, config=config) as fleet,
        ):
            yield fleet, engine

    @pytest.fixture
    def fleet(self, running):
        return running[0]

    @pytest.fixture
    def engine(self, running):
        running[1].reset()
        return running[1]

    @pytest.fixture
    def clients(self, fleet, engine):
        with client_per_frontend(fleet) as clients:
            yield clients
        fleet.wait_idle()

    def test_a_response_made_on_one_frontend_is_read_on_another(self, clients, fleet):
        counted = fleet.metric("fleet_requests_total", route="/v1/responses")
        raw = clients[0].responses.with_raw_response.create(
            model="nickname", input="Hi there", max_output_tokens=5, metadata={"k": "v"}
        )
        response = raw.parse()
        assert response.output_text == expected_text("Hi there", 5)
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens, response.metadata) == (2, 5, {"k": "v"})
        assert raw.headers["x-fleet-worker"] == fleet.status()["workers"][0]["id"]
        assert clients[1].responses.retrieve(response.id) == response
        wait_until(lambda: fleet.metric("fleet_requests_total", route="/v1/responses") == counted + 1, "one count")

    def test_a_stream_is_stored_by_the_time_that_it_ends(self, clients):
        text = ""
        for item in clients[0].responses.create(model=MODEL, input="Hi", max_output_tokens=30, stream=True):
            text += item.delta if item.type == "response.output_text.delta" else ""
            if item.type == "response.incomplete":
                assert clients[1].responses.retrieve(item.response.id) == item.response
        assert (text, item.response.usage.output_tokens) == (expected_text("Hi", 30), 30)

    def test_the_clients_stream_helper_parses_structured_output(self, clients, engine):
        class City(pydantic.BaseModel):
            name: str

        engine.scripts.append(says(content='{"name": "Oslo"}', reasoning_content="Norway."))
        with clients[0].responses.stream(model=MODEL, input="A city", text_format=City) as stream:
            final = stream.get_final_response()
        assert (final.output_parsed, final.output[0].content[0].text) == (City(name="Oslo"), "Norway.")
        assert engine.seen[0].json["response_format"]["json_schema"]["name"] == "City"

    def test_a_conversation_with_a_tool_moves_between_frontends(self, clients, engine):
        call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"at":"Oslo"}'}}
        engine.scripts += [says("tool_calls", tool_calls=[call]), says(content="Rain."), says(content="Yes.")]
        first = clients[0].responses.create(model=MODEL, input="Weather?", instructions="Old.", tools=[TOOL])
        result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "wet"}
        second = clients[1].responses.create(model=MODEL, input=[result], previous_response_id=first.id)
        clients[1].responses.delete(first.id)
        clients[0].responses.create(model=MODEL, input="Sure?", instructions="New.", previous_response_id=second.id)
        assert engine.seen[-1].json["messages"] == [
            {"role": "system", "content": "New."},
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": "wet"},
            {"role": "assistant", "content": "Rain."},
            {"role": "user", "content": "Sure?"},
        ]
        with pytest.raises(openai.NotFoundError, match="No previous response"):
            clients[0].responses.create(model=MODEL, input="Again", previous_response_id=first.id)

    def test_earlier_output_comes_back_by_value_or_by_reference(self, clients, engine):
        first = clients[0].responses.create(model=MODEL, input="Hi")
        for item in (first.output[0], {"type": "item_reference", "id": first.output[0].id}):
            clients[1].responses.create(model=MODEL, input=[item, {"role": "user", "content": "More"}], store=False)
            assert engine.seen[-1].json["messages"][0] == {"role": "assistant", "content": first.output_text}

    def test_references_cannot_multiply_a_request_beyond_the_body_limit(self, fleet, clients):
        large = clients[0].responses.create(model=MODEL, input="x" * 2**20)
        (item,) = clients[0].responses.input_items.list(large.id)
        body = {"input": [{"type": "item_reference", "id": item.id}] * 20_000}
        reply = fleet.http.post("/v1/responses", json=body, headers={"authorization": "Bearer key-of-alice"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "too_large")

    def test_input_items_are_listed_in_pages(self, clients):
        texts = [f"turn {number}" for number in range(5)]
        response = clients[0].responses.create(model=MODEL, input=[{"role": "user", "content": t} for t in texts])
        for order, expected in [("asc", texts), ("desc", texts[::-1])]:
            items = clients[1].responses.input_items.list(response.id, limit=2, order=order)
            assert [item.content[0].text for item in items] == expected
        with pytest.raises(openai.BadRequestError, match="limit"):
            clients[1].responses.input_items.list(response.id, limit=0)

    def test_one_key_cannot_touch_anothers_responses(self, clients):
        response = clients[0].responses.create(model=MODEL, input="Secret")
        bob = as_bob(clients[1]).responses
        for attempt in (
            *(bob.retrieve, bob.delete, bob.cancel, bob.input_items.list),
            lambda name: bob.create(model=MODEL, input="x", previous_response_id=name),
            lambda _: bob.create(model=MODEL, input=[{"type": "item_reference", "id": response.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt(response.id)
        assert clients[1].responses.retrieve(response.id) == response

    def test_an_unstored_response_and_odd_ids_are_not_found(self, clients):
        response = clients[0].responses.create(model=MODEL, input="Hi", store=False)
        for name in (response.id, "\0", "é'%s", "x" * 3000):
            with pytest.raises(openai.NotFoundError):
                clients[0].responses.retrieve(name)

    def test_json_that_curl_labels_a_form_is_accepted(self, fleet, engine):
        headers = {"authorization": "Bearer key-of-bob", "content-type": "application/x-www-form-urlencoded"}
        reply = fleet.http.post("/v1/responses", content='{"input": "Hi"}', headers=headers)
        assert reply.json()["model"] == MODEL
        assert engine.seen[0].headers.get_all("content-type") == ["application/json"]

    @pytest.mark.parametrize("stream", [False, True])
    def test_an_engines_refusal_passes_unchanged_and_stores_nothing(self, clients, engine, fleet, stream):
        def newest():
            return on_store(fleet, lambda store: store.page("response", "alice", None, 1, False))

        before = newest()
        engine.scripts.append(lambda visit: visit.send_json({"error": {"message": "too long", "x": 1}}, 400))
        with pytest.raises(openai.BadRequestError) as raised:
            clients[0].responses.create(model=MODEL, input="Hi", stream=stream)
        assert (raised.value.body, newest()) == ({"message": "too long", "x": 1}, before)

    @pytest.mark.parametrize("name", ["input_tokens", "compact"])
    def test_a_route_that_is_not_served_says_so(self, clients, name):
        with pytest.raises(openai.NotFoundError, match=f"/v1/responses/{name} is not supported"):
            clients[0].post(f"/responses/{name}", cast_to=object, body={"model": MODEL, "input": "Hi"})

    def test_a_cut_stream_raises_and_is_stored_as_failed(self, clients, engine):
        engine.default_script = lambda visit: (visit.generate(stop_after=2), visit.hang_up())
        stream = clients[0].responses.create(model=MODEL, input="Hi", tools=[TOOL], stream=True)
        response_id = next(stream).response.id
        with pytest.raises(openai.APIError, match="failed"):
            list(stream)
        stored = clients[1].responses.retrieve(response_id)
        assert (stored.status, stored.output_text) == ("failed", expected_text("Hi", 2))

    def test_a_hang_up_stops_the_engine_and_cancels_the_response(self, clients, engine):
        engine.default_script = starts_and_stalls
        with clients[0].responses.create(model=MODEL, input="Hi", stream=True) as stream:
            response_id = next(stream).response.id
            until(stream, "response.output_text.delta")
        wait_until(lambda: engine.running == 0, "the engine to stop")
        assert ended(clients[1], response_id).status == "cancelled"
        engine.default_script = lambda visit: visit.wait_for_hang_up()
        with pytest.raises(openai.APITimeoutError):
            clients[0].responses.create(model=MODEL, input="Hi", timeout=httpx.Timeout(10, read=0.3))
        wait_until(lambda: engine.running == 0, "the engine to stop")

    def test_a_client_that_does_not_read_holds_the_engine_back(self, clients, engine):
        sent = []

        def flood(visit):
            visit.send(SSE_HEAD)
            for number in range(2000):
                visit.send(chunk(event({"choices": [{"delta": {"content": "x" * 2**16}}]})))
                sent.append(number)

        engine.scripts.append(flood)
        with clients[0].responses.create(model=MODEL, input="Hi", stream=True, store=False):
            assert once_steady(lambda: len(sent)) < 1000

    def test_a_background_response_is_polled_to_its_end(self, clients, engine):
        engine.scripts.append(held(gate := threading.Event(), says(content="Done.")))
        response = clients[0].responses.create(model=MODEL, input="Hi", background=True)
        assert (response.status, clients[1].responses.retrieve(response.id).status) == ("queued", "in_progress")
        with pytest.raises(openai.BadRequestError, match="still in progress"):
            clients[1].responses.create(model=MODEL, input="Next", previous_response_id=response.id)
        gate.set()
        assert ended(clients[1], response.id).output_text == "Done."
        assert clients[1].responses.cancel(response.id).status == "completed"

    def test_a_background_response_reports_a_bad_model_at_once_and_an_engines_error_later(self, clients, engine):
        with pytest.raises(openai.NotFoundError, match=MODEL):
            clients[0].responses.create(model="other", input="Hi", background=True)
        engine.scripts.append(lambda visit: visit.send_json({"error": {"message": "too long"}}, 400))
        response = ended(clients[1], clients[0].responses.create(model=MODEL, input="Hi", background=True).id)
        assert (response.status, response.error.message) == ("failed", "too long")

    def test_a_background_stream_goes_on_without_its_client(self, clients, engine):
        engine.scripts.append(held(gate := threading.Event(), says(content="Done.")))
        with clients[0].responses.create(model=MODEL, input="Hi", background=True, stream=True) as stream:
            response_id = until(stream, "response.queued").response.id
        clients[0].models.list()
        gate.set()
        assert ended(clients[1], response_id).output_text == "Done."

    def test_a_cancel_on_another_frontend_stops_the_engine(self, clients, engine):
        engine.default_script = starts_and_stalls
        stream = clients[0].responses.create(model=MODEL, input="Hi", background=True, stream=True)
        response_id = next(stream).response.id
        until(stream, "response.output_text.delta")
        assert [clients[1].responses.cancel(response_id).status for _ in range(2)] == ["cancelled"] * 2
        assert list(stream)[-1].response.status == "cancelled"
        wait_until(lambda: engine.running == 0, "the engine to stop")
        assert clients[1].responses.retrieve(response_id).status == "cancelled"

    def test_a_late_completion_does_not_bring_back_a_deleted_response(self, clients, engine):
        engine.scripts.append(held(gate := threading.Event(), says(content="Late.")))
        stream = clients[0].responses.create(model=MODEL, input="Hi", background=True, stream=True)
        response_id = next(stream).response.id
        wait_until(lambda: engine.running, "the engine to start")
        clients[1].responses.delete(response_id)
        gate.set()
        assert list(stream)[-1].response.status == "cancelled"
        for client in clients:
            with pytest.raises(openai.NotFoundError):
                client.responses.retrieve(response_id)

    def test_a_running_response_keeps_its_lease_and_a_killed_frontends_fails(self, clients, engine, fleet):
        def record_in(seconds):
            return on_store(fleet, lambda store: store.get("response", "alice", response.id), seconds)

        engine.default_script = lambda visit: visit.wait_for_hang_up()
        response = clients[0].responses.create(model=MODEL, input="Hi", background=True)
        first_expiry = time.time() + LEASE_SECONDS
        wait_until(lambda: not record_in(first_expiry - time.time() + 1).abandoned, "a renewal")
        victim = fleet.pids("frontend")[0]
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: engine.running == 0, "the engine to stop")
        # A renewal by a clock that is behind saves waiting for the lease to run out.
        serial = record_in(0).serial
        on_store(fleet, lambda store: store.still_running([serial], renew=True), -LEASE_SECONDS)
        failed = ended(clients[1], response.id)
        assert (failed.status, failed.error.code) == ("failed", "server_error")
        wait_until(lambda: len(set(fleet.pids("frontend")) - {victim}) == 2, "a new frontend")

    def test_a_background_response_finishes_through_a_reload(self, fleet, engine):
        engine.scripts.append(held(gate := threading.Event(), says(content="Done.")))
        old = set(fleet.pids("frontend"))
        with fleet.openai("key-of-alice") as client:
            response = client.responses.create(model=MODEL, input="Hi", background=True)
        fleet.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(pids := set(fleet.pids("frontend"))) == 2 and not pids & old, "new frontends")
        gate.set()
        with fleet.openai("key-of-alice") as client:
            assert ended(client, response.id).output_text == "Done."


class TestRestarts:
    def test_responses_outlive_a_killed_fleet_and_a_stop_fails_those_unfinished(self, tmp_path, new_store_url):
        config = config_for(new_store_url(), drain_timeout=0.2)
        with Engine() as engine:
            with Fleet(tmp_path, "--upstream", engine.url, config=config) as fleet:
                first = fleet.openai("key-of-alice").responses.create(model=MODEL, input="Hi")
                for process in fleet.tree():
                    process.kill()
            with Fleet(tmp_path, "--upstream", engine.url, config=config) as fleet:
                responses = fleet.openai("key-of-alice").responses
                assert responses.retrieve(first.id) == first
                engine.default_script = lambda visit: visit.wait_for_hang_up()
                second = responses.create(model=MODEL, input="More", previous_response_id=first.id, background=True)
                wait_until(lambda: engine.running, "the engine to start")
        assert [message["content"] for message in engine.seen[-1].json["messages"]] == ["Hi", first.output_text, "More"]
        stopped = on_store(fleet, lambda store: store.get("response", "alice", second.id)).read_body()
        assert (stopped["status"], "stopping" in stopped["error"]["message"]) == ("failed", True)
