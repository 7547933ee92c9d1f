"""Embeddings through a real fleet, on a tiny encoder."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.encoder_rig import EncoderRig
from tests.support.fleet import Fleet, wait_until
from tests.support.paths import ROOT
from tests.support.tiny_encoder import write_tiny_encoder
from tests.support.tiny_model import WORDS


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    config = {
        "model": str(write_tiny_encoder(folder / "model")),
        "aliases": {"embed": str(folder / "model")},
        "engine": "tests.support.task_engines:GatedEncoder",
        "engine_options": {"gate": str(folder)},
        "batching": {"prefill_chunk": 8},
    }
    with Fleet(folder, config=config, env={"PYTHONPATH": str(ROOT)}) as fleet:
        yield fleet


@pytest.fixture
def gate(fleet):
    yield fleet.directory
    (fleet.directory / "open").touch()
    assert fleet.http.post("/v1/embeddings", json={"input": "fox"}).status_code == 200
    for name in ("open", "reached"):
        (fleet.directory / name).unlink()


def embed(fleet, texts):
    return [each.embedding for each in fleet.openai().embeddings.create(model="embed", input=texts).data]


def test_a_request_of_more_steps_than_its_credit_is_answered_in_order_and_counted(fleet):
    texts = [" ".join([WORDS[number % len(WORDS)]] * 4) for number in range(600)]
    np.testing.assert_allclose(embed(fleet, texts), EncoderRig(fleet.directory / "model").embed(texts), atol=1e-5)
    wait_until(lambda: fleet.metric("fleet_prompt_tokens_total") == 600 * 6, "the tokens to be counted")


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/v1/embeddings", {"input": "fox " * 100}, 400, "has 102 tokens"),
        ("/v1/embeddings", {"input": "fox", "dimensions": 1000}, 400, "from 1 to 32"),
        ("/v1/chat/completions", {"messages": []}, 404, "use /v1/embeddings"),
        ("/v1/rerank", {}, 404, "use /v1/embeddings"),
    ],
)
def test_a_refusal_says_why(fleet, route, body, status, cause):
    reply = fleet.http.post(route, json=body)
    assert (reply.status_code, cause in reply.text) == (status, True), reply.text


def test_a_step_that_raises_fails_its_request_and_the_generator_goes_on(fleet):
    generator = fleet.pids("generator")
    assert fleet.http.post("/v1/embeddings", json={"input": "b"}).status_code == 502
    assert embed(fleet, ["fox"]) and fleet.pids("generator") == generator


def test_a_client_that_hangs_up_leaves_no_work_behind(fleet, gate):
    body = b'{"input": ["a fox fox fox", "b fox fox fox"]}'
    failures = fleet.log().count("RuntimeError: poisoned")
    with socket.create_connection(("127.0.0.1", fleet.port)) as client:
        client.sendall(b"POST /v1/embeddings HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        wait_until((gate / "reached").exists, "the first step")
    fleet.wait_idle()
    (gate / "open").touch()
    assert embed(fleet, ["fox"] * 10)
    assert fleet.log().count("RuntimeError: poisoned") == failures


def test_a_request_survives_its_generator_s_death(fleet, gate):
    texts = [*WORDS, "a", *WORDS]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(embed, fleet, texts)
        wait_until((gate / "reached").exists, "the middle of the request")
        os.kill(fleet.pids("generator")[0], signal.SIGKILL)
        (gate / "open").touch()
    np.testing.assert_allclose(reply.result(), EncoderRig(fleet.directory / "model").embed(texts), atol=1e-5)
