"""A place on a worker, from asking for it to giving it back."""

from typing import TYPE_CHECKING, Protocol

from frontends.api.errors import ApiError
from frontends.api.usage import UNREPORTED, Counts
from frontends.proxy.ports import Fault, ProxyRequest
from ipc.link import Outcome, Refusal
from ipc.workers import Role, Worker

if TYPE_CHECKING:
    from frontends.routing.coordinator_client import CoordinatorClient


class SelectionListener(Protocol):
    """Gets one of these calls, never from inside `CoordinatorClient.select` and never after `Reservation.finish`."""

    def on_selected(self, reservation: "Reservation", worker: Worker) -> None: ...

    def on_refused(self, reason: Refusal, error: ApiError) -> None: ...


class Reservation:
    """Made by `CoordinatorClient.select`. A request holds at most one per role at a time."""

    __slots__ = (
        "_dispatcher",
        "attempt",
        "call",
        "role",
        "exclude",
        "retry",
        "listener",
        "worker",
        "cached_tokens",
        "prefilling",
    )

    def __init__(
        self,
        dispatcher: "CoordinatorClient",
        attempt: int,
        call: ProxyRequest,
        role: Role,
        listener: SelectionListener,
        exclude: tuple[str, ...],
        retry: bool,
    ) -> None:
        self._dispatcher = dispatcher
        self.attempt = attempt
        self.call = call
        self.role = role
        self.exclude = exclude
        self.retry = retry
        self.listener: SelectionListener | None = listener  # None once it has its answer
        self.worker: Worker | None = None
        self.cached_tokens = 0  # how much of the prompt the chosen worker is expected to hold
        self.prefilling = True

    def grant(self, worker: Worker, cached_tokens: int) -> None:
        listener, self.listener = self.listener, None
        if listener:
            self.worker, self.cached_tokens = worker, cached_tokens
            listener.on_selected(self, worker)

    def refuse(self, reason: Refusal, message: str, retry_after: int) -> None:
        listener, self.listener = self.listener, None
        if listener:
            self._dispatcher.forget(self)
            status = 503 if reason == Refusal.NO_WORKER else 429
            listener.on_refused(
                reason, ApiError(status, message, code=reason.name.lower(), retry_after=retry_after or 1)
            )

    def first_token(self) -> None:
        if self.prefilling:
            self.prefilling = False
            self._dispatcher.first_token(self)

    def finish(self, outcome: Outcome, counts: Counts = UNREPORTED) -> None:
        """Releases it, or takes it out of the queue. Only the first call counts."""
        self.listener = None
        self.prefilling = False
        self._dispatcher.finish(self, outcome, counts)


def outcome_of(status: int) -> Outcome:
    if status < 400:
        return Outcome.OK
    if status in (429, 503):
        return Outcome.BUSY
    if status == 417:  # LightLLM's internal error. It is never the client's, as `Expect` does not travel.
        return Outcome.FAILED
    return Outcome.REJECTED if status < 500 or status == 501 else Outcome.FAILED


def outcome_of_fault(fault: Fault) -> Outcome:
    return {Fault.UNREACHABLE: Outcome.UNREACHABLE, Fault.PATH_LOST: Outcome.CANCELLED}.get(fault, Outcome.FAILED)
