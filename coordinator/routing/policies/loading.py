"""The interface of a routing policy, and finding one by name."""

import logging
from collections.abc import Callable, Sequence
from copy import copy
from difflib import get_close_matches
from importlib import import_module
from typing import Protocol

from coordinator.routing.ledger import Reservation, WorkerLoad
from coordinator.routing.policies.cache_aware.policy import CacheAware
from coordinator.routing.policies.conversation import Conversation
from coordinator.routing.policies.least_load import LeastLoad
from coordinator.routing.policies.power_of_two import PowerOfTwo
from coordinator.routing.policies.round_robin import RoundRobin
from coordinator.routing.policies.views import RequestView, WorkerView

log = logging.getLogger(__name__)


class Policy(Protocol):
    """What the router calls. One is made for each model and role."""

    def choose(self, reservation: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        """Returns one of `workers`, which are never empty and all able to take the request. It must not block."""


class UserPolicy(Protocol):
    """What a user writes: the same call, on read-only views."""

    def choose(self, request: RequestView, workers: Sequence[WorkerView], now: float) -> WorkerView: ...


BUILT_IN: dict[str, Callable[[], Policy]] = {
    "cache_aware": CacheAware,
    "conversation": Conversation,
    "least_load": LeastLoad,
    "power_of_two": PowerOfTwo,
    "round_robin": RoundRobin,
}


class PolicyError(ValueError):
    """A policy's name stands for nothing that can be used."""


def check_policy(name: str) -> None:
    """Raises `PolicyError` unless `name` is built in, or names a class that can be imported and made."""
    if name not in BUILT_IN:
        _load_user_policy(name)


def make_policy(name: str) -> Policy:
    """Returns a policy that cannot fail a request, whatever `name` stands for."""
    return BUILT_IN[name]() if name in BUILT_IN else PluginPolicy(name)


def _load_user_policy(name: str) -> UserPolicy:
    module, colon, attribute = name.partition(":")
    if not (module and colon and attribute):
        nearest = get_close_matches(name, BUILT_IN, 1)
        hint = f"did you mean {nearest[0]}? " if nearest else ""
        raise PolicyError(f"unknown policy {name!r}; {hint}Use {', '.join(BUILT_IN)} or package.module:Class")
    try:
        policy: UserPolicy = getattr(import_module(module), attribute)()
    except (Exception, SystemExit) as error:
        raise PolicyError(f"policy {name!r} cannot be loaded: {type(error).__name__}: {error}") from error
    if not callable(getattr(policy, "choose", None)):
        raise PolicyError(f"policy {name!r} has no method choose(request, workers, now)")
    return policy


class PluginPolicy:
    """Runs a user's policy. Whenever that raises, or returns anything but one of the workers, `least_load` decides."""

    def __init__(self, name: str) -> None:
        self.warning = ""
        self._name = name
        self._fallback = LeastLoad()
        self._members: list[WorkerLoad] = []
        self._views: dict[WorkerLoad, WorkerView] = {}
        self._policy: UserPolicy | None = None
        try:
            self._policy = _load_user_policy(name)
        except PolicyError as error:
            self._warn(f"{error}; least_load is used instead")

    def choose(self, reservation: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        if self._policy is None:
            return self._fallback.choose(reservation, workers, now)
        if reservation.pool.members is not self._members:
            self._members = reservation.pool.members
            self._views = {worker: self._views.get(worker) or WorkerView(worker) for worker in self._members}
        views = tuple(map(self._views.__getitem__, workers))
        try:
            chosen = self._policy.choose(RequestView(reservation), views, now)
        except (Exception, SystemExit) as error:
            fault = f"raised {type(error).__name__}: {str(error)[:200]}"
        else:
            for worker, view in zip(workers, views, strict=True):
                if view is chosen:
                    return worker
            fault = f"returned a {type(chosen).__name__} that is not one of its workers"
        self._warn(f"policy {self._name!r} {fault}; least_load places such requests")
        reservation.reason = f"the policy {fault}, so least_load chose"
        return self._fallback.choose(reservation, workers, now)

    def _warn(self, warning: str) -> None:
        if not self.warning:
            log.warning("%s", warning)
        self.warning = warning


class BuiltInPolicy:
    """A built-in policy that a user's policy can ask, for example to choose among workers that it has filtered."""

    def __init__(self, name: str) -> None:
        self._policy = BUILT_IN[name]()

    def choose(self, request: RequestView, workers: Sequence[WorkerView], now: float) -> WorkerView:
        views = {view._load: view for view in workers}
        # The built-in policy writes its findings to a copy, because the caller may not take its choice.
        return views[self._policy.choose(copy(request._reservation), list(views), now)]
