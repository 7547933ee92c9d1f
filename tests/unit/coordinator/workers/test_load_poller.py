"""What routing makes of the load that engines report."""

import asyncio

from coordinator.workers.load_poller import LoadPoller
from coordinator.workers.probes.load import EngineLoad
from coordinator.workers.registry import Registry
from ipc.routing_key import RoutingKey
from tests.support.router import Rig, worker


class Polled:
    """A router whose engines all give the report that a test sets."""

    def __init__(self, *members):
        self.rig = Rig(list(members))
        registry = Registry(lambda: None, self.rig.router)
        registry.replace("settings", [member.spec for member in members])
        registry.refresh(0)
        self._poller = LoadPoller(None, registry, self.rig.router)

    def poll(self, running):
        async def read(host):
            return [EngineLoad(running, 0)]

        self._poller._read = read
        for host, schedule in self._poller._due(self.rig.now):
            asyncio.run(self._poller._poll(host, schedule))


def engine(name, port, **fields):
    return worker(name, kind="http", url=f"http://127.0.0.1:{port}", **fields)


def test_our_requests_to_an_engine_in_one_role_are_no_outside_work_for_its_other_role():
    fleet = Polled(engine("p", 1, role="context"), engine("d", 1, role="generation"), engine("e", 2, role="generation"))
    for _ in range(8):
        fleet.rig.select(exclude=("e",))
    for _ in range(4):
        fleet.rig.select(role="context")
    fleet.poll(12)
    assert [fleet.rig.stat("outside_requests", name) for name in "pde"] == [0, 0, 3]


def test_a_report_is_forgotten_once_the_engine_is_no_longer_asked():
    fleet = Polled(engine("w0", 1), engine("w1", 2))
    fleet.rig.serve(RoutingKey(100))
    fleet.poll(8)
    assert fleet.rig.stat("outside_requests") == 2
    fleet.rig.wait(100)
    fleet.poll(8)
    assert fleet.rig.stat("outside_requests") == 0


def learn_prompts_of_2000_tokens(rig):
    answer = rig.select(RoutingKey(2000))
    rig.wait(2)
    rig.first_token(answer)
    rig.finish(answer, prompt_tokens=2000, completion_tokens=10)


def test_a_queue_of_outside_requests_stops_counting_when_they_are_cancelled():
    rig = Rig(1)
    learn_prompts_of_2000_tokens(rig)
    rig.select(RoutingKey(500))
    for outside, pending in ((1000, 2_000_000), (1, 2500), (0, 500)):
        rig.router.report_load("w0", outside, outside, rig.now)
        assert rig.stat("pending_tokens") == pending


def test_the_queue_of_a_decode_worker_is_no_prompt_work():
    rig = Rig([worker("p", role="context"), worker("w0", role="generation")])
    learn_prompts_of_2000_tokens(rig)
    rig.router.report_load("w0", 4, 10, rig.now)
    assert (rig.stat("outside_requests"), rig.stat("pending_tokens")) == (1, 0)
