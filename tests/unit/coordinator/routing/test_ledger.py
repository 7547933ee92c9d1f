"""Load is exact on every path."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipc.keys import KeyLimits
from ipc.link import Finish, HeldReservation, Outcome, Refusal, Selected
from ipc.routing_key import RoutingKey
from tests.support.router import MODEL, Rig, prompt, text, worker


def held(req_id, worker_id, prefilling=False, tenant="", role="any"):
    return HeldReservation(req_id, role, worker_id, MODEL, 500, tenant, prefilling)


def test_finish_is_idempotent_and_names_the_worker_once():
    rig = Rig()
    first, _, _ = rig.select(), rig.select(), rig.select()
    assert [rig.finish(first), rig.finish(first)] == [first.worker, None]
    assert rig.loads() == [1, 1]


def test_selecting_an_id_again_replaces_its_reservation():
    rig = Rig()
    rig.select(req_id=7)
    second = rig.select(req_id=7, exclude=("w0",))
    assert (second.worker, rig.loads()) == ("w1", [0, 1])


def test_a_dropped_session_releases_only_its_own_load():
    rig = Rig(1)
    other = rig.open()
    rig.select(RoutingKey(100), req_id=1)
    rig.select(RoutingKey(900), req_id=1, session=other)
    rig.router.drop(other, rig.now)
    assert (rig.loads(), rig.stat("pending_tokens")) == ([1], 100)


def test_declare_replaces_what_a_session_holds_or_waits_for():
    rig = Rig(max_in_flight=2)
    kept, _, waiting = rig.select(), rig.select(), rig.select()
    rig.router.declare(rig.session, [held(kept.req_id, "w0"), held(50, "w0", True), held(51, "w0")], rig.now)
    assert (waiting, rig.loads(), rig.router.queue_length, rig.delivered) == (None, [3, 0], 0, [])
    assert rig.stat("pending_tokens") == 500


def test_load_declared_before_its_worker_is_known_counts_once_it_is():
    rig = Rig(0, keys={"a": KeyLimits(max_in_flight=1)})
    rig.router.declare(rig.session, [held(50, "w0", tenant="a")], rig.now)
    rig.set_workers()
    rig.set_workers(worker("w0"), worker("w1"))
    assert rig.loads() == [1, 0]
    assert rig.select(tenant="a").reason == Refusal.RATE_LIMIT


@pytest.mark.parametrize("change", ["restart", "removal"])
def test_a_reservation_outlives_its_workers_incarnation_and_the_cache_does_not(change):
    rig, key = Rig(1), prompt(text("a", 2000))
    rig.serve(key)
    running = rig.select(key)
    if change == "removal":
        rig.set_workers()
    rig.set_workers(worker("w0", incarnation=int(change == "restart")))
    assert rig.loads() == [1]
    rig.finish(running)
    assert (rig.loads(), rig.stat("pending_tokens")) == ([0], 0)
    assert rig.select(key).cached_tokens == 0


def test_a_lease_runs_out_unless_renewed():
    rig = Rig(1)
    session = rig.open(lease=180)
    renewed, lapsed = rig.select(session=session), rig.select(session=session)
    rig.select()
    rig.wait(179)
    assert rig.router.renew(session, renewed.req_id, "any", rig.now)
    rig.wait(2)
    assert rig.loads() == [2]
    assert not rig.router.renew(session, lapsed.req_id, "any", rig.now)
    rig.wait(180)
    assert rig.loads() == [1]


def test_pools_follow_model_role_and_state():
    rig = Rig(
        [
            worker("plain"),
            worker("prefill", role="context"),
            worker("decode", role="generation"),
            worker("leaving", state="draining"),
            worker("other", models=("n",)),
        ]
    )

    def used(**fields):
        return {rig.serve(**fields).worker for _ in range(6)}

    assert used() == {"plain", "decode"}
    assert (used(role="context"), used(role="generation")) == ({"prefill"}, {"decode"})
    assert used(model="n", role="context") == {"other"}
    assert used(pinned="leaving", model="") == {"leaving"}
    for fields in {"model": "x"}, {"pinned": "x"}, {"exclude": ("plain", "decode")}:
        assert rig.select(**fields).reason == Refusal.NO_WORKER
    rig.set_workers(worker("plain"), worker("prefill", role="context", state="unhealthy"))
    assert rig.select(role="context").reason == Refusal.NO_WORKER


def test_prompt_work_is_the_prefill_workers_while_there_is_one():
    rig = Rig([worker("p", role="context"), worker("d", role="generation")])
    rig.select(RoutingKey(1000), req_id=1)
    context = rig.select(RoutingKey(1000), req_id=1, role="context")
    assert (rig.stat("pending_tokens", "p"), rig.stat("pending_tokens", "d")) == (1000, 0)
    rig.finish(context)
    assert (rig.stat("pending_tokens", "p"), rig.loads()) == (0, [0, 1])
    rig.set_workers(worker("p", role="context", state="unhealthy"), worker("d", role="generation"))
    rig.select(RoutingKey(1000), req_id=2)
    assert rig.stat("pending_tokens", "d") == 1000


_STEP = st.tuples(
    st.sampled_from(["select"] * 4 + ["first_token", "finish", "finish", "drop", "workers", "limits", "wait"]),
    st.integers(0, 1),
    st.integers(1, 6),
    st.sampled_from(["any", "any", "context"]),
    st.integers(0, 255),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(_STEP, min_size=20, max_size=80), st.sampled_from(["cache_aware", "conversation", "round_robin"]))
def test_any_history_keeps_load_exact_and_within_limits_and_answers_each_waiter_once(steps, policy):
    limits = {"max_in_flight": 4, "max_in_flight_per_worker": 2, "queue_size": 3, "queue_timeout": 5}
    rig, running, waiting = Rig(3, policy=policy, **limits), {}, set()

    def take(owner, answer):
        waiting.remove(name := (owner, answer.req_id, answer.role))
        if isinstance(answer, Selected):
            running[name] = answer.worker

    def forget(*names):
        for name in names:
            running.pop(name, None)
            waiting.discard(name)

    sessions = [rig.router.open(lambda answer, owner=owner: take(owner, answer)) for owner in (0, 1)]
    for action, owner, req_id, role, bits in steps:
        name, session = (owner, req_id, role), sessions[owner]
        if action == "select":
            forget(name)
            waiting.add(name)
            key = prompt(text(bits % 2, 300), text(bits % 5, 200))
            key.conversation_id = str(bits % 3)
            fields = {"stream": bits % 3 > 0, "priority": bits % 2, "exclude": (f"w{bits % 7}",), "tenant": str(owner)}
            if answer := rig.select(key, role, session=session, req_id=req_id, **fields):
                take(owner, answer)
        elif action == "first_token":
            rig.router.first_token(session, req_id, role, rig.now)
        elif action == "finish":
            forget(name)
            rig.router.finish(session, Finish(req_id, role, Outcome(bits % 2), bits, bits // 3, bits % 4), rig.now)
        elif action == "drop":
            forget(*(name for name in (*running, *waiting) if name[0] == owner))
            rig.router.declare(session, [], rig.now)
        elif action == "workers":
            rig.set_workers(*(worker(f"w{n}", incarnation=bits >> 4 + n & 1) for n in range(3) if bits >> n & 1))
        elif action == "limits":
            rig.configure(policy, keys={"0": KeyLimits(max_in_flight=bits % 4 + 1)}, **limits)
        else:
            rig.wait(bits / 64)
        for worker_id in ("w0", "w1", "w2"):
            assert rig.router.in_flight(worker_id) == list(running.values()).count(worker_id) <= 2
        assert sum(role != "context" for _, _, role in running) <= 4
        assert rig.router.queue_length == len(waiting) <= 3
    for session in sessions:
        rig.router.drop(session, rig.now)
    assert [rig.stat(stat, f"w{n}") for n in range(3) for stat in ("in_flight", "pending_tokens")] == [0] * 6
    assert len(rig.router.timelines()) <= 6


@pytest.mark.parametrize("role", ["any", "context"])
@pytest.mark.parametrize("outcome", [Outcome.OK, Outcome.CANCELLED])
def test_streams_are_the_requests_in_flight_that_have_had_a_first_token(role, outcome):
    rig = Rig(1)
    answers = [rig.select(role=role) for _ in range(3)]
    for answer in answers[:2] * 2:
        rig.first_token(answer)
    for answer, streams in zip(answers, (2, 1, 0), strict=True):
        assert rig.router.streams("w0") == streams
        rig.finish(answer, outcome)
    assert rig.router.streams("w0") == 0
