"""Which workers may serve which model and role."""

from collections.abc import Iterable
from math import inf
from typing import get_args

from coordinator.routing.estimation.latency import LatencyModel
from coordinator.routing.index.prefix_index import FLEET_ENTRIES, WORKER_ENTRIES, PrefixFilter
from coordinator.routing.ledger import WorkerLoad
from coordinator.routing.policies.least_load import LeastLoad
from coordinator.routing.policies.loading import PluginPolicy, Policy, usable_policy
from ipc.admission.eligibility import WorkerPool, workers_by_model, workers_for_role
from ipc.engines import capabilities_of
from ipc.routing_key import RoutingKey
from ipc.settings.routing import RoutingSettings
from ipc.workers import Role, Worker


class Pool(WorkerPool[WorkerLoad]):
    __slots__ = ("policy", "policy_name", "speeds", "learns", "next_lesson_at")

    def __init__(self, role: Role, learns: bool = True) -> None:
        super().__init__(role)
        self.policy: Policy = LeastLoad()
        self.policy_name = "pinned"
        self.speeds = LatencyModel(decodes=role != "context")
        self.learns = learns
        self.next_lesson_at = -inf if learns else inf

    def estimated_tokens(self, key: RoutingKey) -> int:
        """The prompt's size in the model's own tokens."""
        scale = self.speeds.tokens_per_key_token
        return round(key.num_tokens * (scale.value if key.from_text and scale.samples else 1))

    def set_members(self, members: list[WorkerLoad]) -> None:
        super().set_members(members)
        if self.learns:
            self.speeds.calibrate(members)


class Pools:
    def __init__(self) -> None:
        self.by_name: dict[tuple[str, Role], Pool] = {}
        self.pinned: dict[str, Pool] = {}
        self.empty_pool = Pool("any", learns=False)
        self.openings = PrefixFilter()
        self.candidates: dict[str, WorkerLoad] = {}
        self._workers: list[Worker] = []
        self._policy = "cache_aware"
        self._routing = RoutingSettings()
        self._limit: float = inf

    def configure(self, policy: str, routing: RoutingSettings, limit: int | None) -> None:
        self._policy, self._routing, self._limit = policy, routing, limit or inf
        self.set_workers(self._workers)

    def candidate(self, worker_id: str) -> WorkerLoad:
        """Also for an unknown id: a frontend may declare its load before the worker is found again."""
        if worker_id not in self.candidates:
            self.candidates[worker_id] = WorkerLoad(worker_id, self.openings)
        return self.candidates[worker_id]

    def set_workers(self, workers: Iterable[Worker]) -> None:
        self._workers = list(workers)
        self._forget_all_but({worker.spec.id for worker in self._workers})
        entries = min(WORKER_ENTRIES, FLEET_ENTRIES // max(1, len(self._workers)))
        for worker in self._workers:
            candidate = self.candidate(worker.spec.id)
            if candidate.incarnation != worker.incarnation:
                candidate.restart(worker.incarnation)
            candidate.limit = worker.spec.max_in_flight or self._limit
            candidate.cache.generation_size = entries // 2
            candidate.capabilities = capabilities_of(worker)

        by_name, pinned = self.by_name, self.pinned
        for pool in (*by_name.values(), *pinned.values()):
            pool.set_members([])  # Requests may still wait for one that is about to go.
        self.by_name, self.pinned = {}, {}
        for model, serving in workers_by_model(self._workers).items():
            fed = any(worker.spec.role == "context" and worker.state == "healthy" for worker in serving)
            for worker in serving:
                self.candidates[worker.spec.id].fed = fed and worker.spec.role == "generation"
            for role in get_args(Role):
                pool = self.by_name[model, role] = by_name.get((model, role)) or Pool(role)
                name = self._routing.models.get(model) or self._routing.roles.get(role) or self._policy
                if name != pool.policy_name:
                    pool.policy, pool.policy_name = usable_policy(name), name
                members = workers_for_role(serving, role)
                pool.set_members([self.candidates[w.spec.id] for w in members if w.state == "healthy"])
        for worker in self._workers:
            if worker.state in ("healthy", "draining"):
                pool = self.pinned[worker.spec.id] = pinned.get(worker.spec.id) or Pool("any", learns=False)
                pool.set_members([self.candidates[worker.spec.id]])

    def _forget_all_but(self, known: set[str]) -> None:
        for candidate in list(self.candidates.values()):
            if candidate.id not in known:
                candidate.restart(-1)
                # One with requests stays, so that they still count if its id comes back.
                if not candidate.in_flight:
                    candidate.unwatched.clear()
                    del self.candidates[candidate.id]

    def warnings(self) -> list[str]:
        policies = (pool.policy for pool in self.by_name.values())
        return sorted({policy.warning for policy in policies if isinstance(policy, PluginPolicy) and policy.warning})
