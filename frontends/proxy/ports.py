"""What the proxy needs from the rest of the frontend. Tests replace all of it, the clock included."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from frontends.api.errors import ApiError
from frontends.api.usage import UNREPORTED, Counts
from frontends.proxy.request import Attempt, ProxyRequest, Receiver
from frontends.proxy.retry_budget import RetryBudget
from frontends.proxy.stats import Telemetry
from frontends.proxy.topology import TopologyView
from ipc.engines import ChatStyle
from ipc.link import Outcome, Refusal, Select
from ipc.routing_key import RoutingKey
from ipc.settings.frontend import RelaySettings, Timeouts
from ipc.workers import Role, Worker


class SelectionListener(Protocol):
    """Gets one of these calls, never from inside `Selector.select` and never after `Selector.finish`."""

    def on_selected(self, reservation: "Reservation", worker: Worker) -> None: ...

    def on_refused(self, reason: Refusal, error: ApiError) -> None: ...


class Reservation:
    """A place on a worker, from asking for it to giving it back. A request holds at most one for each role."""

    __slots__ = ("select", "listener", "worker", "cached_tokens", "prefilling")

    def __init__(self, select: Select, listener: SelectionListener) -> None:
        self.select = select
        self.listener: SelectionListener | None = listener  # None once it has its answer
        self.worker: Worker | None = None
        self.cached_tokens = 0  # how much of the prompt the chosen worker is expected to hold
        self.prefilling = True


class Selector(Protocol):
    active: set[str]  # The proxy adds each worker that it sees producing output.

    def select(
        self, request: ProxyRequest, role: Role, listener: SelectionListener, exclude: tuple[str, ...], retry: bool
    ) -> Reservation:
        """The chosen worker meets `request.requires`. A `retry` is not charged or queued as a new request."""

    def first_token(self, reservation: Reservation) -> None: ...

    def finish(self, reservation: Reservation, outcome: Outcome, counts: Counts = UNREPORTED) -> None:
        """Releases the reservation, or takes it out of the queue. Only the first call counts."""


class Transport(Protocol):
    def fit(self, request: ProxyRequest, worker: Worker) -> ProxyRequest:
        """Makes the edits that `send` would make, for a caller that must count their memory or their time."""

    def send(self, request: ProxyRequest, worker: Worker, receiver: Receiver) -> Attempt: ...


class Tokenizer(Protocol):
    async def for_generators(self, request: ProxyRequest) -> ProxyRequest | bytes:
        """The request with its tokens and key, or else the whole reply if no worker is needed. Raises `ApiError`."""

    async def token_key(self, request: ProxyRequest, block_tokens: int, styles: list[ChatStyle]) -> RoutingKey | None:
        """The key for HTTP engines that report their cache in tokens; None if the prompt cannot be read.

        `styles` are those of the model's engines, the most common first.
        """


@dataclass(slots=True, frozen=True, kw_only=True)
class ProxyDeps:
    now: Callable[[], float]
    topology: TopologyView
    selector: Selector
    transport: Transport
    tokenizer: Tokenizer
    # Starts an attempt on a reserved decode worker, with a prefill worker of the attempt's own choice.
    start_prefill_decode: Callable[["ProxyDeps", ProxyRequest, Reservation, Receiver], Attempt]
    telemetry: Telemetry
    retry_budget: RetryBudget
    timeouts: Timeouts
    relay: RelaySettings
    selection_timeout: float  # a little over the admission queue's own limit
    load_timeout: float
