"""Streams with reasoning or a grammar, broken at chosen events, on each engine that can go on with them."""

import contextlib

import httpx
import pytest

from tests.support.cutting_proxy import CuttingProxy
from tests.support.fleet import Fleet, wait_until
from tests.support.llamacpp import running_llama, write_gguf
from tests.support.real_engines import MODEL, RealEngine, serve_command
from tests.support.scripted_answers import documents
from tests.support.thinking_model import write_thinking_model

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

# The model thinks "Here are five fruits", and then lists them.
QUESTION = {"messages": [{"role": "user", "content": "List five fruits."}], "max_tokens": 14}
SCHEMA = {"type": "object", "properties": {"fruit": {"enum": ["apple", "banana", "cherry"]}}, "required": ["fruit"]}


class ThinkingEngine(RealEngine):
    def __init__(self, directory, name, model):
        super().__init__(directory)
        self.name = name
        self._model = ["--model-path", model, "--nccl-port", self.port + 3] if name == "sglang" else [model]

    def command(self):
        parser = {"vllm": "deepseek_r1", "sglang": "deepseek-r1"}[self.name]
        flags = [*self._model, "--served-model-name", MODEL, "--port", self.port, "--reasoning-parser", parser]
        return [*serve_command(self.name), *map(str, flags)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_thinking_model(tmp_path_factory.mktemp("thinking") / "model")


@pytest.fixture(scope="module", params=["llamacpp", "vllm", "sglang"])
def site(request, model, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    with contextlib.ExitStack() as stack:
        if request.param == "llamacpp":
            write_gguf(model, directory / "model.gguf")
            server = stack.enter_context(running_llama(directory / "log", directory / "model.gguf"))
        else:
            server = stack.enter_context(ThinkingEngine(directory, request.param, model))
        proxy = stack.enter_context(CuttingProxy(httpx.URL(server.url).port))
        fleet = stack.enter_context(Fleet(directory, config={"upstreams": proxy.urls}))
        yield fleet, proxy


@contextlib.contextmanager
def cut_after(site, events):
    fleet, proxy = site
    wait_until(lambda: all(worker["state"] == "healthy" for worker in fleet.status()["workers"]), timeout=120)
    proxy.events_left = events
    proxy.requests = b""
    yield fleet
    assert proxy.events_left is None, "the stream was not cut"


def chat(site, cut=None, **fields):
    body = QUESTION | fields | {"stream": True, "stream_options": {"include_usage": True}}
    with cut_after(site, cut) as fleet:
        chunks = documents(fleet.http.post("/v1/chat/completions", json=body).content)
    assert all("choices" in chunk for chunk in chunks), chunks[-1]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    deltas = [choice["delta"] for choice in choices]
    reasoning = "".join(delta.get("reasoning_content") or delta.get("reasoning") or "" for delta in deltas)
    text = "".join(delta.get("content") or "" for delta in deltas)
    usage = chunks[-1]["usage"]
    return reasoning, text, choices[-1]["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]


def message(site, cut=None):
    """As Anthropic's SDK assembles it."""
    options = {"model": "", "thinking": {"type": "adaptive"}, "extra_body": {"temperature": 0}}
    with cut_after(site, cut) as fleet, fleet.anthropic().messages.stream(**QUESTION, **options) as stream:
        reply = stream.get_final_message()
    thinking, text = reply.content
    return thinking.thinking, text.text, reply.stop_reason


def assert_continued(site):
    assert b"continue_final_message" in site[1].requests or b"prompt_token_ids" in site[1].requests
    assert site[1].requests.rpartition(b"POST /v1/chat/completions")[2].count(b'"max_tokens":14') == 0


def test_a_chat_goes_on_from_its_reasoning_and_from_its_text(site):
    uncut = chat(site, temperature=0)
    assert uncut[0] and uncut[1]
    for cut in (3, 8):
        assert chat(site, cut, temperature=0) == uncut
        assert_continued(site)


def test_a_message_goes_on_in_the_same_block(site):
    uncut = message(site)
    assert uncut[0] and uncut[1]
    for cut in (4, 12):
        assert message(site, cut) == uncut
        assert_continued(site)


def test_constrained_output_is_replayed(site):
    response_format = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}
    options = {"temperature": 0, "response_format": response_format}
    uncut = chat(site, **options)
    assert uncut[1].lstrip().startswith("{")
    assert chat(site, 8, **options) == uncut
