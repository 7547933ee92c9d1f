"""What a user's policy is given: read-only views, so that no mistake in it can corrupt the ledger."""

from msgspec.structs import replace

from coordinator.routing.ledger import Reservation, WorkerLoad
from ipc.routing_key import RoutingKey
from ipc.workers import Role


class RequestView:
    """The request that is being placed."""

    __slots__ = ("_reservation", "_key")

    def __init__(self, reservation: Reservation) -> None:
        self._reservation = reservation
        self._key: RoutingKey | None = None

    @property
    def model(self) -> str:
        return self._reservation.select.model

    @property
    def role(self) -> Role:
        return self._reservation.select.role

    @property
    def tenant(self) -> str:
        """The API key's name."""
        return self._reservation.select.tenant

    @property
    def key(self) -> RoutingKey:
        """A copy of the request's routing key."""
        if self._key is None:
            key = self._reservation.key
            self._key = replace(key, block_hashes=list(key.block_hashes))
        return self._key


class WorkerView:
    """A worker that can take the request. A policy gets the same view for as long as the worker is in its pool."""

    __slots__ = ("_load",)

    def __init__(self, load: WorkerLoad) -> None:
        self._load = load

    @property
    def id(self) -> str:
        return self._load.id

    @property
    def in_flight(self) -> int:
        return self._load.in_flight

    @property
    def outside_requests(self) -> float:
        """The requests that its engine reports beyond `in_flight`, smoothed over a few seconds."""
        return self._load.outside.requests

    def pending_tokens(self, now: float) -> float:
        """The prompt tokens that this worker has yet to compute."""
        return self._load.pending_tokens(now)

    def cached_tokens(self, request: RequestView) -> int:
        """How many of the request's prompt tokens this worker is expected to hold."""
        reservation = request._reservation
        return self._load.index.cached_tokens(reservation.key, reservation.blocks, self._load.match_blocks(reservation))
