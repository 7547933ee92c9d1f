"""Video and image jobs through a real fleet, on two stand-in engines. These also run on PostgreSQL."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.engine import MODEL
from tests.support.fleet import Fleet, wait_until
from tests.support.media_engine import BLOCK, MediaEngine
from tests.support.state_clients import as_bob, client_per_frontend, config_for, once_steady

ALICE, BOB = {"authorization": "Bearer key-of-alice"}, {"authorization": "Bearer key-of-bob"}


def owner_of(video, engines):
    return next(engine for engine in engines if engine.port == video.port)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client marks its video methods so.
class TestJobs:
    @pytest.fixture(scope="class")
    @staticmethod
    def running(tmp_path_factory, new_store_url):
        with MediaEngine() as first, MediaEngine() as second:
            config = config_for(new_store_url(), upstreams=[first.url, second.url], policy="round_robin")
            with Fleet(tmp_path_factory.mktemp("fleet"), config=config) as fleet:
                wait_until(lambda: all(w["state"] == "healthy" for w in fleet.status()["workers"]), "both engines")
                yield fleet, [first, second]

    @pytest.fixture
    def fleet(self, running):
        return running[0]

    @pytest.fixture
    def engines(self, running):
        for engine in running[1]:
            engine.reset()
        return running[1]

    @pytest.fixture
    def clients(self, fleet, engines):
        with client_per_frontend(fleet) as clients:
            yield clients
            for video in list(clients[0].videos.list()):
                clients[0].videos.delete(video.id)
        fleet.wait_idle()

    def test_every_call_from_any_frontend_reaches_the_jobs_worker(self, clients, engines):
        videos = [clients[0].videos.create(model=MODEL, prompt=f"A cat {n}") for n in range(4)]
        assert [len(engine.jobs) for engine in engines] == [2, 2]
        for video in videos:
            owner = owner_of(video, engines)
            assert clients[1].videos.retrieve(video.id) == video
            with pytest.raises(openai.BadRequestError, match="not ready"):
                clients[1].videos.download_content(video.id)
            owner.jobs[video.id]["status"] = "completed"
            assert clients[1].videos.download_content(video.id, variant="video").content == BLOCK
            assert owner.calls[-1][1] == f"/v1/videos/{video.id}/content?variant=video"
            assert clients[1].videos.remix(video.id, prompt="A dog").port == owner.port
            assert clients[1].videos.delete(video.id).deleted
            assert video.id not in owner.jobs
            with pytest.raises(openai.NotFoundError):
                clients[0].videos.retrieve(video.id)

    def test_bodies_and_statuses_pass_unchanged(self, fleet, engines, clients):
        for fields, status in [(b'"prompt" : "x", "seed": 18446744073709551615', 202), (b'"size":"invalid"', 422)]:
            body = b'{"model": "%b", %b}' % (MODEL.encode(), fields)
            assert fleet.http.post("/v1/videos", content=body, headers=ALICE).status_code == status
            assert any(("POST", "/v1/videos", body) in engine.calls for engine in engines)
        video = clients[0].videos.create(model=MODEL, prompt="x", input_reference=("a.png", BLOCK, "image/png"))
        assert BLOCK in owner_of(video, engines).calls[-1][2]
        assert len(clients[1].videos.list().data) == 2

    def test_a_list_covers_all_workers_in_pages_with_fresh_states(self, clients, engines):
        videos = [clients[n % 2].videos.create(model=MODEL, prompt="x") for n in range(5)]
        owner_of(videos[0], engines).jobs[videos[0].id]["status"] = "completed"
        del owner_of(videos[1], engines).jobs[videos[1].id]
        listed = list(clients[1].videos.list(limit=2, order="asc"))
        assert [video.id for video in listed] == [video.id for video in videos]
        assert [video.status for video in listed] == ["completed", "failed", "queued", "queued", "queued"]
        assert clients[0].videos.list().data == listed[::-1]

    def test_one_key_cannot_touch_anothers_jobs(self, clients, engines):
        video, bob = clients[0].videos.create(model=MODEL, prompt="x"), as_bob(clients[1]).videos
        for attempt in (bob.retrieve, bob.download_content, bob.delete, lambda name: bob.remix(name, prompt="x")):
            with pytest.raises(openai.NotFoundError):
                attempt(video.id)
        assert bob.list().data == []
        assert sum(len(engine.calls) for engine in engines) == 1

    def test_only_a_workers_own_ids_reach_its_paths_and_they_are_escaped(self, fleet, clients, engines):
        for name in ("..%2F..%2Fhealth", "%2e%2e", "a%0D%0Ab", "a%3Fb"):
            assert fleet.http.get(f"/v1/videos/{name}/content", headers=ALICE).status_code == 404
        assert not any(engine.calls for engine in engines)
        for engine in engines:
            engine.ids = iter(["a/b c?"])
        video = clients[0].videos.create(model=MODEL, prompt="x")
        assert clients[1].videos.retrieve(video.id) == video
        assert owner_of(video, engines).calls[-1][1] == "/v1/videos/a%2Fb%20c%3F"

    def test_two_workers_that_give_the_same_id_keep_their_jobs_apart(self, clients, engines):
        for engine in engines:
            engine.ids = iter(["video_1"])
        videos = [clients[0].videos.create(model=MODEL, prompt="x") for _ in engines]
        assert videos[0].id == "video_1" != videos[1].id
        assert [clients[1].videos.retrieve(video.id) for video in videos] == videos

    def test_a_late_poll_does_not_bring_back_a_deleted_job(self, clients, engines):
        video = clients[0].videos.create(model=MODEL, prompt="x")
        owner, arrived, gate = owner_of(video, engines), threading.Event(), threading.Event()
        owner.jobs[video.id]["status"] = "completed"
        owner.before_poll_reply = lambda: (arrived.set(), gate.wait(30))
        with ThreadPoolExecutor() as pool:
            poll = pool.submit(clients[0].videos.retrieve, video.id)
            assert arrived.wait(30)
            clients[1].videos.delete(video.id)
            gate.set()
        assert isinstance(poll.exception(), openai.NotFoundError)
        assert clients[0].videos.list().data == []

    def test_large_content_streams_through_at_the_clients_pace(self, clients, engines):
        video = clients[0].videos.create(model=MODEL, prompt="x")
        job = owner_of(video, engines).jobs[video.id]
        job.update(status="completed", blocks=2048)
        with clients[1].videos.with_streaming_response.download_content(video.id) as reply:
            assert once_steady(lambda: job.get("sent")) < job["blocks"] / 2
            assert reply.headers["content-length"] == str(2048 * len(BLOCK))
            assert sum(piece == BLOCK for piece in reply.iter_bytes(len(BLOCK))) == 2048

    def test_a_download_that_the_worker_cuts_does_not_pass_for_whole(self, fleet, clients, engines):
        video = clients[0].videos.create(model=MODEL, prompt="x")
        owner_of(video, engines).jobs[video.id].update(status="completed", blocks=400, cut_at=300)
        with pytest.raises(httpx.TransportError):
            fleet.http.get(f"/v1/videos/{video.id}/content", headers=ALICE)

    def test_an_image_link_works_on_any_frontend_for_its_key_alone(self, fleet, clients, engines):
        def path_of(url):
            return httpx.URL(url).raw_path.decode()

        bobs = fleet.http.post("/v1/images/generations", json={"prompt": "x"}, headers=BOB)
        assert any(bobs.content == getattr(engine, "last_image_reply", None) for engine in engines)
        bobs_link = bobs.json()["data"][0]["url"]
        for engine in engines:
            engine.image_fields = {"revised_prompt": f'"url": "{bobs_link}"', "b64_json": "A" * 9_000_000}
        for _ in engines:
            link = path_of(clients[0].images.generate(model=MODEL, prompt="x").data[0].url)
            assert clients[1].get(link.removeprefix("/v1"), cast_to=httpx.Response).content == BLOCK
            assert fleet.http.get(link, headers=BOB).status_code == 404
        assert fleet.http.get(path_of(bobs_link), headers=ALICE).status_code == 404
        assert fleet.http.get(path_of(bobs_link), headers=BOB).content == BLOCK

    def test_jobs_on_a_worker_that_is_down_stay_listed_and_go_once_it_has_left(self, fleet, clients):
        with MediaEngine("films") as engine:
            assert fleet.ctl("workers", "add", engine.url).returncode == 0
            wait_until(lambda: "films" in [model.id for model in clients[0].models.list()], "the new engine")
            raw = clients[0].videos.with_raw_response.create(model="films", prompt="x")
        video = raw.parse()
        for attempt in (clients[1].videos.retrieve, clients[1].videos.delete):
            with pytest.raises(openai.InternalServerError):
                attempt(video.id)
        assert clients[1].videos.list().data == [video]
        assert fleet.ctl("workers", "remove", raw.headers["x-fleet-worker"]).returncode == 0
        wait_until(lambda: "films" not in [model.id for model in clients[1].models.list()], "the engine to go")
        with pytest.raises(openai.APIStatusError, match="has left the fleet"):
            clients[1].videos.retrieve(video.id)
        assert clients[1].videos.delete(video.id).deleted
