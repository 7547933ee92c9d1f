"""The rules of admission, checked on both of their users: the coordinator's router and a frontend's own selector."""

import itertools

import pytest

from coordinator.routing.router import Router
from frontends.routing.local import LocalSelector
from ipc.admission.eligibility import serving_role, workers_for_role
from ipc.engines import CONTINUES_CHAT, HTTP_API, TOKEN_API
from ipc.keys import KeyLimits
from ipc.link import Finish, Refusal, Refused, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.settings.routing import Limits, RoutingSettings
from ipc.workers import Topology
from tests.support.router import MODEL, worker


class RouterAsSelector:
    """A router with one session, behind the interface of `LocalSelector`."""

    def __init__(self, limits, key_limits, deliver):
        self._router = Router()
        self._router.configure("least_load", RoutingSettings(), limits, key_limits, 0)
        self._session = self._router.open(deliver)
        self.tick = self._router.tick

    def set_topology(self, topology, now):
        self._router.set_workers(topology.workers, now)

    def select(self, select, now):
        if answer := self._router.select(self._session, select, now):
            self._session.deliver(answer)

    def finish(self, finish, now):
        self._router.finish(self._session, finish, now)


class Rig:
    def __init__(self, selector_class, workers, keys=None, **limits):
        self.answers = {}
        self._ids = itertools.count(1)
        self.selector = selector_class(Limits(**limits), keys or {}, self._deliver)
        self.set_workers(*workers)

    def _deliver(self, answer):
        assert answer.req_id not in self.answers
        self.answers[answer.req_id] = answer

    def set_workers(self, *workers):
        self.selector.set_topology(Topology(workers=workers), 0)

    def select(self, model=MODEL, **fields):
        req_id = next(self._ids)
        self.selector.select(Select(req_id, "any", 0, model, RoutingKey(10), **fields), 0)
        return req_id

    def finish(self, req_id):
        """Returns the requests that were placed as a result."""
        answered = set(self.answers)
        self.selector.finish(Finish(req_id, "any"), 0)
        return [req_id for req_id in self.answers if req_id not in answered]

    def drain(self, running):
        order = []
        while placed := self.finish(running):
            (running,) = placed
            order.append(running)
        return order


@pytest.fixture(params=[RouterAsSelector, LocalSelector])
def make_rig(request):
    return lambda *workers, **settings: Rig(request.param, workers or [worker("w0")], **settings)


def test_a_key_over_its_requests_in_flight_is_refused_at_once(make_rig):
    rig = make_rig(keys={"a": KeyLimits(max_in_flight=1)})
    rig.select(tenant="a")
    assert rig.answers[rig.select(tenant="a")].reason == Refusal.RATE_LIMIT


def test_a_wait_ends_at_the_queue_timeout(make_rig):
    rig = make_rig(max_in_flight=1, queue_timeout=10)
    rig.select()
    waiting = rig.select()
    rig.selector.tick(9.9)
    assert waiting not in rig.answers
    rig.selector.tick(10)
    assert rig.answers[waiting].reason == Refusal.QUEUE_TIMEOUT


def test_a_key_that_fills_the_queue_with_urgent_requests_locks_no_other_out(make_rig):
    rig = make_rig(max_in_flight=1, queue_size=4)
    running, *flood = (rig.select(tenant="flood", priority=-1) for _ in range(5))
    modest = rig.select(tenant="modest")
    assert rig.answers[flood[-1]].reason == Refusal.QUEUE_FULL
    assert isinstance(rig.answers[rig.select(tenant="flood", priority=-1)], Refused)
    assert rig.drain(running) == [flood[0], modest, flood[1], flood[2]]


def test_a_positive_priority_lets_other_keys_go_first(make_rig):
    rig = make_rig(max_in_flight=1)
    running = rig.select()
    batch = rig.select(tenant="batch", priority=1)
    chat = [rig.select(tenant="chat") for _ in range(3)]
    assert rig.drain(running) == [*chat, batch]


def test_one_keys_priorities_hold_across_models(make_rig):
    rig = make_rig(worker("w0"), worker("n0", models=("n",)), max_in_flight=1)
    running = rig.select()
    ordinary = [rig.select(), rig.select()]
    urgent = rig.select(model="n", priority=-1)
    assert rig.drain(running) == [urgent, *ordinary]


def test_a_keys_turns_on_one_model_do_not_cost_it_its_turns_on_another(make_rig):
    rig = make_rig(worker("w0"), worker("n0", models=("n",)), max_in_flight_per_worker=1)
    on_m = rig.select()
    on_n = rig.select(model="n")
    for _ in range(3):
        rig.select(tenant="flood")
        rig.select(tenant="both", model="n")
    wanted = rig.select(tenant="both")
    for _ in range(2):
        (on_n,) = rig.finish(on_n)
        (on_m,) = rig.finish(on_m)
    assert on_m == wanted


def test_a_request_gets_only_a_worker_that_meets_all_of_its_needs(make_rig):
    rig = make_rig(worker("plain"), worker("continues", continue_chat=True), worker("g", kind="generator"))

    def chosen(needs):
        return {rig.answers[rig.select(requires=needs)].worker for _ in range(8)}

    assert chosen(0) == {"plain", "continues", "g"}
    assert chosen(HTTP_API) == {"plain", "continues"}
    assert chosen(HTTP_API | CONTINUES_CHAT) == {"continues"}
    assert chosen(TOKEN_API) == {"g"}
    refused = rig.answers[rig.select(requires=HTTP_API | TOKEN_API)]
    assert refused.reason == Refusal.NO_WORKER
    assert refused.message == "no healthy worker of m supports this request"


def test_a_waiter_with_needs_neither_blocks_others_nor_takes_the_wrong_worker(make_rig):
    engine = worker("engine")
    rig = make_rig(engine, max_in_flight_per_worker=1)
    on_engine = rig.select()
    needy = rig.select(requires=HTTP_API)
    easy = rig.select()
    rig.set_workers(engine, worker("g", kind="generator"))
    assert rig.answers[easy].worker == "g"
    assert rig.finish(easy) == []
    assert isinstance(rig.answers[rig.select()], Selected)
    assert rig.finish(on_engine) == [needy]
    assert rig.answers[needy].worker == "engine"


def test_a_waiter_is_refused_when_the_last_worker_that_meets_its_needs_goes(make_rig):
    generator = worker("g", kind="generator")
    rig = make_rig(worker("engine"), generator, max_in_flight_per_worker=1)
    rig.select(requires=HTTP_API)
    needy = rig.select(requires=HTTP_API)
    rig.set_workers(generator)
    assert rig.answers[needy].reason == Refusal.NO_WORKER


@pytest.mark.parametrize(
    ("roles", "expected", "serving"),
    [
        (["any"], {"any": ["any"], "context": ["any"], "generation": ["any"]}, "any"),
        (
            ["context", "generation"],
            {"any": ["generation"], "context": ["context"], "generation": ["generation"]},
            "generation",
        ),
        (
            ["any", "generation"],
            {"any": ["any", "generation"], "context": ["any"], "generation": ["generation"]},
            "any",
        ),
    ],
)
def test_a_role_gets_its_dedicated_workers_or_else_the_ordinary_ones(roles, expected, serving):
    workers = [worker(role, role=role) for role in roles]
    assert {role: [each.spec.id for each in workers_for_role(workers, role)] for role in expected} == expected
    assert serving_role(workers) == serving
