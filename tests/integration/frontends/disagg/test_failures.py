"""What happens when either leg fails, or the client leaves."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.disagg_fleet import AT_ONCE, DIALECTS, events_of, fail_next, outcomes, transfer_id
from tests.support.fleet import wait_until
from tests.support.standins import Vllm, expected_text

CONFIG = {"policy": "round_robin", "limits": {"queue_size": 1}}
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
# A cancel follows within a few loop turns. The promise is a second, and this leaves room for a loaded machine.
PROMPTLY = 1.5


def requests_of(servers):
    return [seen for server in servers for seen in server.requests]


def wait_ended(seen_list):
    wait_until(lambda: all(seen.outcome for seen in seen_list), "every leg to end", timeout=10)


@pytest.mark.parametrize(
    ("dialect", "fault"),
    [*itertools.product(DIALECTS, [500, "error event"]), *itertools.product(["nixl", "sglang"], ["drop", "page"])],
)
def test_a_failed_prefill_is_repeated_elsewhere_with_a_new_id(deployment, dialect, fault):
    deployment.start(dialect, prefills=2)
    fail_next(deployment.prefills, fault)
    reply = deployment.post(prompt="a", max_tokens=1, stream=True)
    assert expected_text("a", 1) in reply.text
    assert [len(server.requests) for server in deployment.prefills] == [1, 1]
    assert len({transfer_id(seen) for seen in requests_of(deployment.prefills)}) == 2
    wait_ended(deployment.decodes[0].requests)
    assert [seen.transferred for seen in deployment.decodes[0].requests if seen.outcome != "aborted"] == [True]
    assert outcomes(deployment, reply) == [("generation", "ok"), ("context", "failed"), ("context", "ok")]


@pytest.mark.parametrize("dialect", ["nixl", "sglang"])
def test_a_leg_is_not_sent_again_when_a_kept_connection_closes(deployment, dialect):
    prefill, decode = deployment.start(dialect).prefills[0], deployment.decodes[0]
    for server in (prefill, decode):
        deployment.complete(prompt="This leaves a connection to each.", max_tokens=1)
        server.faults.append("no reply")
        reply = deployment.post(prompt="a", max_tokens=1)
        assert reply.json()["choices"][0]["text"] == expected_text("a", 1)
        assert transfer_id(server.requests[-2]) != transfer_id(server.requests[-1])
        assert "failed" not in [outcome for _, outcome in outcomes(deployment, reply)]


def test_a_role_event_from_decode_is_not_taken_for_a_finished_transfer(deployment):
    decode = deployment.start("sglang", prefills=2).decodes[0]
    decode.greets = True
    fail_next(deployment.prefills, "hang")
    with ThreadPoolExecutor() as pool:
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True}
        answer = pool.submit(deployment.post, "/v1/chat/completions", **body)
        wait_until(lambda: requests_of(deployment.prefills) and decode.requests, "both legs")
        next(server for server in deployment.prefills if server.requests).stop()
        reply = answer.result()
    assert (expected_text("a", 1) in reply.text, reply.text.count('"id":"g"')) == (True, 1)
    assert outcomes(deployment, reply)[0] == ("generation", "ok")


def test_a_stream_outlives_a_prefill_worker_that_dies_after_the_transfer(deployment):
    prefill, decode = deployment.start("sglang").prefills[0], deployment.decodes[0]
    prefill.token_seconds, decode.token_seconds = 60, 0.02
    body = {"model": deployment.model, "prompt": "a", "max_tokens": 20, "stream": True}
    with deployment.fleet.http.stream("POST", "/v1/completions", json=body) as reply:
        prefill.stop()
        assert len(events_of(reply.read().decode())) == 20
    assert (len(decode.requests), outcomes(deployment, reply)[0]) == (1, ("generation", "ok"))


def test_a_full_prefill_queue_is_a_429_and_a_waiter_holds_its_decode_worker(deployment):
    prefill = deployment.add(Vllm("prefill"), max_in_flight=1)
    deployment.add(Vllm("decode"))
    deployment.ready()
    prefill.faults.append("hang")
    with deployment.open(prompt="first"), deployment.open(prompt="second"):
        deployment.wait_load(prefill=1, decode=2)
        wait_until(lambda: deployment.fleet.status()["queued"] == 1, "a full queue")
        reply = deployment.post(prompt="third")
        assert (reply.status_code, "retry-after" in reply.headers) == (429, True)


@every_dialect
@pytest.mark.parametrize("fault", [500, "error event"])
def test_a_decode_500_after_a_hand_off_is_repeated_with_another_prefill_worker(deployment, dialect, fault):
    deployment.start(dialect, prefills=2)
    fail_next(deployment.decodes, fault)
    reply = deployment.post(prompt="a", max_tokens=1, stream=True)
    assert events_of(reply.text)[0]["choices"][0]["text"] == expected_text("a", 1)
    assert deployment.decodes[0].requests[-1].transferred
    assert "failed" not in [outcome for _, outcome in outcomes(deployment, reply)]


@every_dialect
@pytest.mark.parametrize("fault", [502, "drop"])
def test_a_failed_decode_is_repeated_elsewhere_after_a_new_prefill(deployment, dialect, fault):
    deployment.start(dialect, decodes=2)
    fail_next(deployment.decodes, fault)
    reply = deployment.post(prompt="a", max_tokens=3)
    assert reply.json()["choices"][0]["text"] == expected_text("a", 3)
    assert sorted(seen.transferred for seen in requests_of(deployment.decodes)) == [False, True]
    wait_ended(deployment.prefills[0].requests)
    first_prefill = "cancelled" if dialect in AT_ONCE else "ok"
    wanted = [("generation", "failed"), ("context", first_prefill), ("generation", "ok"), ("context", "ok")]
    assert outcomes(deployment, reply) == wanted


@pytest.mark.parametrize("dialect", AT_ONCE)
@pytest.mark.parametrize("dying", ["prefills", "decodes"])
def test_the_other_leg_is_cancelled_when_a_worker_dies(deployment, dialect, dying):
    deployment.start(dialect)
    victim, other = deployment.prefills[0], deployment.decodes[0]
    if dying == "decodes":
        victim, other = other, victim
    victim.faults.append("hang")
    deployment.open(prompt="a", stream=True)
    wait_until(lambda: victim.requests and other.requests, "both legs")
    victim.stop()
    stopped_at = time.monotonic()
    wait_ended(other.requests[:1])
    assert other.requests[0].outcome == "aborted"
    assert other.requests[0].ended_at - stopped_at < PROMPTLY


@every_dialect
def test_decode_is_reserved_first_and_a_hang_up_cancels_both(deployment, dialect):
    prefill, decode = deployment.start(dialect).prefills[0], deployment.decodes[0]
    prefill.faults.append("hang")
    client = deployment.open(prompt="a", stream=True)
    wait_until(lambda: prefill.requests and len(decode.requests) == (dialect in AT_ONCE), "the legs")
    deployment.wait_load(prefill=1, decode=1)
    client.close()
    wait_ended(prefill.requests + decode.requests)
    assert {seen.outcome for seen in prefill.requests + decode.requests} == {"aborted"}


@every_dialect
def test_prefill_is_released_while_decode_goes_on(deployment, dialect):
    decode = deployment.start(dialect).decodes[0]
    decode.token_seconds = 0.05
    client = deployment.open(prompt=["a", "b"], stream=True, max_tokens=2000)
    assert client.recv(1)
    deployment.wait_load(prefill=0, decode=1)
    client.close()
    wait_ended(decode.requests)
    assert {seen.outcome for seen in decode.requests} == {"aborted"}


@every_dialect
def test_a_prefill_refusal_reaches_the_client_and_blames_nobody(deployment, dialect):
    deployment.start(dialect, prefills=2)
    fail_next(deployment.prefills, 400)
    reply = deployment.post(prompt="a", stream=True)
    assert (reply.status_code, "status 400 on demand" in reply.text) == (400, True)
    assert reply.headers["x-fleet-worker"] in [deployment.ids[server] for server in deployment.prefills]
    assert outcomes(deployment, reply) == [("generation", "cancelled"), ("context", "rejected")]


@every_dialect
def test_without_a_prefill_worker_decode_does_it_or_the_request_fails_at_once(deployment, dialect):
    prefill = deployment.start(dialect).prefills[0]
    prefill.stop()
    first = deployment.post(prompt="a", max_tokens=2)
    wait_until(lambda: deployment.worker(prefill)["state"] == "unhealthy", "the prefill worker to be ejected")
    second = deployment.post(prompt="a", max_tokens=2)
    if dialect == "sglang":
        assert (first.status_code in (502, 503), second.status_code) == (True, 503)
        assert "No prefill worker" in second.text
    else:
        assert [reply.json()["choices"][0]["text"] for reply in (first, second)] == [expected_text("a", 2)] * 2
        deployment.wait_prefills(fallback=2)
    assert deployment.worker(deployment.decodes[0])["state"] == "healthy"


@every_dialect
def test_a_stream_that_decode_cuts_resumes_through_a_new_transfer(deployment, dialect):
    deployment.start(dialect, decodes=2)
    fail_next(deployment.decodes, "cut")
    assert deployment.complete(stream=True, prompt="a", max_tokens=8)[0] == [expected_text("a", 8)]
    assert [seen.transferred for seen in requests_of(deployment.decodes)] == [True, True]


@pytest.mark.parametrize("dialect", ["nixl", "sglang"])
def test_a_split_stream_that_loses_a_part_ends_in_an_error(deployment, dialect):
    decode = deployment.start(dialect).decodes[0]
    decode.token_seconds, decode.faults = 0.02, [None, "cut"]
    reply = deployment.post(prompt="a", n=2, max_tokens=2000, stream=True)
    assert '"error"' in reply.text.strip().rpartition("\n\n")[2]
    wait_ended(decode.requests)
    assert sorted(seen.outcome for seen in decode.requests) == ["aborted", "failed"]


def test_a_split_request_is_repeated_whole_when_one_prefill_fails(deployment):
    deployment.start("context_first", prefills=2)
    fail_next(deployment.prefills, None, "drop")
    texts, usage = deployment.complete(prompt=["a", "b", "c"], max_tokens=2)
    assert (texts, usage["completion_tokens"]) == ([expected_text(prompt, 2) for prompt in "abc"], 6)


def test_an_unrecognised_engine_gets_an_error_that_says_what_to_set(deployment):
    for role in ("prefill", "decode"):
        deployment.add(Vllm(role), engine="other")
    reply = deployment.ready().post(prompt="a")
    assert (reply.status_code, "--dialect" in reply.text) == (503, True)


def test_explain_heads_a_request_that_no_prefill_served_with_that_failure(deployment):
    deployment.start("sglang").prefills[0].faults += ["drop"] * 3
    reply = deployment.post(prompt="a", max_tokens=1)
    assert reply.status_code == 502
    outcomes(deployment, reply)
    explanation = deployment.fleet.admin.get(f"/explain/{reply.headers['x-fleet-request-id']}").json()
    assert explanation["timeline"]["outcome"] == "failed"
