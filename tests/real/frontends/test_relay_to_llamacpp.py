"""The `openai` client, through the fleet, to two real llama.cpp servers."""

import openai
import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.llamacpp import MODEL, running_llama

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

# llama.cpp repeats itself exactly only with its prompt cache off.
GREEDY = {"model": MODEL, "temperature": 0, "extra_body": {"cache_prompt": False}}
MESSAGES = [{"role": "user", "content": "Write the numbers from 1 to 30, separated by commas. 世界 🙂"}]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def site(tmp_path):
    with (
        running_llama(tmp_path / "a.log") as first,
        running_llama(tmp_path / "b.log") as second,
        Fleet(tmp_path, "--upstream", first.url, "--upstream", second.url, "--policy", "round_robin") as fleet,
    ):
        wait_until(lambda: all(worker["state"] == "healthy" for worker in fleet.status()["workers"]))
        direct = openai.OpenAI(base_url=f"{first.url}/v1", api_key="unused", max_retries=0)
        yield fleet, direct, {server.url.removeprefix("http://"): server for server in (first, second)}


def said(chunks):
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return "".join(
        getattr(choice, "text", None) or getattr(getattr(choice, "delta", None), "content", None) or ""
        for choice in choices
    )


def test_replies_equal_those_of_direct_calls(site):
    fleet, direct, _ = site

    def replies(client):
        chat = client.chat.completions.create(messages=MESSAGES, max_tokens=12, logprobs=True, **GREEDY)
        stream = list(client.chat.completions.create(messages=MESSAGES, max_tokens=12, stream=True, **GREEDY))
        text = client.completions.create(prompt="The capital of France", max_tokens=8, **GREEDY)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.completions.create(prompt="word " * 5000, **GREEDY)
        cards = [(card.id, card.model_extra["meta"]) for card in client.models.list()]
        return chat.choices, chat.usage, [c.choices for c in stream], text.choices, refusal.value.body, cards

    expected = replies(direct)
    assert replies(fleet.openai()) == expected
    tokens = fleet.http.post("/tokenize", json={"content": "Hello there"})
    assert len(tokens.json()["tokens"]) == 2


@pytest.mark.parametrize("route", ["chat", "completion"])
def test_a_stream_outlives_the_server_that_began_it(site, route):
    fleet, direct, servers = site

    def start(client):
        if route == "chat":
            return client.chat.completions.create(messages=MESSAGES, max_tokens=40, **USAGE, **GREEDY)
        return client.completions.create(prompt="1, 2, 3, 4, 5, 6,", max_tokens=40, **USAGE, **GREEDY)

    undisturbed, stream = list(start(direct)), start(fleet.openai())
    chunks = [next(stream) for _ in range(6)]
    servers[stream.response.headers["x-fleet-worker"]].kill()
    chunks += stream
    assert said(chunks) == said(undisturbed)
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].usage.model_dump(exclude={"prompt_tokens_details"}) == undisturbed[-1].usage.model_dump(
        exclude={"prompt_tokens_details"}
    )
    assert fleet.metric("fleet_resumptions_total") == 1
