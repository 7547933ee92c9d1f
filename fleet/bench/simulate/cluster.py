"""Simulated engines behind the real router, in virtual time. Their number can follow the real autoscaler."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import cycle
from math import inf
from typing import Literal

from coordinator.routing.router import Router
from coordinator.workers.probes.load import POLL_SECONDS
from fleet.bench.simulate.engine import EngineModel, Job, SimulatedEngine
from fleet.bench.trace import Row
from fleet.scaling.autoscaler import Autoscaler, least_valuable
from ipc.link import Finish, Outcome, Select, Selected
from ipc.replicas import SAMPLE_SECONDS, GroupStatus
from ipc.routing_key import RoutingKey
from ipc.settings.routing import Limits, RoutingSettings
from ipc.workers import Worker, WorkerSpec, WorkerState

_MODEL = "simulated"

# `load`: the engines' counts of requests, as the coordinator polls them. `everything`: each request, as its own.
Visibility = Literal["nothing", "load", "everything"]


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """Lets the number of replicas move between `least`, with which it begins, and the number of engines."""

    least: int
    start_seconds: float
    idle_timeout: float


@dataclass(frozen=True, kw_only=True)
class Bypass:
    """Traffic that goes straight to the first engine, and what the router gets to know of it."""

    rows: Sequence[Row]
    router_sees: Visibility = "load"


@dataclass(eq=False)
class Replica:
    """One engine, from its start to its stop."""

    name: str
    engine: SimulatedEngine
    started_at: float
    ready_at: float
    state: WorkerState = "starting"
    stopped_at: float = inf
    due_at: float = inf  # its engine's next event
    served: int = 0


class SimulatedCluster:
    """Drives the router as frontends would: it sees routing keys, first tokens and usage, and nothing else."""

    def __init__(
        self,
        policy: str,
        models: Sequence[EngineModel],
        block_tokens: int,
        stream: bool,
        scaling: Scaling | None,
        bypass: Bypass | None,
    ) -> None:
        self.replicas: list[Replica] = []  # all that have ever run
        self.peak = 0
        self._most = len(models)
        self._models = cycle(models)
        self._block_tokens = block_tokens
        self._stream = stream
        self._scaling = scaling
        self._autoscaler = Autoscaler()
        self._sample_at = 0.0 if scaling else inf
        self._sees_bypass = bypass is not None and bypass.router_sees == "everything"
        # With no other traffic, an engine's report would tell the router nothing.
        self._poll_at = 0.0 if bypass and bypass.router_sees == "load" else inf
        self._events: list[tuple[float, int]] = []  # a heap of times and replicas; stale if the time is not `due_at`
        self._router = Router()
        self._router.configure(policy, RoutingSettings(), Limits(), {}, 0)
        self._session = self._router.open(lambda _: None)  # With no limits, nothing waits.
        for _ in range(scaling.least if scaling else self._most):
            self._start(0, 0).state = "healthy"
        self._publish(0)

    def submit(self, job: Job, key: RoutingKey) -> None:
        now = job.arrived_at
        self._advance(now)
        answer = self._router.select(self._session, Select(job.number, "any", 0, _MODEL, key, self._stream), now)
        assert isinstance(answer, Selected)
        replica = self.replicas[int(answer.worker)]
        replica.engine.submit(job, now)
        replica.served += 1
        self._schedule(replica)

    def submit_bypassing(self, job: Job) -> None:
        now = job.arrived_at
        self._advance(now)
        replica = self.replicas[0]
        if self._sees_bypass:
            select = Select(job.number, "any", 0, _MODEL, RoutingKey(job.input_tokens), pinned=replica.name)
            self._router.select(self._session, select, now)
        replica.engine.submit(job, now)
        self._schedule(replica)

    def finish(self) -> None:
        self._run_until(inf)

    def replica_seconds(self, until: float) -> float:
        """A replica counts while it starts and while it drains, too."""
        return sum(min(replica.stopped_at, until) - replica.started_at for replica in self.replicas)

    def _advance(self, until: float) -> None:
        """Runs the engines, the autoscaler and the polls of load."""
        while (now := min(self._sample_at, self._poll_at)) <= until:
            self._run_until(now)
            if now == self._sample_at:
                self._scale(now)
                self._sample_at += SAMPLE_SECONDS
            else:
                self._poll(now)
                self._poll_at += POLL_SECONDS
        self._run_until(until)

    def _poll(self, now: float) -> None:
        for replica in self._running():
            running, waiting = replica.engine.load()
            outside = running + waiting - self._router.in_flight(replica.name)
            self._router.report_load(replica.name, outside, waiting, now)

    def _schedule(self, replica: Replica) -> None:
        replica.due_at = replica.engine.next_event_at()
        if replica.due_at < inf:
            heappush(self._events, (replica.due_at, int(replica.name)))

    def _run_until(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            now, index = heappop(self._events)
            replica = self.replicas[index]
            if now != replica.due_at:
                continue
            job = replica.engine.advance(now)
            if job.finished_at == now:
                usage = job.input_tokens, job.cached_tokens, job.output_tokens
                self._router.finish(self._session, Finish(job.number, "any", Outcome.OK, *usage), now)
            elif self._stream:
                self._router.first_token(self._session, job.number, "any", now)
            self._schedule(replica)

    def _scale(self, now: float) -> None:
        scaling = self._scaling
        assert scaling
        (load,) = self._router.sample_loads(now)
        self._autoscaler.update(load, now, scaling.start_seconds, scaling.idle_timeout)
        running = self._running()
        before = [replica.state for replica in running]
        placed = [replica for replica in running if replica.state != "draining"]
        wanted = max(self._autoscaler.rise_to, min(len(placed), self._autoscaler.fall_to), scaling.least)
        for _ in range(min(wanted - len(placed), self._most - len(running))):
            self._start(now, scaling.start_seconds)
        if wanted < len(placed):
            leaving = least_valuable((replica.name for replica in placed), load.cache_worth)
            self.replicas[int(leaving)].state = "draining"
        for replica in running:
            if replica.state == "starting" and now >= replica.ready_at:
                replica.state = "healthy"
            elif replica.state == "draining" and replica.due_at == inf:
                replica.stopped_at = now
        if [replica.state for replica in self._running()] != before:
            self._publish(now)

    def _start(self, now: float, seconds: float) -> Replica:
        engine = SimulatedEngine(next(self._models), self._block_tokens)
        self.replicas.append(Replica(str(len(self.replicas)), engine, now, now + seconds))
        self.peak = max(self.peak, len(self._running()))
        return self.replicas[-1]

    def _running(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.stopped_at == inf]

    def _publish(self, now: float) -> None:
        workers = [Worker(spec=WorkerSpec(id=one.name), state=one.state, models=(_MODEL,)) for one in self._running()]
        group = GroupStatus(name=_MODEL, models=(_MODEL,), follows_load=self._scaling is not None)
        self._router.set_workers(workers, now, groups=[group])
