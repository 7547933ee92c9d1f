"""Prefill and decode over NIXL, from the presets. The tests of one engine share a fleet, and run in this order."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS
from tests.support.real_engines import REPLY_SECONDS, frozen, preset, scheduler_of
from tests.support.real_fleet import TOKENS, RealFleet, assert_undisturbed, sample_sum, supervising, undisturbed
from tests.support.real_requests import GENERATE, MESSAGES, OpenStream, answer, counted, counting, text_of
from tests.support.supervised_fleet import is_running, succeeds

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, name):
    entries = [preset(name, name=role, role=role, stop_timeout=2) for role in ("prefill", "decode")]
    config = {**supervising(*entries), "max_local_prefill": 0}
    with RealFleet(tmp_path_factory.mktemp("pair"), config=config) as fleet:
        yield fleet


def legs(fleet, reply):
    return [(selection["role"], selection["outcome"]) for selection in fleet.selections(reply)]


def kill(fleet, name):
    """SIGKILL for a supervised engine and its children, as when its machine is lost."""
    family = fleet.family_of(name)
    for process in family:
        process.kill()
    wait_until(lambda: not any(map(is_running, family)), f"{name} to die")


def test_decode_answers_from_the_prefill_workers_kv(fleet, name):
    reply = fleet.http.post(COMPLETIONS, json=counting(COMPLETIONS, 4))
    assert text_of(reply.json()) == counted(4)
    assert legs(fleet, reply) == [("generation", "ok"), ("context", "ok")]
    if name == "vllm":  # SGLang's decode worker has no other way to answer.

        def fetched_tokens():
            metrics = fleet.behind(fleet.worker(id="decode-0"), "GET", "/metrics")
            return sample_sum(metrics, "vllm:external_prefix_cache_hits_total")

        wait_until(lambda: fetched_tokens() >= reply.json()["usage"]["prompt_tokens"] - 1, "vLLM to count the transfer")


def test_each_api_has_both_legs(fleet, name):
    chat = OpenStream(fleet.http, CHAT, counting(CHAT, 4), events=1)
    text = chat.finish().text
    assert text == "1, 2"
    path, expected = (MESSAGES, text) if name == "vllm" else (GENERATE, counted(4))
    other = fleet.http.post(path, json=counting(path, 4))
    assert text_of(other.json()) == expected
    for reply in (chat.reply, other):
        assert legs(fleet, reply) == [("generation", "ok"), ("context", "ok")]


def test_several_prompts_and_samples_make_one_reply(fleet):
    body = counting(COMPLETIONS, 2, prompt=["1, 2, 3, 4,", "3, 4, 5, 6,"], n=2, temperature=1, top_k=1)
    reply = answer(fleet.http, COMPLETIONS, body)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(
        enumerate([" 5", " 5", " 7", " 7"])
    )
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (22, 8)


def test_a_prompts_logprobs_are_those_of_the_same_tokens_when_generated(fleet):
    def logprobs(tokens, **fields):
        body = counting(COMPLETIONS, tokens, logprobs=1, **fields)
        return answer(fleet.http, COMPLETIONS, body)["choices"][0]["logprobs"]

    generated = logprobs(5)
    prompt = counting(COMPLETIONS, 1)["prompt"] + counted(3)
    echoed = logprobs(2, prompt=prompt, echo=True)
    assert echoed["tokens"] == list(prompt + "".join(generated["tokens"][3:]))
    assert echoed["token_logprobs"][-5:] == pytest.approx(generated["token_logprobs"], abs=1e-3)


def test_a_hang_up_frees_both_workers(fleet):
    opened = OpenStream(fleet.http, COMPLETIONS, counting(COMPLETIONS, 2000, ignore_eos=True))
    opened.close()
    assert legs(fleet, opened.reply) == [("generation", "cancelled"), ("context", "ok")]


def test_a_stream_outlives_its_decode_worker(fleet):
    assert text_of(undisturbed(fleet, COMPLETIONS)) == counted(TOKENS)
    opened = fleet.open(COMPLETIONS)
    kill(fleet, "decode-0")
    assert_undisturbed(opened, fleet)
    assert fleet.blamed(opened.reply) == ["generation"]
    assert legs(fleet, opened.reply)[-2:] == [("generation", "ok"), ("context", "ok")]


def test_a_request_outlives_a_prefill_worker_that_dies_before_its_kv_has_moved(fleet, name):
    def has_reached_the_transfer():
        if name == "vllm":  # Its legs go in turn.
            return fleet.metric("fleet_prefills_total", mode="remote") > prefills
        return [worker["in_flight"] for worker in fleet.workers()] == [1, 1]

    fleet.wait_healthy()
    fleet.wait_idle()
    prefills = fleet.metric("fleet_prefills_total", mode="remote")
    with ThreadPoolExecutor() as pool, frozen(scheduler_of(fleet.family_of("decode-0")[0].pid)):
        pending = pool.submit(fleet.http.post, COMPLETIONS, json=counting(COMPLETIONS, 4))
        wait_until(has_reached_the_transfer, "the prefill leg", REPLY_SECONDS)
        kill(fleet, "prefill-0")
    reply = pending.result()
    assert reply.status_code == 200, reply.text
    assert text_of(reply.json()) == counted(4)
    assert "generation" not in fleet.blamed(reply)
    assert text_of(answer(fleet.http, COMPLETIONS, counting(COMPLETIONS, 2))) == counted(2)


def test_a_stop_leaves_no_process(fleet):
    family = fleet.tree()
    succeeds(fleet.ctl("down"))
    assert not any(map(is_running, family))
