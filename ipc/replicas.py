"""What the supervisor and the coordinator tell each other about groups of replicas and their load."""

from msgspec import Struct

from ipc.workers import ModelStatus, Role

# How often the coordinator takes a sample of the load.
SAMPLE_SECONDS = 0.2


class GroupStatus(Struct, frozen=True, kw_only=True):
    """The replicas of one `engines` entry on one node."""

    name: str
    models: tuple[str, ...] = ()  # empty: only its engines know
    role: Role = "any"
    has_generators: bool = False
    state: str = "unloaded"  # a `ModelStatus.state`
    detail: str = ""
    replicas: int = 0  # ready or not
    ready: int = 0
    min_replicas: int = 0
    max_replicas: int = 0
    follows_load: bool = False
    spare: int = 0  # how many more replicas it would start if they were needed
    has_room: bool = False  # One more fits with no eviction.
    memory: int = 0  # of one replica
    start_seconds: float | None = None
    adapters: dict[str, ModelStatus] = {}
    node: int = 0


class Usage(Struct, frozen=True, array_like=True):
    """How much of one resource a pool's servers use at one moment."""

    busy: float = 0.0  # in servers
    waiting: int = 0  # requests
    slots: int = 1  # the requests that one server takes without a wait


class PoolLoad(Struct, frozen=True, kw_only=True):
    """The load on one model's prefill workers, or on the workers that produce its answers."""

    model: str
    is_prefill: bool = False
    servers: int = 0  # healthy ones; the DP ranks of a server count once
    outside_servers: int = 0  # those of them that are in no group, such as upstreams
    in_use: bool = False  # It has had a request since the last sample.
    prefill: Usage = Usage()
    batch: Usage = Usage()
    adapters_in_use: tuple[str, ...] = ()
    cache_worth: dict[str, int] = {}  # by server: the prompt tokens that its cache has saved of late


class Demand(Struct, tag=True, frozen=True, kw_only=True):
    """From the coordinator, whenever it changes, to a supervisor that has reported groups. It covers the cluster."""

    awaited: tuple[str, ...] = ()  # the models that requests wait to be loaded
    pools: tuple[PoolLoad, ...] = ()  # those that have a server
    peers: tuple[GroupStatus, ...] = ()  # the groups of other nodes
