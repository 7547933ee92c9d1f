"""Limits, the queue and API keys' quotas."""

from ipc.keys import KeyLimits
from ipc.link import Finish, Outcome, Refusal, Selected
from ipc.routing_key import RoutingKey
from tests.support.router import Rig, prompt, text, worker


def admission_order(rig, running):
    order = []
    while rig.router.queue_length:
        rig.finish(running)
        running = rig.delivered.pop()
        order.append(running.req_id)
    return order


def test_a_workers_own_limit_overrides_the_common_one():
    rig = Rig([worker("w0"), worker("w1", max_in_flight=3)], max_in_flight_per_worker=1)
    answers = [rig.select() for _ in range(5)]
    assert (rig.loads(), answers[4]) == ([1, 3], None)
    rig.finish(answers[0])
    assert [(answer.req_id, answer.worker) for answer in rig.delivered] == [(5, answers[0].worker)]


def test_the_fleet_limit_counts_a_disaggregated_request_once():
    rig = Rig([worker("p", role="context"), worker("d", role="generation")], max_in_flight=1)
    rig.select(req_id=1)
    assert rig.select(req_id=2) is None
    rig.finish(rig.select(req_id=1, role="context"))
    assert (rig.delivered, rig.router.queue_length) == ([], 1)


def test_retries_go_first_then_keys_in_turn_then_priorities():
    rig = Rig(1, max_in_flight=1)
    running = rig.select(req_id=99)
    for req_id in (11, 12, 13):
        rig.select(req_id=req_id, tenant="flood")
    for req_id in (21, 22):
        rig.select(req_id=req_id, tenant="modest")
    rig.select(req_id=31, tenant="flood", priority=-1)
    rig.select(req_id=41, priority=5, retry=True)
    assert admission_order(rig, running) == [41, 31, 21, 11, 22, 12, 13]


def test_a_key_that_comes_late_gets_its_turn_and_no_arrears():
    rig = Rig(1, max_in_flight=1)
    running = rig.select(req_id=99)
    for req_id in range(11, 17):
        rig.select(req_id=req_id, tenant="early")
    for _ in range(3):
        rig.finish(running)
        running = rig.delivered.pop()
    for req_id in (21, 22, 23):
        rig.select(req_id=req_id, tenant="late")
    assert admission_order(rig, running) == [21, 14, 22, 15, 23, 16]


def test_a_full_queue_refuses_the_last_in_line():
    rig = Rig(1, max_in_flight=1, queue_size=2)
    for _ in range(3):
        rig.select(tenant="flood")
    rig.wait(2.5)
    refused = rig.select(tenant="flood")
    assert (refused.reason, refused.retry_after) == (Refusal.QUEUE_FULL, 3)
    assert rig.select(tenant="modest") is None
    assert [(answer.req_id, answer.reason) for answer in rig.delivered] == [(3, Refusal.QUEUE_FULL)]


def test_a_wait_ends_at_its_timeout_or_a_hang_up():
    rig = Rig(1, max_in_flight=1, queue_timeout=10)
    running, _, _ = rig.select(), rig.select(), rig.select()
    rig.router.finish(rig.session, Finish(2, "any", Outcome.CANCELLED), rig.now)
    rig.wait(9.9)
    assert (rig.router.queue_length, rig.delivered) == (1, [])
    rig.wait(0.2)
    rig.finish(running)
    assert [(answer.req_id, answer.reason) for answer in rig.delivered] == [(3, Refusal.QUEUE_TIMEOUT)]


def test_a_waiter_that_fits_nowhere_holds_up_no_other():
    rig = Rig([worker("w0"), worker("w1"), worker("n0", models=("n",))], max_in_flight_per_worker=1)
    on_w0, _, other_model = rig.select(), rig.select(), rig.select(model="n")
    rig.select(req_id=10, exclude=("w0",))
    rig.select(req_id=11)
    rig.select(req_id=12, model="n")
    rig.finish(other_model)
    rig.finish(on_w0)
    assert [answer.req_id for answer in rig.delivered] == [12, 11]


def test_waiters_follow_changes_of_limits_and_workers():
    rig = Rig(1, max_in_flight_per_worker=1)
    for _ in range(5):
        rig.select()
    rig.configure(max_in_flight_per_worker=2)
    rig.set_workers(worker("w0"), worker("w1"))
    assert (rig.loads(), rig.router.queue_length) == ([2, 2], 1)
    rig.set_workers()
    assert rig.delivered[-1].reason == Refusal.NO_WORKER


def test_a_keys_concurrency_spans_sessions_and_counts_what_ran_before_its_limit():
    rig = Rig()
    first = rig.select(tenant="a")
    rig.configure(keys={"a": KeyLimits(max_in_flight=2)})
    rig.select(tenant="a", session=rig.open())
    refused = rig.select(tenant="a")
    assert (refused.reason, refused.message) == (Refusal.RATE_LIMIT, "this API key is limited to 2 requests in flight")
    assert isinstance(rig.select(tenant="b"), Selected)
    assert isinstance(rig.select(tenant="a", role="context"), Selected)
    rig.finish(first)
    assert isinstance(rig.select(tenant="a"), Selected)


def test_requests_are_limited_in_any_minute_and_retries_are_free():
    keys = {"a": KeyLimits(requests_per_minute=2)}
    rig = Rig(keys=keys)
    rig.serve(tenant="a")
    rig.wait(45)
    rig.serve(tenant="a")
    rig.configure(keys=keys)
    assert rig.select(tenant="a").retry_after == 15
    assert isinstance(rig.select(tenant="a", retry=True), Selected)
    rig.wait(15)
    assert isinstance(rig.select(tenant="a"), Selected)
    assert rig.select(tenant="a").retry_after == 45


def test_tokens_are_charged_by_estimate_and_settled_by_usage():
    rig = Rig(keys={"a": KeyLimits(tokens_per_minute=1000)})
    first = rig.select(RoutingKey(900), tenant="a")
    assert rig.select(RoutingKey(200), tenant="a").reason == Refusal.RATE_LIMIT
    rig.finish(first, prompt_tokens=500, completion_tokens=100)
    second = rig.select(RoutingKey(400), tenant="a")
    rig.wait(30)
    rig.finish(second, prompt_tokens=400, completion_tokens=5000)
    assert rig.select(RoutingKey(1), tenant="a").retry_after == 60
    rig.wait(60)
    assert isinstance(rig.select(RoutingKey(2000), tenant="a"), Selected)


def test_a_texts_token_estimate_follows_what_workers_report():
    rig = Rig(keys={"a": KeyLimits(tokens_per_minute=1100)})
    rig.finish(rig.select(prompt(text(0, 1000))), prompt_tokens=500)
    reasons = [getattr(rig.select(prompt(text(n, 1000)), tenant="a"), "reason", None) for n in (1, 2, 3)]
    assert reasons == [None, None, Refusal.RATE_LIMIT]


def test_a_request_that_never_ran_costs_its_key_nothing():
    rig = Rig(1, keys={"a": KeyLimits(requests_per_minute=1, max_in_flight=1)}, max_in_flight=1, queue_size=0)
    running = rig.select()
    assert rig.select(tenant="a").reason == Refusal.QUEUE_FULL
    rig.finish(running)
    assert isinstance(rig.select(tenant="a"), Selected)
