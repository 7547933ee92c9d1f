"""The generation path through the real CLI, on the `sim` engine, whose text is known in advance."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import psutil
import pytest
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from tests.support.fleet import Fleet, wait_until
from tests.support.held_memory import wait_until_nothing_is_held
from tests.support.supervised_fleet import ROOT
from tests.support.tiny_model import write_tiny_model

HI = [{"role": "user", "content": "héllo 🙂"}]
MESSAGE = [{"role": "user", "content": "a message"}]


def start(directory, model_dir, *flags):
    config = {"engine_options": {"decode_tokens_per_second": 400}}
    return Fleet(directory, "--model", model_dir, "--engine", "sim", *flags, config=config)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, model_dir):
    with start(tmp_path_factory.mktemp("fleet"), model_dir, "--generators", 2) as fleet:
        fleet.model = fleet.openai().models.list().data[0].id
        yield fleet
        wait_until_nothing_is_held(fleet)


@pytest.fixture(scope="module")
def expected(model_dir):
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    return lambda prompt, count: tokenizer.decode(continuation(model_dir, tokenizer.encode(prompt).ids, count))


def pid_of(fleet, name):
    return next(process["pid"] for process in fleet.status()["processes"] if process["name"] == name)


def running(fleet):
    """The sequences that generators are really decoding, whatever the coordinator believes."""
    return fleet.metric("fleet_generator_batch_size")


def test_the_anthropic_client_gets_messages_token_counts_models_and_errors(fleet, expected):
    text = expected("<|im_start|>user\na message<|im_end|>\n<|im_start|>assistant\n", 20)
    client = fleet.anthropic()
    (model,) = client.models.list()
    assert (model.type, model.display_name, model.created_at.year > 1969) == ("model", fleet.model, True)
    request = {"model": fleet.model, "messages": MESSAGE}
    whole = client.messages.create(**request, max_tokens=20)
    with client.messages.stream(**request, max_tokens=20) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        usage = message.usage
        assert (message.content[0].text, message.stop_reason, usage.output_tokens) == (text, "max_tokens", 20)
        assert (
            usage.input_tokens + usage.cache_read_input_tokens == client.messages.count_tokens(**request).input_tokens
        )
    stopped = client.messages.create(**request, max_tokens=20, stop_sequences=[text[-6:]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[-6:])
    with pytest.raises(anthropic.NotFoundError) as refusal:
        client.models.retrieve("absent")
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "not_found_error")


def test_a_message_survives_its_generator(fleet, expected):
    text = expected("<|im_start|>user\na message<|im_end|>\n<|im_start|>assistant\n", 400)
    resumptions = fleet.metric("fleet_resumptions_total")
    with fleet.anthropic().messages.stream(model=fleet.model, messages=MESSAGE, max_tokens=400) as stream:
        next(stream.text_stream)
        os.kill(pid_of(fleet, stream.response.headers["x-fleet-worker"]), signal.SIGKILL)
        assert [block.text for block in stream.get_final_message().content] == [text]
    wait_until(lambda: fleet.metric("fleet_resumptions_total") == resumptions + 1, "the resumption to be counted")
    fleet.wait_ready()


def test_the_openai_client_gets_chat_with_usage_and_cache_hits(fleet, expected):
    text = expected("<|im_start|>user\nhéllo 🙂<|im_end|>\n<|im_start|>assistant\n", 20)
    chat = fleet.openai().chat.completions
    whole = chat.create(model=fleet.model, messages=HI, max_completion_tokens=20)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    counted = fleet.http.post("/tokenize", json={"model": fleet.model, "messages": HI}).json()
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (counted["count"], 20)

    plain = list(chat.create(model=fleet.model, messages=HI, max_tokens=20, stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in plain) == text

    def cached_tokens():
        options = {"include_usage": True}
        *_, last = chat.create(model=fleet.model, messages=HI, max_tokens=1, stream=True, stream_options=options)
        assert last.choices == []
        return last.usage.prompt_tokens_details.cached_tokens

    # Of three requests, at least one finds a generator that has seen the prompt.
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert max(cached_tokens(), cached_tokens()) == 16


def test_a_batch_with_a_stop_string_and_logprobs(fleet, expected):
    texts = [expected(prompt, 30) for prompt in ("a", "b")]
    stop = texts[0][40:52]
    reply = fleet.openai().completions.create(
        model=fleet.model, prompt=["a", "b"], n=2, max_tokens=30, stop=stop, logprobs=1
    )
    assert [choice.text for choice in reply.choices] == [text.partition(stop)[0] for text in texts for _ in range(2)]
    assert all("".join(choice.logprobs.tokens).startswith(choice.text) for choice in reply.choices)


@pytest.mark.parametrize(
    ("extra", "param"),
    [({"response_format": {"type": "yaml"}}, "response_format"), ({"max_tokens": 10**6}, "max_tokens")],
)
def test_a_refusal_reaches_the_client_with_its_parameter(fleet, extra, param):
    with pytest.raises(openai.BadRequestError) as caught:
        fleet.openai().chat.completions.create(model=fleet.model, messages=HI, stream=True, **extra)
    assert caught.value.param == param


@pytest.mark.parametrize("cause", ["hang-up", "frontend killed"])
def test_generation_stops_when_nobody_can_read_it(fleet, cause):
    body = {"model": fleet.model, "prompt": "a", "max_tokens": 100000, "n": 3, "stream": True}
    with (
        httpx.Client(trust_env=False) as client,
        client.stream("POST", f"{fleet.url}/v1/completions", json=body) as reply,
    ):
        wait_until(lambda: running(fleet) == 3, "three running sequences")
        if cause == "frontend killed":
            os.kill(pid_of(fleet, "frontend-" + reply.headers["x-fleet-frontend"].rpartition("-")[2]), signal.SIGKILL)
        else:
            reply.close()
    # A draining generator exits only once it holds no sequence, be it running or waiting for credit.
    generator = psutil.Process(pid_of(fleet, reply.headers["x-fleet-worker"]))
    generator.terminate()
    wait_until(lambda: not generator.is_running(), "the generator to have nothing left")
    wait_until(lambda: generator.pid not in fleet.pids("generator"), "the exit to be seen")
    fleet.wait_idle()
    fleet.wait_ready()


def test_a_client_that_does_not_read_holds_back_only_its_own_request(fleet, expected):
    body = {"prompt": "a", "max_tokens": 100000, "n": 32, "logprobs": 1, "stream": True}
    with fleet.http.stream("POST", "/v1/completions", json=body) as reply:
        wait_until(lambda: running(fleet) > 0, "it to start")
        wait_until(lambda: running(fleet) == 0, "it to be held back")
        for prompt in "bcd":
            other = fleet.http.post("/v1/completions", json={"prompt": prompt})
            assert other.json()["choices"][0]["text"] == expected(prompt, 16)
        chunks = reply.iter_raw(2**20)
        wait_until(lambda: next(chunks) and running(fleet) > 0, "it to go on")
    fleet.wait_idle()


def read_through_a_kill(fleet, victim):
    """Returns the events of a stream of four choices, during which `victim` (by default, its generator) is killed."""
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 400, "stream": True, "stream_options": {"include_usage": True}}
    lines, pids = [], {process["name"]: process["pid"] for process in fleet.status()["processes"]}
    with fleet.http.stream("POST", "/v1/completions", json=body) as reply:
        pid = pids[victim or reply.headers["x-fleet-worker"]]
        for line in filter(None, reply.iter_lines()):
            lines.append(line.removeprefix("data: "))
            if len(lines) == 20:
                os.kill(pid, signal.SIGKILL)
    assert lines.pop() == "[DONE]"
    return [json.loads(line) for line in lines]


def check_resumed_stream(fleet, expected, victim=None):
    before = fleet.metric("fleet_resumptions_total")
    *chunks, last = read_through_a_kill(fleet, victim)
    choices = [chunk["choices"][0] for chunk in chunks]
    for index, prompt in enumerate("aabb"):
        assert "".join(choice["text"] for choice in choices if choice["index"] == index) == expected(prompt, 400)
    assert {chunk["id"] for chunk in chunks} == {last["id"]}
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (2, 1600)
    wait_until(lambda: fleet.metric("fleet_resumptions_total") == before + 1, "the resumption to be counted")
    fleet.wait_idle()
    fleet.wait_ready()


@pytest.mark.parametrize("victim", [None, "proxy"], ids=["generator", "proxy"])
def test_a_stream_resumes_with_no_gap_or_repeat(fleet, expected, victim):
    check_resumed_stream(fleet, expected, victim)


def test_a_stream_resumes_on_its_own_restarted_generator(tmp_path, model_dir, expected):
    with start(tmp_path, model_dir, "--generators", 1) as fleet:
        check_resumed_stream(fleet, expected)


def test_a_whole_reply_survives_its_generator(fleet, expected):
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(fleet.http.post, "/v1/completions", json={"prompt": "c", "n": 2, "max_tokens": 900})
        wait_until(lambda: running(fleet) == 2, "both sequences to run")
        (busy,) = (worker["id"] for worker in fleet.status()["workers"] if worker["in_flight"])
        os.kill(pid_of(fleet, busy), signal.SIGKILL)
        assert [choice["text"] for choice in reply.result().json()["choices"]] == [expected("c", 900)] * 2
    assert reply.result().headers["x-fleet-worker"] != busy
    fleet.wait_ready()


def test_a_request_that_gets_further_outlives_more_crashes_than_one_that_causes_them(tmp_path, model_dir):
    body = {"max_tokens": 150, "temperature": 0, "ignore_eos": True}
    gate = tmp_path / "gate"
    for token in (50, 100):
        (tmp_path / str(token)).touch()
    config = {"relay": {"attempts": 2}, "engine_options": {"always": 280, "gate": str(gate), "once": str(tmp_path)}}
    flags = ["--model", model_dir, "--engine", "tests.support.custom_engines:Crashing"]
    with Fleet(tmp_path, *flags, config=config, env={"PYTHONPATH": str(ROOT)}) as fleet:
        survivor = fleet.http.post("/v1/completions", json={**body, "prompt": [10]})
        assert survivor.json()["usage"]["completion_tokens"] == 150
        with fleet.http.stream("POST", "/v1/completions", json={**body, "prompt": [279], "stream": True}) as reply:
            lines = reply.iter_lines()
            # Crash only after the first token has arrived. If the crash lost it, the next attempt would get further.
            next(lines)
            gate.touch()
            assert "given up" in "".join(lines)
        wait_until(lambda: fleet.log().count("generator-0 exited") == 4, "two crashes for each")


def test_a_disaggregated_batch_resumes_through_a_new_hand_off(tmp_path, model_dir, expected):
    with start(tmp_path, model_dir, "--prefill-generators", 1, "--decode-generators", 1) as fleet:
        check_resumed_stream(fleet, expected)
        assert fleet.metric("fleet_kv_transfer_bytes_total") > 0


def test_a_broken_template_ends_the_start_with_its_cause(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% endfor %}")
    with Fleet(tmp_path, "--model", model, "--engine", "sim", wait=False) as fleet:
        assert fleet.process.wait(60) != 0
        assert "chat template" in fleet.log() and "endfor" in fleet.log() and "Traceback" not in fleet.log()
