"""A router with a fake clock and one session."""

import itertools
from random import Random

from coordinator.routing.router import Router
from ipc.link import Finish, Outcome, Select
from ipc.routing_key import RoutingKey, namespace, text_key
from ipc.settings.routing import Limits, RoutingSettings
from ipc.workers import Worker, WorkerSpec

MODEL = "m"


def worker(name, state="healthy", incarnation=0, models=(MODEL,), **spec):
    return Worker(spec=WorkerSpec(id=name, **spec), state=state, incarnation=incarnation, models=models)


def workers(count):
    return [worker(f"w{number}") for number in range(count)]


def text(name, tokens):
    return Random(str(name)).randbytes(4 * tokens)


def prompt(*parts, seed=None):
    return text_key(seed or namespace(MODEL), memoryview(b"".join(parts)))


class Rig:
    def __init__(self, members=2, counters=None, **settings):
        self.router, self.now, self.delivered = Router(counters), 1000.0, []
        self._ids = itertools.count(1)
        self.configure(**settings)
        self.set_workers(*(workers(members) if isinstance(members, int) else members))
        self.session = self.open()

    def open(self, lease=None):
        return self.router.open(self.delivered.append, lease)

    def configure(self, policy="cache_aware", routing=None, keys=None, **limits):
        self.router.configure(policy, routing or RoutingSettings(), Limits(**limits), keys or {}, self.now)

    def set_workers(self, *members):
        self.members = members
        self.router.set_workers(members, self.now)

    def wait(self, seconds):
        self.now += seconds
        self.router.tick(self.now)

    def select(self, key=None, role="any", model=MODEL, session=None, req_id=None, **fields):
        self.last_id = req_id or next(self._ids)
        select = Select(self.last_id, role, 0, model, key or RoutingKey(10), **fields)
        return self.router.select(session or self.session, select, self.now)

    def first_token(self, answer):
        self.router.first_token(self.session, answer.req_id, answer.role, self.now)

    def finish(self, answer, outcome=Outcome.OK, session=None, **usage):
        finish = Finish(answer.req_id, answer.role, outcome, **usage)
        return self.router.finish(session or self.session, finish, self.now)

    def serve(self, key=None, **fields):
        answer = self.select(key, **fields)
        self.first_token(answer)
        self.finish(answer)
        return answer

    def loads(self):
        return [self.router.in_flight(member.spec.id) for member in self.members]

    def stat(self, name, worker_id="w0"):
        return self.router.worker_stats(worker_id, self.now)[name]
