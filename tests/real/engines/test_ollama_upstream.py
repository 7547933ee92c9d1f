"""Fleet in front of a real Ollama that is already running."""

import pytest

from tests.support.http import CHAT, COMPLETIONS
from tests.support.real_engines import MODEL
from tests.support.real_fleet import RealFleet
from tests.support.real_requests import MESSAGES, STREAM, answer, assert_same_reply, counting, text_of

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, shared_engines):
    with RealFleet(tmp_path_factory.mktemp("fleet"), *shared_engines.get("ollama")) as fleet:
        yield fleet


def test_it_is_recognised_and_its_model_listed(fleet, ollama):
    assert [(worker["engine"], worker["version"]) for worker in fleet.workers()] == [("ollama", "0.24.0")]
    assert [card.id for card in fleet.openai().models.list()] == [ollama.model]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {}),
        (CHAT, STREAM),
        (COMPLETIONS, {}),
        (COMPLETIONS, STREAM),
        (MESSAGES, {}),
        (MESSAGES, {"stream": True}),
    ],
)
def test_a_reply_equals_its_own(fleet, ollama, path, fields):
    body = counting(path, 4, model=ollama.model, **fields)
    relayed = fleet.http.post(path, json=body)
    assert relayed.status_code == 200, relayed.text
    assert_same_reply(relayed, ollama.http.post(path, json=body))


def test_a_stream_has_no_usage_unless_the_client_asks(fleet, ollama):
    body = counting(CHAT, 4, model=ollama.model, stream=True)
    assert_same_reply(fleet.http.post(CHAT, json=body), ollama.http.post(CHAT, json=body))


def test_a_response_has_the_chats_text(fleet, ollama):
    body = counting(CHAT, 4, model=ollama.model)
    response = fleet.openai().responses.create(
        model=ollama.model, input=body["messages"], max_output_tokens=4, temperature=0
    )
    assert response.output_text == text_of(answer(ollama.http, CHAT, body))


def test_the_model_may_be_named_without_its_tag_or_left_out(fleet, ollama):
    body = counting(CHAT, 2, model=MODEL)
    expected = text_of(answer(ollama.http, CHAT, body))
    assert text_of(answer(fleet.http, CHAT, body)) == expected
    del body["model"]
    assert text_of(answer(fleet.http, CHAT, body)) == expected


def test_its_admin_routes_are_refused(fleet):
    for path in ("/api/copy", "/api/create"):
        reply = fleet.http.post(path, json={"model": MODEL})
        assert (reply.status_code, "x-fleet-worker" in reply.headers) == (404, False), path
