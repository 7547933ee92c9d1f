"""vLLM's routes that generate no text, on two encoders behind one fleet. Its stand-in is held to the same replies."""

import contextlib

import httpx
import pytest

from tests.support.engine_contract import assert_alike
from tests.support.real_engines import RealPoolingVllm
from tests.support.real_fleet import RealFleet, worker_id
from tests.support.real_requests import assert_same_reply
from tests.support.standins import Vllm

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

SOURCES = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
QUERY = "What guides ships at night?"
TEXTS = ["Bread is made of flour.", "A lighthouse guides ships at night."]
RERANK = {"model": "rank", "query": QUERY, "documents": TEXTS}
SCORE = {"model": "rank", "queries": QUERY, "documents": TEXTS}
REQUESTS = {
    "/v1/embeddings": {"model": "embed", "input": TEXTS},
    "/pooling": {"model": "embed", "input": TEXTS},
    "/classify": {"model": "rank", "input": TEXTS},
    **dict.fromkeys(("/score", "/v1/score"), SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RERANK),
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    servers = {name: RealPoolingVllm(tmp_path_factory.mktemp(name), source, name) for name, source in SOURCES.items()}
    with contextlib.ExitStack() as stack:
        for server in servers.values():
            stack.callback(server.kill)
            server.start()
        for server in servers.values():
            server.wait_ready()
        yield servers


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, encoders):
    with RealFleet(tmp_path_factory.mktemp("fleet"), *encoders.values()) as fleet:
        yield fleet


@pytest.mark.parametrize("path", REQUESTS)
def test_a_reply_equals_the_engines_own_and_has_the_stand_ins_shape(fleet, encoders, path):
    body = REQUESTS[path]
    engine = encoders[body["model"]]
    direct = engine.http.post(path, json=body)
    relayed = fleet.http.post(path, json=body)
    assert (relayed.status_code, relayed.headers.get("x-fleet-worker")) == (200, worker_id(engine)), relayed.text
    assert_same_reply(relayed, direct)

    stand_in = Vllm()
    stand_in.model = engine.model
    with stand_in:
        assert_alike(httpx.post(stand_in.url + path, json=body, trust_env=False), direct)


def test_the_text_that_answers_the_query_ranks_first(fleet):
    best, other = fleet.http.post("/v1/rerank", json=RERANK).json()["results"]
    assert (best["index"], best["relevance_score"] > 100 * other["relevance_score"]) == (1, True)
