"""A frontend's change from the coordinator to its own selector, on a fake clock."""

import asyncio
import os
from unittest import mock

import pytest

from frontends.proxy.request import ProxyRequest
from frontends.proxy.topology import TopologyView
from frontends.routing.coordinator_client import CoordinatorClient
from frontends.routing.node_use import NodeUse
from ipc.admission.window import Window
from ipc.counters import Counters, create_memory
from ipc.keys import KeyLimits
from ipc.link import Pong, Refusal
from ipc.routing_key import RoutingKey
from ipc.settings.routing import Limits
from ipc.shared_limits import COORDINATOR, SharedLimits
from ipc.workers import Topology
from tests.support.router import MODEL, worker


@pytest.mark.parametrize("trouble", ["frozen", "killed"])
@pytest.mark.parametrize("quantity", ["requests", "tokens"])
def test_a_request_in_the_coordinators_queue_is_not_refused_for_its_own_charge(request, trouble, quantity):
    memory = create_memory()
    request.addfinalizer(lambda: os.close(memory))
    now = 1000.0
    limits = {"": KeyLimits(**{f"{quantity}_per_minute": 10})}
    client = CoordinatorClient(TopologyView({}), Limits(), limits, Counters(memory, 1), lambda: now, NodeUse(memory, 1))

    def ask(number):
        listener = mock.Mock()
        fields = {"model": MODEL, "key": RoutingKey(10), "requires": 0}
        client.select(ProxyRequest(number, None, "", b"", b"", b"", b"", b"", **fields), "any", listener, (), False)
        return listener

    async def lose_the_coordinator():
        nonlocal now
        sent = []
        client.on_link_up(sent.append)
        client.learn(Topology(workers=(worker("w0"),)))
        queued = ask(1)
        Window(SharedLimits(memory, COORDINATOR).open_window("", quantity)).add(10, now)  # It fills the window.
        client.tick(now)
        client.on_messages([Pong(sent[-1].serial)])
        unheard = ask(2)
        if trouble == "killed":
            client.on_link_down()
        for _ in range(2):
            now += 1
            client.tick(now)
        await asyncio.sleep(0)
        return queued, unheard

    queued, unheard = asyncio.run(lose_the_coordinator())
    queued.on_selected.assert_called_once()
    assert unheard.on_refused.call_args.args[0] == Refusal.RATE_LIMIT
