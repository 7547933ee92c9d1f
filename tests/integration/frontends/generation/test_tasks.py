"""Embeddings, images and video jobs through one real fleet, on a tiny encoder and a renderer that makes noise."""

import base64
import contextlib
import json
import os
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.support.encoder_rig import EncoderRig
from tests.support.fleet import Fleet, wait_until
from tests.support.held_memory import PADDING, wait_until_nothing_is_held
from tests.support.paths import ROOT
from tests.support.state_clients import as_bob, client_per_frontend, config_for
from tests.support.task_engines import noise, write_pipeline_index
from tests.support.tiny_encoder import write_tiny_encoder
from tests.support.tiny_model import WORDS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client marks its video methods so.

ALICE = {"authorization": "Bearer key-of-alice"}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    encoder = {
        "served_name": "embed",
        "model": str(write_tiny_encoder(folder / "embed", hidden_size=256, num_hidden_layers=1)),
        "engine": "tests.support.task_engines:GatedEncoder",
        "engine_options": {"gate": str(folder)},
        "batching": {"prefill_chunk": 20},
    }
    engine = "tests.support.task_engines:NoiseRenderer"
    renderers = [
        {"served_name": task, "model": str(write_pipeline_index(folder / task, task)), "engine": engine}
        for task in ("image", "video")
    ]
    engines = [{"preset": "embedded", **entry} for entry in (encoder, *renderers)]
    with Fleet(
        folder, config=config_for(None, engines=engines, drain_timeout=0.2), env={"PYTHONPATH": str(ROOT)}
    ) as fleet:
        yield fleet
        wait_until_nothing_is_held(fleet)


@pytest.fixture
def fleet(running):
    """After each test, no work, no result in shared memory and no row in the store may be left."""
    yield running
    videos = running.openai("key-of-alice").videos
    for video in list(videos.list()):
        videos.delete(video.id)
    running.wait_idle()
    wait_until(lambda: not open_results(running), "every result to be closed")
    with contextlib.closing(sqlite3.connect(running.directory / "state/store.sqlite")) as store:
        assert store.execute("SELECT id FROM fleet_records").fetchall() == []


@pytest.fixture
def clients(fleet):
    with client_per_frontend(fleet) as clients:
        yield clients


@pytest.fixture
def encoder_gate(fleet, clients):
    yield fleet.directory
    assert embed(clients[0], ["fox"])  # The step that waited at the gate is over.
    for name in ("open", "reached"):
        (fleet.directory / name).unlink()


def open_results(fleet):
    links = []
    for process in fleet.tree():
        for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                links.append(os.readlink(descriptor))
    return [link for link in links if "fleet-result" in link]


def post_by_hand(fleet, route, **fields):
    body = json.dumps(fields)
    client = socket.create_connection(("127.0.0.1", fleet.port))
    head = f"POST {route} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer key-of-alice\r\ncontent-length: {len(body)}"
    client.sendall(f"{head}\r\n\r\n{body}".encode())
    return client


def embed(client, texts):
    return [each.embedding for each in client.embeddings.create(model="embed", input=texts).data]


def reaches(client, job, status, progress):
    def has_reached():
        video = client.videos.retrieve(job.id)
        return (video.status, video.progress) == (status, progress) and video

    return wait_until(has_reached, f"the job to be {status}")


class TestEmbeddings:
    def test_a_large_request_of_more_steps_than_its_credit_is_answered_in_order_and_counted(self, fleet):
        texts = (WORDS * 100)[:2048]
        reply = fleet.http.post("/v1/embeddings", json={"model": "embed", "input": texts}, headers=ALICE)
        assert len(reply.content) > 8 * 2**20
        expected = (EncoderRig(fleet.directory / "embed").embed(WORDS) * 100)[:2048]
        np.testing.assert_allclose([each["embedding"] for each in reply.json()["data"]], expected, atol=1e-5)
        wait_until(lambda: fleet.metric("fleet_prompt_tokens_total") == 2048 * 3, "the tokens to be counted")

    def test_a_heavy_body_gives_the_same_embeddings(self, fleet):
        body = {"model": "embed", "input": ["fox", "the " * 10**5], "truncate": True, "dimensions": 8}
        light, heavy = (fleet.http.post("/v1/embeddings", json=body | more, headers=ALICE) for more in ({}, PADDING))
        assert light.json() == heavy.json() and len(light.json()["data"]) == 2

    def test_a_refusal_says_why(self, fleet):
        for route, body, status, cause in [
            ("/v1/embeddings", {"input": "fox " * 100}, 400, "has 102 tokens"),
            ("/v1/embeddings", {"input": "fox", "dimensions": 1000}, 400, "from 1 to 256"),
            ("/v1/chat/completions", {"messages": []}, 404, "use /v1/embeddings"),
            ("/v1/rerank", {}, 404, "use /v1/embeddings"),
            ("/v1/videos", {"model": "image"}, 404, "use /v1/images/generations"),
        ]:
            reply = fleet.http.post(route, json={"model": "embed", **body}, headers=ALICE)
            assert (reply.status_code, cause in reply.text) == (status, True), reply.text

    def test_a_step_that_raises_fails_its_request_and_the_generator_goes_on(self, fleet, clients):
        generators = fleet.pids("generator")
        with pytest.raises(openai.InternalServerError):
            embed(clients[0], "b")
        assert embed(clients[0], ["fox"]) and fleet.pids("generator") == generators

    def test_a_client_that_hangs_up_leaves_no_work_behind(self, fleet, clients, encoder_gate):
        failures = fleet.log().count("RuntimeError: poisoned")
        with post_by_hand(fleet, "/v1/embeddings", model="embed", input=["a" + " fox" * 20, "b"]):
            wait_until((encoder_gate / "reached").exists, "the first step")
        fleet.wait_idle()
        (encoder_gate / "open").touch()
        assert embed(clients[0], ["fox"] * 10)
        assert fleet.log().count("RuntimeError: poisoned") == failures


class TestImages:
    def test_a_result_larger_than_any_message_of_the_proxy_arrives_whole(self, clients):
        reply = clients[0].images.generate(model="image", prompt="a", n=5, size="4096x3600", extra_body={"seed": 3})
        assert [image.seed for image in reply.data] == [3, 4, 5, 6, 7]
        assert all(base64.b64decode(image.b64_json) == noise(image.seed, (4096, 3600)) for image in reply.data)

    def test_an_edit_s_files_reach_the_generator(self, clients):
        reply = clients[0].images.edit(model="image", image=[b"one", b"two"], prompt="a", extra_body={"seed": 1})
        assert base64.b64decode(reply.data[0].b64_json) == b"onetwo" + noise(1)

    @pytest.mark.parametrize("prompt", ["refuse", "object"])
    def test_the_engine_s_refusal_is_a_400(self, clients, prompt):
        with pytest.raises(openai.BadRequestError, match="It was refused"):
            clients[0].images.generate(model="image", prompt=prompt)

    def test_a_hang_up_stops_the_pipeline(self, fleet, tmp_path):
        with post_by_hand(fleet, "/v1/images/generations", model="image", prompt=f"wait {tmp_path}"):
            wait_until((tmp_path / "reached").exists, "the first step")
        wait_until((tmp_path / "cancelled").exists, "the cancel")

    def test_a_result_that_its_client_does_not_read_is_held_by_the_frontend_alone_until_the_hang_up(self, fleet):
        with post_by_hand(fleet, "/v1/images/generations", model="image", prompt="a", size="4096x4096", n=2) as client:
            assert client.recv(12) == b"HTTP/1.1 200"
            wait_until(lambda: len(open_results(fleet)) == 1, "the generator to close its copy")


class TestVideos:
    def test_every_frontend_shows_a_job_s_progress_and_gives_its_file(self, clients, tmp_path):
        job = clients[0].videos.create(
            model="video", prompt=f"wait {tmp_path}", size="2048x1200", extra_body={"seed": 9}
        )
        assert (job.status, job.size, job.seconds, job.seed) == ("queued", "2048x1200", "auto", 9)
        queued = clients[1].videos.create(model="video", prompt="a")
        reaches(clients[1], job, "in_progress", 50)
        assert [video.status for video in clients[0].videos.list(order="asc")] == ["in_progress", "queued"]
        with pytest.raises(openai.BadRequestError, match="not ready"):
            clients[1].videos.download_content(job.id)
        (tmp_path / "open").touch()
        assert reaches(clients[1], job, "completed", 100).seconds == "2.5"
        assert reaches(clients[0], queued, "completed", 100).size == "64x64"
        assert clients[1].videos.download_content(job.id).content == noise(9, (2048, 1200))
        for attempt in (as_bob(clients[0]).videos.retrieve, as_bob(clients[0]).videos.download_content):
            with pytest.raises(openai.NotFoundError):
                attempt(job.id)

    def test_a_delete_on_another_frontend_stops_the_pipeline_and_the_job_stays_gone(self, fleet, clients, tmp_path):
        job = clients[0].videos.create(model="video", prompt=f"wait {tmp_path}")
        wait_until((tmp_path / "reached").exists, "the first step")
        assert clients[1].videos.delete(job.id).deleted
        wait_until((tmp_path / "cancelled").exists, "the cancel")
        fleet.wait_idle()
        with pytest.raises(openai.NotFoundError):
            clients[0].videos.retrieve(job.id)

    def test_a_refusal_is_a_400_if_it_comes_at_once_and_else_fails_the_job(self, clients):
        with pytest.raises(openai.BadRequestError, match="refused at once"):
            clients[0].videos.create(model="video", prompt="refuse")
        job = clients[0].videos.create(model="video", prompt="object")
        assert reaches(clients[1], job, "failed", 0).error.message == "It was refused later."
        assert len(clients[1].videos.list().data) == 1

    def test_a_job_that_outlasts_its_frontend_s_drain_is_taken_over(self, fleet, tmp_path):
        client = fleet.openai("key-of-alice")
        reference = ("a.png", b"start", "image/png")
        job = client.videos.create(
            model="video", prompt=f"wait {tmp_path}", input_reference=reference, extra_body={"seed": 4}
        )
        assert fleet.ctl("reload").returncode == 0
        wait_until((tmp_path / "cancelled").exists, "the drain timeout")
        (tmp_path / "open").touch()
        reaches(fleet.openai("key-of-alice"), job, "completed", 100)
        assert fleet.openai("key-of-alice").videos.download_content(job.id).content == b"start" + noise(4)


def test_every_kind_of_request_survives_its_generator_s_death(fleet, tmp_path, clients, encoder_gate):
    client, texts = fleet.openai("key-of-alice"), [*WORDS, "a", *WORDS]
    gates = [tmp_path / "image", tmp_path / "video", encoder_gate]
    for gate in gates[:2]:
        gate.mkdir()
    jobs = [client.videos.create(model="video", prompt=prompt) for prompt in ("done", f"wait {gates[1]}", "queued")]
    with ThreadPoolExecutor() as pool:
        embeddings = pool.submit(embed, client, texts)
        images = pool.submit(client.images.generate, model="image", prompt=f"wait {gates[0]}")
        wait_until(lambda: all((gate / "reached").exists() for gate in gates), "the middle of each request")
        for pid in fleet.pids("generator"):
            os.kill(pid, signal.SIGKILL)
        for gate in gates:
            (gate / "open").touch()
    np.testing.assert_allclose(embeddings.result(), EncoderRig(fleet.directory / "embed").embed(texts), atol=1e-5)
    (image,) = images.result().data
    assert base64.b64decode(image.b64_json) == noise(image.seed)
    for job in jobs:
        reaches(clients[1], job, "completed", 100)
        assert clients[1].videos.download_content(job.id).content == noise(job.seed)
