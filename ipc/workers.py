"""What a worker is. A generator and an HTTP engine are both workers; identity is never an address."""

from typing import Any, Final, Literal

from msgspec import Struct, field

from ipc.keys import AddedKeys, Allowance

# The API and the wire use TensorRT-LLM's words for prefill and decode. The code uses these two names.
Role = Literal["any", "context", "generation"]
PREFILL: Final = "context"
DECODE: Final = "generation"
WorkerKind = Literal["http", "generator"]
WorkerState = Literal["starting", "healthy", "unhealthy", "draining"]
# Older processes refuse any other value, so an engine that is added later goes in `EngineFacts.profile`.
EngineName = Literal["vllm", "sglang", "trtllm", "lightllm", "llamacpp", "other"]
# What an engine's processes are doing, as `/proc` shows it. `unreachable`: the engine's node has no link to the leader.
Activity = Literal["computing", "idle", "stopped", "unknown", "unreachable"]
MODEL_STATES: Final = ("ready", "loading", "sleeping", "unloaded", "unavailable", "failed", "stopped")  # best first
Dialect = Literal["auto", "vllm", "sglang", "trtllm"]


class KvEventSource(Struct, frozen=True, kw_only=True):
    """Where a worker publishes its cache events. The endpoints already include any DP rank's offset."""

    transport: Literal["zmq", "trtllm"] = "zmq"
    endpoint: str = ""
    replay_endpoint: str = ""
    topic: str = ""
    block_size: int = 0  # 0: learnt from the first event


class WorkerSpec(Struct, frozen=True, kw_only=True):
    """A worker as its source declares it: the settings, the supervisor, an admin call or discovery."""

    id: str
    kind: WorkerKind = "http"
    role: Role = "any"
    # An HTTP engine's base URL, as `ipc.addresses` normalises it. For a generator, the endpoint of its
    # node's proxy; empty on this node.
    url: str = ""
    dp_rank: int | None = None
    # Set by a source that knows when the process behind the id was replaced.
    spawn_serial: int = field(default=0, name="generation")
    # True when a supervisor will bring it back, so that requests wait for it rather than fail.
    supervised: bool = False
    models: tuple[str, ...] = ()  # empty: ask the engine
    api_key: str | None = None
    forward_client_key: bool = False
    ca_file: str | None = None
    max_in_flight: int | None = None
    engine: EngineName | None = None  # None: detect it
    dialect: Dialect = "auto"
    dp_aware: bool = False  # stands for one worker per DP rank, once the engine says how many it has
    health_path: str | None = None
    continue_chat: bool | None = None  # None: decided by the engine's name
    kv_connector: Literal["nixl", "mooncake"] = "nixl"
    schedule_style: Literal["context_first", "generation_first"] = "context_first"
    bootstrap_port: int | None = None
    internal_auth_key: str | None = None
    kv_events: KvEventSource | None = None
    # A prefill generator's KV transfer endpoint; empty when it is on this node.
    kv_endpoint: str = ""
    group: str = ""  # the group of replicas that a supervised worker is in
    # Those of `models` that are LoRA adapters which its supervisor has loaded, each with its base model.
    adapters: dict[str, str] = {}


class EngineFacts(Struct, frozen=True, kw_only=True):
    """What probing learnt about an engine."""

    name: EngineName = "other"
    version: str = ""
    dp_size: int = 1
    bootstrap_port: int | None = None
    # vLLM with Mooncake: the engine id of this worker's rank.
    engine_id: str = ""
    # TensorRT-LLM: `disaggregated_params` of `/server_info`.
    transfer_params: dict[str, Any] = field(default_factory=dict)
    # The name of an engine that `EngineName` lacks. `name` is then "other".
    profile: str = ""

    @property
    def engine(self) -> str:
        return self.profile or self.name


class Worker(Struct, frozen=True, kw_only=True):
    spec: WorkerSpec
    # Rises whenever what is behind the id may have lost its cache: a restart, or a return from failure.
    incarnation: int = 0
    state: WorkerState = "starting"
    models: tuple[str, ...] = ()
    facts: EngineFacts = field(default_factory=EngineFacts)
    # It is hung or paused, so the requests that it holds will get no answer.
    unresponsive: bool = False
    # Those of `models` that are LoRA adapters, each with its base model.
    adapters: dict[str, str] = field(default_factory=dict)


class ModelStatus(Struct, frozen=True, kw_only=True):
    """A model, whether or not it has a worker now. docs/reference/models.md explains the states."""

    state: str  # one of `MODEL_STATES`; text, so that a later release can add one
    detail: str = ""
    on_demand: bool = False
    base: str = ""  # for a LoRA adapter that is loaded on demand, the model that it adapts

    @property
    def is_coming(self) -> bool:
        """Whether a request should wait for the model: it is being loaded, or the request will have it loaded."""
        return self.state in ("loading", "unloaded", "sleeping")


class Topology(Struct, frozen=True, kw_only=True, tag=0, array_like=True):
    """All that a frontend needs to know of the fleet. The coordinator pushes it whenever it changes."""

    ready: bool = False
    workers: tuple[Worker, ...] = ()
    # Model name to its `/v1/models` entry, as JSON, with the engine's extra fields.
    model_cards: dict[str, bytes] = field(default_factory=dict)
    # Model name to block size, for models whose requests are keyed by token ids rather than by text.
    token_blocks: dict[str, int] = field(default_factory=dict)
    # How many frontends share the limits when each has to enforce its own part.
    frontends: int = 1
    # For a frontend whose own settings, in the midst of a reload, name a model that is not there.
    aliases: dict[str, str] = field(default_factory=dict)
    models: dict[str, ModelStatus] = field(default_factory=dict)
    # Set while an engine that is loading, or has failed, has not yet said which models it serves.
    unlisted: ModelStatus | None = None
    added_keys: AddedKeys = AddedKeys()
    spent_keys: dict[str, Allowance] = field(default_factory=dict)  # by name, with the budget that is used up
