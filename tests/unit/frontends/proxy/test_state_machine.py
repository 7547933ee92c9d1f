"""Random clients, workers and coordinators, in any order. Each seed is one history."""

import math
import random

import pytest
from msgspec.structs import replace

from frontends.proxy.request import Fault
from frontends.proxy.states import State
from ipc.settings.routing import Limits
from tests.support.proxy_rig import CHAT, Rig, chat, chunk, completion, engine, event, generator

FLEETS = {
    "engines": [engine("a", supervised=True), engine("b"), engine("c", "other")],
    "mixed": [engine("a"), generator("g"), generator("h")],
    "in turn": [engine(name, role="context") for name in "pq"] + [engine(name, role="generation") for name in "de"],
    "at once": [engine(name, "sglang", role="context", supervised=True) for name in "pq"]
    + [engine(name, "sglang", role="generation", supervised=True) for name in "de"],
    "generator pairs": [generator("p", role="context"), generator("d", role="generation"), engine("a")],
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
REQUEST_OBJECTS = {"Exchange", "ProxyRequest", "ResponseWriter", "PrefillDecodeAttempt", "Pair", "Merge", "Failover"}


class History:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.fleet = list(FLEETS.values())[seed % len(FLEETS)]
        limits = Limits(max_in_flight_per_worker=self.random.choice([None, 1, 2]), queue_size=4)
        self.rig = Rig(*self.fleet, limits=limits)
        self.rig.coordinator.ignores_needs = self.random.random() < 0.2
        self.clients = []
        self.states = set()

    @property
    def open_clients(self):
        return [client for client in self.clients if client.exchange]

    async def step(self):
        actions = [self.arrive, self.client_acts, self.worker_acts, self.change_workers, self.change_link]
        self.random.choices(actions, [3, 1, 10, 1, 0.5])[0]()
        self.check()
        if self.random.random() < 0.1:
            seconds = self.random.choice([0.5, 4, 70, 310])
            await self.rig.advance(seconds, step=seconds)
        elif self.random.random() < 0.8:
            await self.rig.settle()
        self.check()

    def check(self):
        assert self.rig.proxy.exchanges == {client.exchange for client in self.open_clients}
        for exchange in self.rig.proxy.exchanges:
            assert exchange.deadline < math.inf
            self.states.add(exchange.state)

    def arrive(self):
        extra = self.random.choice(
            [{}, {}, {}, {"n": 2}, {"tools": TOOLS, "best_of": 2}, {"max_tokens": 2}, {"model": "none"}]
        )
        path = self.random.choice([CHAT, CHAT, CHAT, "/v1/messages", "/v1/embeddings"])
        self.clients.append(self.rig.start(chat(stream=self.random.random() < 0.7, **extra), path))

    def client_acts(self):
        if self.open_clients:
            client = self.random.choice(self.open_clients)
            self.random.choice([client.hang_up, client.exchange.pause, client.exchange.resume])()

    def worker_acts(self):
        if not self.rig.running:
            return
        sent = self.random.choice(self.rig.running)
        roll = self.random.random()
        if roll < 0.2:
            sent.fail(self.random.choice(list(Fault)))
        elif roll < 0.3 and not sent.has_head:
            sent.reply({"error": {"message": "no"}}, self.random.choice([400, 429, 500, 503]))
        elif not sent.stream:
            sent.reply(completion(finish=self.random.choice(["length"] * 4 + ["abort"]), kv_transfer_params={"a": 1}))
        elif roll < 0.8:
            error = event({"error": {"message": "no", "code": 500}})
            odd = [
                chunk(role="assistant"),
                b": ping\n\n",
                error,
                chunk(finish="abort"),
                chunk(tool_calls=[{"index": 0}]),
            ]
            sent.send(self.random.choice([chunk("a")] * 8 + odd))
        elif roll < 0.85:
            sent.send(chunk("b")[:20])
            sent.end()
        else:
            sent.finish()

    def change_workers(self):
        states = [{}] * 4 + [{"state": "unhealthy"}, {"state": "unhealthy", "unresponsive": True}]
        present = [worker for worker in self.fleet if self.random.random() < 0.85]
        self.rig.set_workers(*(replace(worker, **self.random.choice(states)) for worker in present))

    def change_link(self):
        self.rig.coordinator.silent = self.random.random() < 0.3
        if self.random.random() < 0.6:
            self.rig.disconnect()
            if self.random.random() < 0.5:
                self.rig.connect()

    async def leave_alone(self):
        """Every client reads, and no worker says anything more, so that only deadlines can end a request."""
        for client in self.open_clients:
            client.exchange.resume()
        for _ in range(100):
            if self.open_clients:
                await self.rig.advance(100, step=100)
                self.check()


@pytest.mark.parametrize("seed", range(150))
async def test_every_request_ends_once_and_releases_what_it_held(seed, live_objects):
    history = History(seed)
    for _ in range(80):
        await history.step()
    await history.leave_alone()
    rig = history.rig
    assert history.open_clients == []
    assert rig.metric("fleet_requests_total") == len(history.clients)
    # Only a prefill leg may linger, for a few seconds after its request.
    assert [sent.worker for sent in rig.running if sent.worker not in "pq"] == []
    for sent in list(rig.running):
        sent.cancel()
    rig.coordinator.silent = False
    rig.connect()
    await rig.settle()
    assert rig.coordinator.held == {}
    assert {type(each).__name__ for each in live_objects()} & REQUEST_OBJECTS == set()


async def test_the_histories_reach_every_state():
    states = set()
    for seed in range(40):
        history = History(seed)
        for _ in range(80):
            await history.step()
            history.rig.coordinator.turn()
            history.check()
        await history.leave_alone()
        states |= history.states
    assert states == set(State) - {State.CLOSED}
