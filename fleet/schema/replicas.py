"""The keys by which any `engines` entry says how many replicas run, and what each one needs."""

from typing import Annotated, NamedTuple

from msgspec import Meta

from ipc.settings.kinds import SIZE

_Count = Annotated[int, Meta(ge=0, le=256)] | None

Replicas = Annotated[_Count, Meta(description="A fixed number of replicas. By default, one.")]
Instances = Annotated[_Count, Meta(description="Another name for `replicas`.")]
MinReplicas = Annotated[_Count, Meta(description="The fewest replicas, with autoscaling. 0 loads the model on demand.")]
MaxReplicas = Annotated[
    Annotated[int, Meta(ge=1, le=256)] | None,
    Meta(description="The most replicas. By default `min_replicas`, and at least one."),
]
IdleTimeout = Annotated[
    float, Meta(gt=0, le=10**7, description="Seconds after which a replica or an adapter that is not needed stops.")
]
Memory = Annotated[
    int | None, Meta(description="What one replica takes of `memory_budget`, such as `8GiB`.", extra=SIZE)
]
ShareDevices = Annotated[bool, Meta(description="Allow other engines on the same devices at the same time.")]

DEFAULT_IDLE_TIMEOUT = 300


class ReplicaCount(NamedTuple):
    """The range in which an entry's number of replicas stays."""

    least: int
    most: int

    @property
    def is_fixed(self) -> bool:
        return self.least == self.most

    @classmethod
    def of(cls, replicas: int | None, instances: int | None, least: int | None, most: int | None) -> "ReplicaCount":
        """Raises `ValueError` if the keys contradict each other."""
        fixed = instances if replicas is None else replicas
        if replicas is not None and instances is not None:
            raise ValueError("`replicas` and `instances` mean the same; keep one of them")
        if fixed is not None:
            if least is not None or most is not None:
                raise ValueError("set either a fixed count, or `min_replicas` and `max_replicas`")
            return cls(fixed, fixed)
        least = 1 if least is None else least
        most = max(1, least) if most is None else most
        if least > most:
            raise ValueError(f"min_replicas is {least}, which is above max_replicas, {most}")
        return cls(least, most)
