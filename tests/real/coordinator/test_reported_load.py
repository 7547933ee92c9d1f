"""The load that real engines report, as the coordinator reads it."""

import httpx
import pytest

from tests.integration.coordinator.routing.test_outside_load import read_load
from tests.support import llamacpp
from tests.support.fleet import wait_until
from tests.support.real_engines import MODEL, REPLY_SECONDS

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def assert_a_stream_is_counted(name, url, model):
    def wait_for_load(load):
        wait_until(lambda: read_load(name, url) == [load], f"a load of {load}", REPLY_SECONDS, interval=0.25)

    wait_for_load((0, 0))
    body = {"model": model, "prompt": "Count: 1, 2,", "max_tokens": 400, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=REPLY_SECONDS, trust_env=False):
        wait_for_load((1, 0))
    wait_for_load((0, 0))


def test_vllm_and_sglang_count_a_request_until_its_client_leaves(engine):
    assert_a_stream_is_counted(engine.name, engine.url, MODEL)


def test_llamacpp_counts_a_request_until_its_client_leaves(tmp_path):
    with llamacpp.running_llama(tmp_path / "llama.log") as server:
        assert_a_stream_is_counted("llamacpp", server.url, llamacpp.MODEL)
