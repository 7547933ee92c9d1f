"""The interface of a routing policy, and finding one by name."""

import logging
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from coordinator.routing.ledger import Reservation, WorkerLoad

log = logging.getLogger(__name__)

BUILT_IN = {
    "cache_aware": "coordinator.routing.policies.cache_aware:CacheAware",
    "conversation": "coordinator.routing.policies.conversation:Conversation",
    "least_load": "coordinator.routing.policies.least_load:LeastLoad",
    "power_of_two": "coordinator.routing.policies.power_of_two:PowerOfTwo",
    "round_robin": "coordinator.routing.policies.round_robin:RoundRobin",
}


class Policy(Protocol):
    """Made with no arguments, once for each model and role. It must not block."""

    def choose(self, request: "Reservation", workers: "Sequence[WorkerLoad]", now: float) -> "WorkerLoad":
        """Returns one of `workers`, which are never empty and all able to take the request."""


class PolicyError(ValueError):
    pass


def check_policy(name: str) -> None:
    """Raises `PolicyError` unless `name` is built in, or names a class that can be imported and made."""
    if name not in BUILT_IN:
        load_policy(name)


def load_policy(name: str) -> Policy:
    module, colon, attribute = BUILT_IN.get(name, name).partition(":")
    if not (module and colon and attribute):
        nearest = get_close_matches(name, BUILT_IN, 1)
        hint = f"did you mean {nearest[0]}? " if nearest else ""
        raise PolicyError(f"unknown policy {name!r}; {hint}Use {', '.join(BUILT_IN)} or package.module:Class")
    try:
        policy: Policy = getattr(import_module(module), attribute)()
    except (Exception, SystemExit) as error:
        raise PolicyError(f"policy {name!r} cannot be loaded: {type(error).__name__}: {error}") from error
    if not callable(getattr(policy, "choose", None)):
        raise PolicyError(f"policy {name!r} has no method choose(request, workers, now)")
    return policy


def usable_policy(name: str) -> Policy:
    """A policy that cannot fail a request, whatever `name` stands for."""
    return load_policy(name) if name in BUILT_IN else PluginPolicy(name)


class PluginPolicy:
    """A user's policy. Whenever it raises or returns anything but one of the workers, `least_load` decides."""

    def __init__(self, name: str) -> None:
        self.warning = ""
        self._name = name
        self._policy = self._fallback = load_policy("least_load")
        try:
            self._policy = load_policy(name)
        except PolicyError as error:
            self._warn(f"{error}; least_load is used instead")

    def choose(self, request: "Reservation", workers: "Sequence[WorkerLoad]", now: float) -> "WorkerLoad":
        try:
            chosen = self._policy.choose(request, tuple(workers), now)
        except (Exception, SystemExit) as error:
            fault = f"raised {type(error).__name__}: {str(error)[:200]}"
        else:
            request.notes = None  # If it asked a built-in policy, it may not have taken the answer.
            if any(chosen is worker for worker in workers):
                return chosen
            fault = f"returned a {type(chosen).__name__} that is not one of its workers"
        self._warn(f"policy {self._name!r} {fault}; least_load places such requests")
        request.notes, request.reason = None, f"the policy {fault}, so least_load chose"
        return self._fallback.choose(request, workers, now)

    def _warn(self, warning: str) -> None:
        if not self.warning:
            log.warning("%s", warning)
        self.warning = warning
