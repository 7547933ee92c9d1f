"""The Responses API in front of a real engine, compared with chat completions sent to it directly."""

import openai
import pydantic
import pytest

from tests.support.fleet import Fleet
from tests.support.llamacpp import MODEL, running_llama

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
# llama.cpp repeats itself exactly only without its prompt cache.
GREEDY = {"model": MODEL, "temperature": 0, "extra_body": {"cache_prompt": False}}


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    directory = tmp_path_factory.mktemp("responses")
    with running_llama(directory / "llama.log") as llama, Fleet(directory, "--upstream", llama.url) as fleet:
        yield fleet.openai(), openai.OpenAI(base_url=f"{llama.url}/v1", api_key="unused", max_retries=0)


def test_a_conversation_equals_the_same_chat(clients):
    fleet, direct = clients
    first = fleet.responses.create(**GREEDY, input="Name a fruit.", max_output_tokens=12)
    *_, last = fleet.responses.create(
        **GREEDY, input="Its colour?", previous_response_id=first.id, max_output_tokens=12, top_logprobs=2, stream=True
    )
    turns = [("user", "Name a fruit."), ("assistant", first.output_text), ("user", "Its colour?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    chat = direct.chat.completions.create(**GREEDY, messages=messages, max_tokens=12)
    assert last.response.output_text == chat.choices[0].message.content
    assert last.response.usage.total_tokens == chat.usage.total_tokens
    assert "".join(entry.token for entry in last.response.output[0].content[0].logprobs) == last.response.output_text


def test_structured_output_is_enforced_by_the_engine(clients):
    class Verdict(pydantic.BaseModel):
        is_fruit: bool

    with clients[0].responses.stream(**GREEDY, input="Apple?", text_format=Verdict, max_output_tokens=60) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)
