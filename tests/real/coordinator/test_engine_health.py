"""What the coordinator makes of real engines that hang, pause, sleep or work hard."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cluster import workers_of
from tests.support.coordinator_process import Supervised, upstream
from tests.support.fleet import Fleet, wait_until
from tests.support.http import COMPLETIONS
from tests.support.real_engines import REPLY_SECONDS, frozen
from tests.support.real_requests import OpenStream, answer, counting, finish_reasons, text_of

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


class Watched:
    """A coordinator with one upstream. The test is its frontend."""

    def __init__(self, coordinator, engine):
        self.coordinator = coordinator
        self.model = engine.model
        (self.id,) = coordinator.workers()
        self.wait_for(state="healthy", engine=engine.name)
        self.link = coordinator.link()

    def wait_for(self, **fields):
        return self.coordinator.wait_for(self.id, **fields)

    def hold_a_request(self):
        assert self.link.select(1, model=self.model, stream=False).worker == self.id

    def is_unresponsive(self):
        self.link.sync()
        return self.link.topology().workers[0].unresponsive


@contextlib.contextmanager
def watched(directory, engine):
    with Supervised(directory, upstreams=(upstream(engine.url),)) as coordinator:
        yield Watched(coordinator, engine)


def test_an_idle_engine_whose_scheduler_is_frozen_leaves_and_returns(tmp_path, engine):
    with watched(tmp_path, engine) as worker:
        with engine.hung():
            wait_until(worker.is_unresponsive, "the engine to leave")
            worker.wait_for(state="unhealthy", detail="one of its processes is stopped by a signal")
            assert engine.http.get("/v1/models").status_code == 200
        worker.wait_for(state="healthy")


def test_running_and_waiting_requests_move_off_a_hung_engine(tmp_path, engine, second_engine):
    body = counting(COMPLETIONS, 24)
    expected = text_of(answer(engine.http, COMPLETIONS, body))
    engines = {"first": engine, "second": second_engine}
    upstreams = [{"id": name, "url": server.url} for name, server in engines.items()]
    with Fleet(tmp_path, config={"upstreams": upstreams, "policy": "round_robin"}) as fleet:
        fleet.http.timeout = REPLY_SECONDS
        wait_until(lambda: set(workers_of(fleet).values()) == {"healthy"}, "both engines")
        running = OpenStream(fleet.http, COMPLETIONS, body)
        with engines[running.worker].hung(), ThreadPoolExecutor() as pool:
            waiting = [pool.submit(answer, fleet.http, COMPLETIONS, body) for _ in range(2)]
            stream = running.finish()
            assert "".join(text_of(event) for event in stream.events if event["choices"]) == expected
            assert finish_reasons(stream.events) == ["length"]
            assert [text_of(reply.result()) for reply in waiting] == [expected] * 2
            assert workers_of(fleet)[running.worker] == "unhealthy"
        assert fleet.metric("fleet_retries_total") == 1
        wait_until(lambda: workers_of(fleet)[running.worker] == "healthy", "the engine to return")


def test_requests_leave_a_paused_engine_which_returns_when_it_resumes(tmp_path, engine):
    with watched(tmp_path, engine) as worker:
        worker.hold_a_request()
        with engine.paused():
            wait_until(worker.is_unresponsive, "the engine to leave")
            assert "paused" in worker.wait_for(state="unhealthy")["detail"]
        worker.wait_for(state="healthy")


def test_a_sleeping_vllm_leaves(tmp_path, vllm):
    with watched(tmp_path, vllm) as worker:
        with vllm.asleep():
            worker.wait_for(state="unhealthy", detail="it is asleep or paused")
        worker.wait_for(state="healthy")


def test_an_sglang_that_has_marked_itself_unhealthy_is_not_taken_for_paused_and_recovers(tmp_path, sglang):
    with watched(tmp_path, sglang) as worker:
        worker.hold_a_request()
        with sglang.hung():
            wait_until(lambda: sglang.http.get("/ready").status_code == 503, "its own check to time out", 60)
        worker.wait_for(state="healthy")
        assert "paused" not in worker.coordinator.log()


def test_a_long_prefill_is_no_hang(tmp_path, engine):
    body = {"model": engine.model, "prompt": f"{uuid.uuid4()} {'one two three four ' * 450}", "max_tokens": 1}
    with watched(tmp_path, engine) as worker, ThreadPoolExecutor(1) as pool:
        worker.hold_a_request()
        reply = pool.submit(engine.post, COMPLETIONS, body)
        wait_until(lambda: worker.is_unresponsive() or reply.done(), "the prefill", REPLY_SECONDS)
        assert {topology.workers[0].state for topology in worker.link.topologies} == {"healthy"}
        reply.result()


def test_probes_do_not_make_an_idle_sglang_generate(tmp_path, sglang):
    with watched(tmp_path, sglang):
        start = len(sglang.log())
        wait_until(lambda: sglang.log()[start:].count("GET /server_info") >= 2, "two deep checks")
        assert "GET /ready" in sglang.log()[start:]
        assert "GET /health" not in sglang.log()[start:]


def test_ollama_is_recognised_and_leaves_while_its_runner_is_frozen(tmp_path, ollama):
    answer(ollama.http, COMPLETIONS, counting(COMPLETIONS, 1, model=ollama.model))
    (runner,) = psutil.Process(ollama.process.pid).children()
    with watched(tmp_path, ollama) as worker:
        worker.wait_for(version=ollama.http.get("/api/version").json()["version"])
        worker.hold_a_request()
        with frozen(runner):
            wait_until(worker.is_unresponsive, "Ollama to leave")
        worker.wait_for(state="healthy")
