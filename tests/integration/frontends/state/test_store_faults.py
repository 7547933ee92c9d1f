"""A fleet on generators whose SQLite store breaks: stored state reports it, and inference goes on."""

import resource
import shutil

import openai
import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.media_engine import MediaEngine
from tests.support.state_clients import client_per_frontend, config_for
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def engine():
    with MediaEngine("films") as engine:
        yield engine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, engine):
    directory = tmp_path_factory.mktemp("fleet")
    flags = ["--model", write_tiny_model(directory / "model"), "--engine", "sim", "--generators", 1]
    with Fleet(directory, *flags, config=config_for(None, upstreams=[engine.url])) as fleet:
        wait_until(lambda: all(worker["state"] == "healthy" for worker in fleet.status()["workers"]), "all workers")
        yield fleet


@pytest.fixture
def client(fleet):
    with client_per_frontend(fleet) as clients:
        yield clients[0]


@pytest.fixture
def ask(client):
    model = next(model.id for model in client.models.list() if model.id != "films")
    return {"model": model, "temperature": 0}


def chat(client, ask, *texts):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return client.chat.completions.create(**ask, messages=messages, max_tokens=6).choices[0].message.content


def test_a_damaged_store_fails_only_its_routes_until_it_is_moved(fleet, client, ask, engine):
    shutil.rmtree(fleet.directory / "state", ignore_errors=True)
    (fleet.directory / "state").mkdir()
    (fleet.directory / "state/store.sqlite").write_bytes(b"not a database" * 1000)
    engine.reset()
    for attempt in (
        lambda: client.responses.create(**ask, input="Hi"),
        lambda: client.responses.create(**ask, input="Hi", stream=True),
        lambda: client.responses.retrieve("resp_1"),
        lambda: client.post("/videos", body={"model": "films"}, cast_to=object),
    ):
        with pytest.raises(openai.InternalServerError, match="is damaged"):
            attempt()
    assert engine.jobs == {}
    assert client.images.generate(model="films", prompt="x").data[0].url
    unstored = client.responses.create(**ask, input="Hi", store=False, max_output_tokens=6)
    assert unstored.output_text == chat(client, ask, "Hi")
    assert "store.sqlite" in fleet.log()
    shutil.move(fleet.directory / "state/store.sqlite", fleet.directory / "damaged")
    assert client.responses.create(**ask, input="Hi", max_output_tokens=6).output_text == unstored.output_text


def test_a_conversation_on_generators_equals_the_same_chat(client, ask):
    first = client.responses.create(**ask, input="Tell me more. " * 20, max_output_tokens=6)
    *_, last = client.responses.create(
        **ask, input="Go on", previous_response_id=first.id, max_output_tokens=6, stream=True
    )
    assert last.response.output_text == chat(client, ask, "Tell me more. " * 20, first.output_text, "Go on")
    assert last.response.usage.input_tokens_details.cached_tokens > 0


def test_a_full_disk_fails_only_writes_and_only_while_it_lasts(fleet, client, ask, engine):
    def limit_files(size):
        for pid in fleet.pids("frontend"):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    kept = client.responses.create(**ask, input="Hi", max_output_tokens=6)
    engine.reset()
    limit_files(4096)
    try:
        for attempt in (
            lambda: client.post("/videos", body={"model": "films"}, cast_to=object),
            lambda: client.responses.create(**ask, input="Hi", max_output_tokens=6),
        ):
            with pytest.raises(openai.InternalServerError, match="disk is full") as raised:
                attempt()
            assert raised.value.status_code == 507
        assert ([method for method, _, _ in engine.calls], engine.jobs) == (["POST", "DELETE"], {})
        assert chat(client, ask, "Hi") == kept.output_text
        assert client.responses.retrieve(kept.id) == kept
    finally:
        limit_files(resource.RLIM_INFINITY)
    assert client.responses.create(**ask, input="Hi", previous_response_id=kept.id, max_output_tokens=6).output_text
