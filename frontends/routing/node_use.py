"""What the rest of this node has used of the limits, for a frontend that routes without the coordinator."""

from collections import Counter
from math import ceil, inf

from msgspec.structs import replace

from ipc import metrics
from ipc.admission.window import Quantity, Use
from ipc.counters import CounterReader
from ipc.keys import Allowance
from ipc.shared_limits import Load, SharedLimits, Terms

# A reading of the usage counters stands for this long for each series, which keeps its cost small with many keys.
_USAGE_SECONDS_PER_SERIES = 1e-4


class NodeUse:
    def __init__(self, descriptor: int, process: int) -> None:
        self.shared = SharedLimits(descriptor, process)
        self._counters = CounterReader(descriptor)
        self._terms = Terms()
        self._used_tokens: Counter[str] = Counter()
        self._usage_stands_until = -inf

    def read_terms(self) -> None:
        self._terms = self.shared.terms()

    def node_part(self, limit: int | None) -> int | None:
        """All of a limit on one machine. In a cluster it is at least 1, so that every node can serve."""
        return limit and max(1, limit * self._terms.node_frontends // self._terms.cluster_frontends)

    def uses(self, key: str, quantity: Quantity, now: float) -> list[Use]:
        """The last minute's uses that this frontend did not admit by itself."""
        part = self._terms.node_frontends / self._terms.cluster_frontends
        of_coordinator = [(at, ceil(amount * part)) for at, amount in self.shared.coordinators_uses(key, quantity, now)]
        return [*of_coordinator, *self.shared.frontends_uses(key, quantity, now)]

    def allowances(self, key: str, now: float) -> list[Allowance]:
        """What is left of the key's budgets."""
        if now >= self._usage_stands_until:
            self._read_usage(now)
        budgets = self._terms.budgets.get(key, ())
        return [replace(budget, tokens=budget.tokens - self._used_tokens[key]) for budget in budgets]

    def _read_usage(self, now: float) -> None:
        usage = self._counters.read_frontends(metrics.USAGE)
        self._usage_stands_until = now + _USAGE_SECONDS_PER_SERIES * len(usage)
        self._used_tokens.clear()
        for (key, _), values in usage.items():
            self._used_tokens[key] += metrics.budgeted_tokens(values)
        self.read_terms()


def room(limit: int, held_elsewhere: int, others: list[Load]) -> int:
    """What this frontend may hold of a limit. It leaves an equal part to each frontend whose requests wait."""
    contenders = 1 + sum(load.has_waiters for load in others)
    return max(0, min(limit - held_elsewhere, ceil(limit / contenders)))
