"""The same lifecycle over Fleet's own generators, with the `sim` engine."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from tests.support.disagg_fleet import events_of
from tests.support.fleet import Fleet, wait_until
from tests.support.tiny_model import write_tiny_model

PREFILL_RATE = 4000


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generators")
    model = write_tiny_model(directory / "model")
    config = {"engine_options": {"prefill_tokens_per_second": PREFILL_RATE}, "max_local_prefill": 40}
    flags = ["--model", model, "--engine", "sim", "--prefill-generators", 1, "--decode-generators", 1]
    with Fleet(directory, *flags, config=config) as running:
        running.model = model
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(autouse=True)
def settled(fleet):
    fleet.wait_ready()
    wait_until(lambda: [w["state"] for w in fleet.status()["workers"]] == ["healthy"] * 2, "healthy generators")
    yield
    fleet.wait_idle()


def prompt_of(seed, length):
    return [10 + seed, *(10 + position % 50 for position in range(length - 1))]


def expected(fleet, prompt, count):
    return Tokenizer.from_file(str(fleet.model / "tokenizer.json")).decode(continuation(fleet.model, prompt, count))


def complete(fleet, prompt, count, **body):
    reply = fleet.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": count, "stream": True, **body})
    texts = {}
    for choice in (choice for event in events_of(reply.text) for choice in event["choices"]):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    return [texts[index] for index in sorted(texts)]


def prefills(fleet):
    return [fleet.metric("fleet_prefills_total", mode=mode) for mode in ("remote", "local", "fallback")]


def wait_prefills(fleet, before, *more):
    wanted = [old + new for old, new in zip(before, more, strict=True)]
    wait_until(lambda: prefills(fleet) == wanted, f"{more} more remote, local and fallback prefills", timeout=10)


def load(fleet):
    return {worker["role"]: worker["in_flight"] for worker in fleet.status()["workers"]}


def pid_of(fleet, name):
    return next(process["pid"] for process in fleet.status()["processes"] if process["name"] == name)


def test_kv_moves_for_a_new_prompt_but_not_for_one_that_decode_holds(fleet):
    before, prompt = prefills(fleet), prompt_of(1, 320)
    assert complete(fleet, prompt, 5) == [expected(fleet, prompt, 5)]
    wait_prefills(fleet, before, 1, 0, 0)
    wait_until(lambda: fleet.metric("fleet_kv_transfer_bytes_total") > 0, "KV to be counted")
    assert complete(fleet, [*prompt, 11, 12], 5) == [expected(fleet, [*prompt, 11, 12], 5)]
    wait_prefills(fleet, before, 1, 1, 0)


def test_samples_batches_and_one_token_replies(fleet):
    before, prompts = prefills(fleet), [prompt_of(2, 100), prompt_of(3, 200)]
    assert complete(fleet, prompts, 4, n=2) == [expected(fleet, prompt, 4) for prompt in prompts for _ in range(2)]
    reply = fleet.http.post("/v1/completions", json={"prompt": prompt_of(4, 100), "max_tokens": 1}).json()
    assert reply["choices"][0]["text"] == expected(fleet, prompt_of(4, 100), 1)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (100, 1)
    wait_prefills(fleet, before, 2, 0, 0)


def test_a_hang_up_during_prefill_frees_both(fleet):
    body = json.dumps({"prompt": prompt_of(5, 30 * PREFILL_RATE), "stream": True, "max_tokens": 2}).encode()
    with socket.create_connection(("127.0.0.1", fleet.port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: f\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: load(fleet) == {"context": 1, "generation": 1}, "both legs")
    wait_until(lambda: load(fleet) == {"context": 0, "generation": 0}, "no load", timeout=10)
    wait_until(lambda: fleet.metric("fleet_generator_batch_size") == 0, "empty batches", timeout=10)


@pytest.mark.parametrize(("seed", "victim"), [(6, "prefill-0"), (7, "decode-0")])
def test_a_generator_killed_during_prefill_costs_no_request(fleet, seed, victim):
    prompt = prompt_of(seed, PREFILL_RATE)
    pid = pid_of(fleet, victim)
    os.kill(pid_of(fleet, "prefill-0"), signal.SIGSTOP)  # So that the kill cannot come too late.
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(complete, fleet, prompt, 5)
        wait_until(lambda: load(fleet) == {"context": 1, "generation": 1}, "both legs")
        os.kill(pid, signal.SIGKILL)
        if victim != "prefill-0":
            os.kill(pid_of(fleet, "prefill-0"), signal.SIGCONT)
        assert answer.result() == [expected(fleet, prompt, 5)]
    wait_until(lambda: pid_of(fleet, victim) not in (pid, None), "its successor")


def test_a_stream_resumes_through_a_new_transfer_when_decode_is_killed(fleet):
    before, prompt, text = prefills(fleet), prompt_of(8, 200), ""
    with fleet.http.stream(
        "POST", "/v1/completions", json={"prompt": prompt, "max_tokens": 150, "stream": True}
    ) as reply:
        for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
            if not text:
                os.kill(pid_of(fleet, "decode-0"), signal.SIGKILL)
            text += json.loads(line[6:])["choices"][0]["text"]
    assert text == expected(fleet, prompt, 150)
    wait_prefills(fleet, before, 2, 0, 0)
