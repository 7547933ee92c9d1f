"""One HTTP server, which holds one worker or one per DP rank, and what is known of it."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from coordinator.workers.activity import is_observable
from coordinator.workers.breaker import FAILURES_TO_TRIP
from coordinator.workers.cards import adapters_in
from coordinator.workers.health import Condition, EngineHealth
from ipc.child import EngineVerdict
from ipc.workers import Activity, EngineFacts, KvEventSource, Worker, WorkerSpec

T = TypeVar("T")


class EngineDescription(Struct, frozen=True, kw_only=True):
    """What an engine says of itself, beyond its models."""

    facts: EngineFacts = field(default_factory=EngineFacts)
    engine_ids: dict[int, str] = {}  # Mooncake's, by DP rank
    event_sources: dict[int, KvEventSource] = {}  # by DP rank
    warnings: tuple[str, ...] = ()  # about its settings, for the operator
    # False when a route gave no clear answer, so that it is worth asking again.
    complete: bool = True

    def facts_of(self, rank: int | None) -> EngineFacts:
        return replace(self.facts, engine_id=_of_rank(self.engine_ids, rank) or "")

    def event_source_of(self, rank: int | None) -> KvEventSource | None:
        # Use no events for an engine that picks the rank itself: a request may land on any rank's cache.
        return None if rank is None and len(self.event_sources) > 1 else _of_rank(self.event_sources, rank)


def _of_rank(by_rank: Mapping[int, T], rank: int | None) -> T | None:
    """No rank means the lowest, since a process that is one rank of a larger group lists its rank in that group."""
    return by_rank.get(min(by_rank, default=0) if rank is None else rank)


class UpstreamHost:
    """What probing has learnt of one server."""

    def __init__(self, spec: WorkerSpec, now: float) -> None:
        self.spec = spec  # of one of its workers: says how to reach it
        self.reset_health(now)
        self.worker_ids: list[str] = []
        self.cards: dict[str, bytes] = {}  # its `/v1/models` entries, remembered while it is down
        self.adapters: dict[str, str] = {}
        self.description = EngineDescription(complete=False)
        self.probed = False
        self.running = True  # False while its supervisor says that there is nothing to probe

    def reset_health(self, now: float) -> None:
        self.health = EngineHealth(now, supervised=self.spec.supervised, observable=is_observable(self.spec))
        self.failures_in_a_row = 0  # of requests, with no output between them
        self.broken = False  # It has failed our own test requests too.

    @property
    def needs_test_requests(self) -> bool:
        """Only an ordinary worker can be sent a test request, and only a supervised one restarted."""
        return self.failures_in_a_row >= FAILURES_TO_TRIP and self.spec.supervised and self.spec.role == "any"

    @property
    def activity(self) -> Activity | None:
        """What a node tells its leader about an engine that does not answer."""
        return self.health.activity if self.health.silent else None

    @property
    def verdict(self) -> EngineVerdict | None:
        health = self.health
        serial = self.spec.spawn_serial
        if self.broken:
            return EngineVerdict(serial, "broken", "it answers every request with a 500")
        if health.condition in (Condition.HUNG, Condition.FAILED):
            return EngineVerdict(serial, "stopped" if health.activity == "stopped" else "hung", health.cause)
        return EngineVerdict(serial, "busy") if health.condition is Condition.BUSY else None

    def set_cards(self, cards: dict[str, bytes]) -> None:
        self.cards = cards
        self.adapters = adapters_in(cards)

    def findings(self) -> object:
        """All that probing can change, to tell whether it has."""
        health = self.health
        return health.condition, health.cause, self.activity, self.broken, self.cards, self.description, self.probed

    def restore(self, workers: Sequence[Worker], cards: Mapping[str, bytes]) -> None:
        """Takes over what the previous coordinator knew of its workers."""
        states = {worker.state for worker in workers}
        if states != {"starting"} and workers[0].spec.spawn_serial == self.spec.spawn_serial:
            self.health.restore("healthy" in states, workers[0].unresponsive)
        self.probed = True
        self.cards = {model: cards[model] for worker in workers for model in worker.models if model in cards}
        self.adapters = workers[0].adapters
        self.description = EngineDescription(
            facts=workers[0].facts,
            engine_ids={worker.spec.dp_rank or 0: worker.facts.engine_id for worker in workers},
            event_sources={w.spec.dp_rank or 0: w.spec.kv_events for w in workers if w.spec.kv_events},
            complete=False,
        )

    def expand(self, spec: WorkerSpec) -> list[WorkerSpec]:
        """The workers that a declared one stands for: itself, or with `dp_aware` one per rank."""
        ranks = self.description.facts.dp_size
        if not spec.dp_aware or spec.dp_rank is not None or ranks == 1:
            return [spec]
        return [
            replace(spec, id=f"{spec.id}@{rank}", dp_rank=rank, dp_aware=False, kv_events=_shift(spec.kv_events, rank))
            for rank in range(ranks)
        ]


def _shift(source: KvEventSource | None, rank: int) -> KvEventSource | None:
    """Each rank publishes on the base port plus its rank, or on the base path plus a suffix."""

    def shifted(endpoint: str) -> str:
        if endpoint.startswith("ipc://"):
            return f"{endpoint}_dp{rank}" if rank else endpoint
        return re.sub(r"(?<=:)[0-9]+$", lambda port: str(int(port[0]) + rank), endpoint)

    return source and replace(
        source, endpoint=shifted(source.endpoint), replay_endpoint=shifted(source.replay_endpoint)
    )
