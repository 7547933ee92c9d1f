"""What a frontend that routes alone adds to the shared rules of admission."""

import itertools
import os
import random
import time

import pytest

from frontends.routing.local import LocalSelector
from frontends.routing.node_use import NodeUse
from ipc import metrics
from ipc.admission.window import Window
from ipc.counters import Counters, create_memory
from ipc.keys import Allowance, KeyLimits
from ipc.link import Finish, HeldReservation, Outcome, Refusal, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.settings.routing import Limits
from ipc.shared_limits import COORDINATOR, LOAD_SECONDS, SharedLimits, Terms
from ipc.workers import Topology
from tests.support.router import MODEL, worker


@pytest.fixture
def memory():
    descriptor = create_memory()
    yield descriptor
    os.close(descriptor)


class Rig:
    def __init__(self, *workers, frontends=1, keys=None, node=None, **limits):
        self.answers = []
        self.on_answer = lambda answer: None
        self.now = 1000
        self._ids = itertools.count(1)
        self.selector = LocalSelector(Limits(**limits), keys or {}, self._deliver, node)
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


def three_frontends(memory, own_limit=None, **settings):
    only = worker("w0", max_in_flight=own_limit)
    return [Rig(only, frontends=3, node=NodeUse(memory, process), **settings) for process in (1, 2, 3)]


def admitted(rigs, count=60):
    chooser = random.Random(0)
    return sum(isinstance(chooser.choice(rigs).select(), Selected) for _ in range(count))


LIMITS = [
    ({"max_in_flight": 9}, 9),
    ({"max_in_flight": 1}, 1),
    ({"max_in_flight_per_worker": 8}, 8),
    ({"max_in_flight_per_worker": 8, "own_limit": 12}, 12),
    ({"keys": {"": KeyLimits(max_in_flight=8)}}, 8),
    ({"keys": {"": KeyLimits(requests_per_minute=12)}}, 12),
    ({"keys": {"": KeyLimits(tokens_per_minute=160)}}, 16),
]


@pytest.mark.parametrize(("settings", "whole"), LIMITS)
@pytest.mark.parametrize("busy", [1, 3])
def test_frontends_together_admit_exactly_a_limit_however_the_requests_fall(memory, settings, whole, busy):
    assert admitted(three_frontends(memory, **settings)[:busy]) == whole


@pytest.mark.parametrize(("settings", "whole"), LIMITS)
def test_a_node_of_a_cluster_keeps_to_its_part_of_a_limit(memory, settings, whole):
    SharedLimits(memory, COORDINATOR).write(Terms(node_frontends=3, cluster_frontends=12), 1000)
    assert admitted(three_frontends(memory, **settings)) == max(1, whole // 4)


def test_what_another_frontend_holds_counts_until_it_stops_saying_so(memory):
    first, second, _ = three_frontends(memory, keys={"": KeyLimits(max_in_flight=6)})
    first.selector.declare([HeldReservation(n, "any", "w0", MODEL, 10, "", False) for n in range(5)], first.now)
    assert admitted([second]) == 1
    second.now += LOAD_SECONDS
    assert admitted([second]) == 5


def test_a_busy_frontend_leaves_room_for_another_frontends_queue(memory):
    busy, other, _ = three_frontends(memory, max_in_flight=2)
    running = [busy.select() for _ in range(6)][:2]
    assert other.select() is None
    busy.finish(running[0])
    other.selector.tick(other.now)
    assert (len(busy.answers), len(other.answers)) == (2, 1)


def test_the_coordinators_window_goes_on_and_runs_out_in_its_own_time(memory):
    Window(SharedLimits(memory, COORDINATOR).open_window("", "requests")).add(10, 970)
    rigs = three_frontends(memory, keys={"": KeyLimits(requests_per_minute=12)})
    assert admitted(rigs) == 2
    assert rigs[0].select().retry_after == 30
    for rig in rigs:
        rig.now += 30
    assert admitted(rigs) == 10


def test_a_budget_runs_out_with_the_tokens_that_any_frontend_counts(memory):
    budget = Allowance("100 tokens a day", 100, time.time() + 3600)
    SharedLimits(memory, COORDINATOR).write(Terms(budgets={"": (budget,)}), 1000)
    rig = three_frontends(memory, keys={"": KeyLimits(tokens_per_day=100)})[0]
    counters = Counters(memory, 2)
    prompt_tokens = counters.index(metrics.USAGE, "", MODEL) + 1
    counters.values[prompt_tokens] = 99.0
    assert isinstance(rig.select(), Selected)
    counters.values[prompt_tokens] = 100.0
    rig.now += 0.01
    assert "100 tokens a day" in rig.select().message


def test_the_queue_is_shared_out_too():
    rig = Rig(worker("w0"), frontends=4, max_in_flight=1, queue_size=8)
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
