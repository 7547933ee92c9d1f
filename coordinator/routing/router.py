"""The routing core. `now` is always a monotonic time in seconds."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from coordinator.routing.ledger import Candidate, Request, Session
from coordinator.routing.policy import Policy, load_policy
from coordinator.routing.prefixes import landmarks
from ipc.counters import Counters
from ipc.link import Finish, Held, Refusal, Refused, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.settings.routing import KeyLimits, Limits, RoutingSettings
from ipc.workers import Role, Worker


class Router:
    def __init__(self, counters: Counters | None = None) -> None:
        self._workers: list[Worker] = []
        self._loads: dict[str, Candidate] = {}
        self._policy: Policy = load_policy("least_load")
        self._sessions: set[Session] = set()
        self._turn = 0

    def configure(
        self, policy: str, routing: RoutingSettings, limits: Limits, key_limits: Mapping[str, KeyLimits], now: float
    ) -> None:
        self._policy = load_policy(policy if policy == "round_robin" else "least_load")

    def set_workers(self, workers: Iterable[Worker], now: float) -> None:
        self._workers = list(workers)

    def open(self, deliver: Callable[[Selected | Refused], None], lease: float | None = None) -> Session:
        session = Session(deliver, lease)
        self._sessions.add(session)
        return session

    def _load(self, worker_id: str) -> Candidate:
        return self._loads.get(worker_id) or self._loads.setdefault(worker_id, Candidate(worker_id))

    def select(self, session: Session, select: Select, now: float) -> Selected | Refused | None:
        self.finish(session, Finish(select.req_id, select.role), now)
        serving = [worker for worker in self._workers if select.model in worker.models]
        if select.pinned:
            pool = [w for w in self._workers if w.spec.id == select.pinned and w.state in ("healthy", "draining")]
        else:
            pool = [w for w in serving if w.spec.role == select.role]
            if select.role == "any" or not pool:
                pool = [w for w in serving if w.spec.role in ("any", "generation" if select.role == "any" else "any")]
            pool = [w for w in pool if w.state == "healthy" and w.spec.id not in select.exclude]
        if not pool:
            return Refused(select.req_id, select.role, select.attempt, Refusal.NO_WORKER, "no healthy worker")
        request = Request(select, select.key, landmarks(select.key), None, now)
        worker = request.worker = self._policy.choose(request, [self._load(w.spec.id) for w in pool], now)
        worker.in_flight += 1
        worker.last_turn = self._turn = self._turn + 1
        session.held[select.req_id, select.role] = request
        self.renew(session, select.req_id, select.role, now)
        return Selected(select.req_id, select.role, select.attempt, worker.id, 0)

    def first_token(self, session: Session, req_id: int, role: Role, now: float) -> str | None:
        request = session.held.get((req_id, role))
        return request.worker.id if request and request.worker else None

    def finish(self, session: Session, finish: Finish, now: float) -> str | None:
        request = session.held.pop((finish.req_id, finish.role), None)
        if request is None or request.worker is None:
            return None
        request.worker.in_flight -= 1
        return request.worker.id

    def renew(self, session: Session, req_id: int, role: Role, now: float) -> bool:
        request = session.held.get((req_id, role))
        if request and session.lease:
            request.expires_at = now + session.lease
        return request is not None

    def declare(self, session: Session, held: Iterable[Held], now: float) -> None:
        for name in list(session.held):
            self.finish(session, Finish(*name), now)
        for item in held:
            select = Select(item.req_id, item.role, 0, item.model, RoutingKey(item.num_tokens))
            session.held[item.req_id, item.role] = Request(select, select.key, [], None, now, self._load(item.worker))
            self._load(item.worker).in_flight += 1

    def drop(self, session: Session, now: float) -> None:
        self.declare(session, [], now)
        self._sessions.discard(session)

    def tick(self, now: float) -> None:
        for session in self._sessions:
            for name, request in list(session.held.items()) if session.lease else ():
                if request.expires_at <= now:
                    self.finish(session, Finish(*name), now)

    @property
    def queue_length(self) -> int:
        return 0

    def in_flight(self, worker_id: str) -> int:
        return self._load(worker_id).in_flight

    def worker_stats(self, worker_id: str, now: float) -> dict[str, Any]:
        return {"in_flight": self.in_flight(worker_id)}

    def warnings(self) -> list[str]:
        return []

    def explain(self, req_id: int) -> dict[str, Any] | None:
        return None

    def timelines(self, limit: int = 256) -> list[dict[str, Any]]:
        return []
