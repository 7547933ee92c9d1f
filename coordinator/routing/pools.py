"""Sorts the fleet's workers into pools, and gives each pool its policy."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import get_args

from coordinator.routing.feedback import calibrate
from coordinator.routing.index.prefix_filter import PrefixFilter
from coordinator.routing.index.prefix_index import FLEET_ENTRIES, WORKER_ENTRIES
from coordinator.routing.ledger import Pool, WorkerLoad
from coordinator.routing.load_meter import LoadMeter
from coordinator.routing.policies.least_load import LeastLoad
from coordinator.routing.policies.loading import PluginPolicy, Policy, make_policy
from ipc.admission.eligibility import workers_by_model, workers_for_role
from ipc.engines import capabilities_of
from ipc.replicas import GroupStatus
from ipc.settings.routing import RoutingSettings
from ipc.workers import DECODE, PREFILL, ModelStatus, Role, Worker


class Pools:
    """A pool for each model and role, and one for each worker that requests can be pinned to."""

    def __init__(self) -> None:
        self.by_name: dict[tuple[str, Role], Pool] = {}
        self.pinned: dict[str, Pool] = {}
        self.empty_pool = Pool("any", learns=False)
        self.policies: dict[Pool, Policy] = {}
        self.prefix_filter = PrefixFilter()
        self.loads: dict[str, WorkerLoad] = {}
        self.meters: dict[tuple[str, bool], LoadMeter] = {}  # by model, and whether it is of the prefill workers
        self.workers: list[Worker] = []
        self._models: Mapping[str, ModelStatus] = {}
        self._default_policy = "cache_aware"
        self._routing = RoutingSettings()
        self._limit_per_worker: float = inf

    def configure(self, default_policy: str, routing: RoutingSettings, limit_per_worker: int | None) -> None:
        self._default_policy = default_policy
        self._routing = routing
        self._limit_per_worker = limit_per_worker or inf
        self.set_workers(self.workers, self._models)

    def load_of(self, worker_id: str) -> WorkerLoad:
        """Makes a record for an unknown id, because a frontend may declare load before its worker is found again."""
        if worker_id not in self.loads:
            self.loads[worker_id] = WorkerLoad(worker_id, self.prefix_filter)
        return self.loads[worker_id]

    def measure(self, groups: Iterable[GroupStatus]) -> None:
        """Gives a meter to the pools of each group that needs one. Call this after `set_workers`."""
        previous = self.meters
        self.meters = {}
        for measured in self.by_name.values():
            measured.meter = None
        for group in groups:
            if not (group.follows_load or group.adapters):
                continue
            # Prefill replicas also follow the model's answers, which tell them when to start the first.
            for role in get_args(Role) if group.role == PREFILL else ("any", DECODE):
                key = group.models[0], role == PREFILL
                meter = self.meters.setdefault(key, previous.get(key) or LoadMeter(*key))
                for name in (*group.models, *group.adapters):
                    if pool := self.by_name.get((name, role)):
                        pool.meter = meter

    def set_workers(self, workers: Iterable[Worker], models: Mapping[str, ModelStatus]) -> None:
        self.workers = list(workers)
        self._models = models
        self._update_loads()
        # Empty every pool first. Queued requests may refer to a pool that is about to go, and are then refused.
        for pool in self.policies:
            pool.set_members([])
        self._fill_model_pools()
        self._fill_pinned_pools()
        self.policies = {pool: self.policies[pool] for pool in (*self.by_name.values(), *self.pinned.values())}

    def warnings(self) -> list[str]:
        plugins = (policy for policy in self.policies.values() if isinstance(policy, PluginPolicy))
        return sorted({plugin.warning for plugin in plugins if plugin.warning})

    def _update_loads(self) -> None:
        for worker_id in self.loads.keys() - {worker.spec.id for worker in self.workers}:
            load = self.loads[worker_id]
            load.restart(-1)
            # A removed worker's record stays while it has requests, so that they still count if its id comes back.
            if not load.in_flight:
                load.non_streaming_prefills.clear()
                del self.loads[worker_id]
        index_entries = min(WORKER_ENTRIES, FLEET_ENTRIES // max(1, len(self.workers)))
        for worker in self.workers:
            load = self.load_of(worker.spec.id)
            if load.incarnation != worker.incarnation:
                load.restart(worker.incarnation)
            load.limit = worker.spec.max_in_flight or self._limit_per_worker
            load.group = worker.spec.group
            load.capabilities = capabilities_of(worker)
            load.index.generation_size = index_entries // 2

    def _fill_model_pools(self) -> None:
        previous = self.by_name
        self.by_name = {}
        for model, workers in workers_by_model(self.workers, self._models).items():
            has_prefill = any(worker.spec.role == PREFILL and worker.state == "healthy" for worker in workers)
            for worker in workers:
                self.loads[worker.spec.id].has_remote_prefill = has_prefill and worker.spec.role == DECODE
            for role in get_args(Role):
                pool = self.by_name[model, role] = previous.get((model, role)) or Pool(role)
                members = workers_for_role(workers, role)
                policy_name = self._policy_name(model, role, members)
                if pool not in self.policies or policy_name != pool.policy_name:
                    pool.policy_name = policy_name
                    self.policies[pool] = make_policy(policy_name)
                pool.set_members([self.loads[worker.spec.id] for worker in members if worker.state == "healthy"])
                if model in self._models:
                    pool.await_model(self._models[model])
                calibrate(pool)

    def _fill_pinned_pools(self) -> None:
        previous = self.pinned
        self.pinned = {}
        for worker in self.workers:
            if worker.state in ("healthy", "draining"):
                pool = self.pinned[worker.spec.id] = previous.get(worker.spec.id) or Pool("any", learns=False)
                pool.set_members([self.loads[worker.spec.id]])
                self.policies[pool] = LeastLoad()

    def _policy_name(self, model: str, role: Role, members: list[Worker]) -> str:
        name = self._routing.models.get(model) or self._routing.roles.get(role)
        if not name and any(worker.spec.role == DECODE for worker in members):
            name = self._routing.roles.get("any")  # `any` covers every worker that produces answers.
        return name or self._default_policy
