"""What a frontend that routes alone adds to the shared rules of admission."""

import itertools

import pytest

from frontends.routing.local import LocalSelector
from ipc.keys import KeyLimits
from ipc.link import Finish, HeldReservation, Outcome, Refusal, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.settings.routing import Limits
from ipc.workers import Topology
from tests.support.router import MODEL, worker


class Rig:
    def __init__(self, *workers, frontends=1, keys=None, **limits):
        self.answers = []
        self.on_answer = lambda answer: None
        self.now = 0
        self._ids = itertools.count(1)
        self.selector = LocalSelector(Limits(**limits), keys or {}, self._deliver)
        self.selector.set_topology(Topology(workers=workers, frontends=frontends), self.now)

    def _deliver(self, answer):
        self.answers.append(answer)
        self.on_answer(answer)

    def select(self, **fields):
        req_id = next(self._ids)
        self.selector.select(Select(req_id, "any", 0, MODEL, RoutingKey(10), **fields), self.now)
        return next((answer for answer in self.answers if answer.req_id == req_id), None)

    def finish(self, answer, outcome=Outcome.OK):
        self.selector.finish(Finish(answer.req_id, answer.role, outcome), self.now)


@pytest.mark.parametrize(
    ("own_limit", "settings", "admitted"),
    [
        (None, {"max_in_flight": 9}, 2),
        (None, {"max_in_flight": 1}, 1),
        (None, {"max_in_flight_per_worker": 8}, 2),
        (12, {"max_in_flight_per_worker": 8}, 3),
        (None, {"keys": {"": KeyLimits(max_in_flight=8)}}, 2),
        (None, {"keys": {"": KeyLimits(requests_per_minute=12)}}, 3),
        (None, {"keys": {"": KeyLimits(tokens_per_minute=160)}}, 4),
    ],
)
def test_each_of_four_frontends_enforces_its_share_of_a_limit(own_limit, settings, admitted):
    rig = Rig(worker("w0", max_in_flight=own_limit), frontends=4, **settings)
    assert sum(isinstance(rig.select(), Selected) for _ in range(20)) == admitted


def test_the_queue_is_shared_out_too():
    rig = Rig(worker("w0"), frontends=4, max_in_flight=4, queue_size=8)
    assert [type(rig.select()).__name__ for _ in range(4)] == ["Selected", "NoneType", "NoneType", "Refused"]


def test_declared_requests_count_as_load_and_replace_what_was_held_or_waiting():
    rig = Rig(worker("w0"), worker("w1"), max_in_flight=3, keys={"a": KeyLimits(max_in_flight=2)})
    for _ in range(5):
        rig.select()
    rig.answers.clear()
    rig.selector.declare([HeldReservation(n, "any", "w0", MODEL, 10, "a", False) for n in (101, 102)], rig.now)
    assert rig.select(tenant="a").reason == Refusal.RATE_LIMIT
    assert rig.select().worker == "w1"
    rig.selector.finish(Finish(101, "any"), rig.now)
    assert len(rig.answers) == 2


def test_a_worker_that_failed_is_avoided_for_three_seconds():
    rig = Rig(worker("w0"), worker("w1"))
    rig.finish(rig.select(), Outcome.UNREACHABLE)
    assert [rig.select().worker for _ in range(2)] == ["w1", "w1"]
    rig.now += 3
    assert rig.select().worker == "w0"


def test_an_unhealthy_worker_is_a_last_resort_and_a_draining_one_takes_only_pinned_requests():
    rig = Rig(worker("well"), worker("unwell", "unhealthy"), worker("leaving", "draining"))
    assert {rig.select().worker for _ in range(3)} == {"well"}
    assert rig.select(exclude=("well",)).worker == "unwell"
    assert rig.select(exclude=("well", "unwell")).reason == Refusal.NO_WORKER
    assert rig.select(pinned="leaving").worker == "leaving"
    assert rig.select(pinned="gone").reason == Refusal.NO_WORKER


def test_a_long_queue_of_requests_that_end_inside_their_answer_drains_in_order():
    rig = Rig(worker("w0"), max_in_flight=1)
    running = rig.select()
    for _ in range(1000):
        rig.select()
    rig.on_answer = rig.finish
    rig.finish(running)
    assert [answer.req_id for answer in rig.answers] == list(range(1, 1002))
