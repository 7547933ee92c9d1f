"""How requests are placed and admitted."""

from typing import Annotated

from msgspec import Meta, Struct

from ipc.workers import Role

Count = Annotated[int, Meta(gt=0)]


class RoutingSettings(Struct, frozen=True, kw_only=True):
    """The `routing` section."""

    roles: Annotated[dict[Role, str], Meta(description="A policy per role, over `policy`.")] = {}
    models: Annotated[dict[str, str], Meta(description="A policy per model, over `roles`.")] = {}


class Limits(Struct, frozen=True, kw_only=True):
    """The `limits` section."""

    max_in_flight: Annotated[Count | None, Meta(description="Requests in flight in the whole fleet.")] = None
    max_in_flight_per_worker: Annotated[Count | None, Meta(description="Requests in flight on one worker.")] = None
    queue_size: Annotated[int, Meta(ge=0, description="Requests that may wait beyond those limits.")] = 1024
    queue_timeout: Annotated[float, Meta(gt=0, description="Seconds that one may wait before its 429.")] = 60
    load_timeout: Annotated[
        float, Meta(gt=0, description="Seconds that a request may wait for its model to load, before its 503.")
    ] = 900
