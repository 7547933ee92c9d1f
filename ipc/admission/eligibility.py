"""Which workers may take a request: by role, by capability and by free capacity."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, Generic, TypeVar

from ipc.engines import Capabilities
from ipc.link import Select
from ipc.routing_key import RoutingKey
from ipc.workers import DECODE, PREFILL, ModelStatus, Role, Worker


def workers_for_role(workers: Sequence[Worker], role: Role) -> list[Worker]:
    """Those of one model's workers that serve selections for `role`, whatever their state.

    `any` gets every worker that can produce an answer. Prefill and decode each get their dedicated workers,
    or the ordinary workers if the model has no dedicated ones.
    """
    if role == "any":
        return [worker for worker in workers if worker.spec.role != PREFILL]
    dedicated = [worker for worker in workers if worker.spec.role == role]
    return dedicated or [worker for worker in workers if worker.spec.role == "any"]


def serving_role(workers: Sequence[Worker]) -> Role:
    """The role under which a frontend selects the one of a model's workers that produces the answer."""
    return DECODE if {worker.spec.role for worker in workers} - {PREFILL} == {DECODE} else "any"


def workers_by_model(workers: Iterable[Worker], models: Iterable[str] = ()) -> dict[str, list[Worker]]:
    """`models` are listed even if they have no worker."""
    by_model: dict[str, list[Worker]] = {model: [] for model in models}
    for worker in workers:
        for model in worker.models:
            by_model.setdefault(model, []).append(worker)
    return by_model


class PoolMember:
    """A worker as admission sees it. `AdmissionController` keeps `in_flight`."""

    __slots__ = ("id", "capabilities", "limit", "in_flight", "pools")

    def __init__(self, worker_id: str) -> None:
        self.id = worker_id
        self.capabilities: Capabilities = 0
        self.limit = inf
        self.in_flight = 0
        self.pools: list[WorkerPool[Any]] = []

    def set_limit(self, limit: float) -> None:
        was_open = self.in_flight < self.limit
        self.limit = limit
        if was_open != (self.in_flight < limit):
            for pool in self.pools:
                pool.open = [member for member in pool.members if member.in_flight < member.limit]

    def accepts(self, select: Select) -> bool:
        """Whether this worker meets all of the request's needs and has not been excluded, whatever its load."""
        return not select.requires & ~self.capabilities and self.id not in select.exclude


M = TypeVar("M", bound=PoolMember)


class WorkerPool(Generic[M]):
    """The workers that a selection is made among. A worker can be in several pools."""

    __slots__ = ("role", "members", "open", "missing_capabilities", "is_coming")

    def __init__(self, role: Role) -> None:
        self.role = role
        self.members: list[M] = []
        self.open: list[M] = []  # the members that are below their limit
        # The capabilities that at least one member lacks. A request that needs none of these skips the filter.
        self.missing_capabilities: Capabilities = 0
        self.is_coming = False  # It has no member yet, and requests wait for the model to be loaded.

    def set_members(self, members: list[M]) -> None:
        """Call this again after a change to a member's limit or capabilities."""
        for member in self.members:
            member.pools.remove(self)
        self.members = members
        self.is_coming = False
        self.open = [member for member in members if member.in_flight < member.limit]
        self.missing_capabilities = 0
        for member in members:
            member.pools.append(self)
            self.missing_capabilities |= ~member.capabilities

    def await_model(self, status: ModelStatus) -> None:
        """Call this after `set_members`. Only the selection of the worker that answers waits."""
        if status.is_coming and self.role != PREFILL:
            self.set_members([])  # Decode workers may be ready before the prefill worker that they need.
            self.is_coming = True

    def can_serve(self, select: Select) -> bool:
        """Whether a member could take the request, now or once that member has room."""
        return any(member.accepts(select) for member in self.members)

    def open_for(self, select: Select) -> list[M]:
        """The members that can take the request now."""
        if select.exclude or select.requires & self.missing_capabilities:
            return [member for member in self.open if member.accepts(select)]
        return self.open

    def estimated_tokens(self, key: RoutingKey) -> int:
        """The prompt's size in the model's own tokens, which is what an API key is charged on arrival."""
        return key.num_tokens
