"""How the config file describes HTTP engines: those that run elsewhere, and those that Fleet launches."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleet.schema import replicas as keys
from fleet.schema.replicas import ReplicaCount
from ipc.settings.kinds import COMMAND, ENVIRONMENT, FILE_CONTENTS, PATH, SECRET
from ipc.workers import Dialect, EngineName, KvEventSource, Role

Port = Annotated[int, Meta(ge=1, le=65535)]
Seconds = Annotated[float, Meta(gt=0, le=10**7)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
EntryName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,58}$")]  # leaves room for a number
UrlPath = Annotated[str, Meta(pattern=r"^/[!-~]*$")]


class WorkerOptions(Struct, frozen=True, kw_only=True):
    """The fields of `WorkerSpec` that a user may set, under the same names."""

    models: Annotated[tuple[str, ...], Meta(description="The models it serves. By default, the engine is asked.")] = ()
    api_key: Annotated[str | None, Meta(description="The key that Fleet sends to the engine.", extra=SECRET)] = None
    api_key_env: Annotated[str | None, Meta(description="The environment variable that holds that key.")] = None
    forward_client_key: Annotated[bool, Meta(description="Pass each client's own key on to the engine.")] = False
    ca_file: Annotated[
        str | None, Meta(description="PEM certificates to trust for an https:// engine.", extra=PATH)
    ] = None
    max_in_flight: Annotated[
        Annotated[int, Meta(gt=0)] | None, Meta(description="Overrides `limits.max_in_flight_per_worker`.")
    ] = None
    engine: Annotated[EngineName | None, Meta(description="Which engine it is. Detected by default.")] = None
    dialect: Annotated[Dialect | None, Meta(description="Overrides the top-level `dialect`.")] = None
    dp_aware: Annotated[bool | None, Meta(description="Overrides the top-level `dp_aware`.")] = None
    health_path: Annotated[UrlPath | None, Meta(description="The path that health checks probe.")] = None
    continue_chat: Annotated[
        bool | None,
        Meta(description="Whether it can continue an assistant message, which lets a chat resume. Known by engine."),
    ] = None
    kv_connector: Annotated[Literal["nixl", "mooncake"], Meta(description="vLLM's KV connector.")] = "nixl"
    bootstrap_port: Annotated[Port | None, Meta(description="A prefill engine's bootstrap port.")] = None
    schedule_style: Annotated[
        Literal["context_first", "generation_first"],
        Meta(description="Whether TensorRT-LLM's prefill or decode is asked first."),
    ] = "context_first"
    internal_auth_key: Annotated[
        str | None, Meta(description="TensorRT-LLM's key for disaggregated requests.", extra=SECRET)
    ] = None
    kv_events: Annotated[
        KvEventSource | None,
        Meta(description="Its cache events: `transport`, `endpoint`, `replay_endpoint`, `topic`, `block_size`."),
    ] = None


class Upstream(WorkerOptions, frozen=True, kw_only=True):
    """An engine that runs elsewhere."""

    url: Annotated[str, Meta(description="Its address. A range or list of ports stands for several engines.")]
    id: Annotated[str | None, Meta(description="Its name in status and metrics. By default, `host:port`.")] = None


class LaunchOptions(WorkerOptions, frozen=True, kw_only=True):
    """The keys that commands and presets share."""

    replicas: keys.Replicas = None
    instances: keys.Instances = None
    min_replicas: keys.MinReplicas = None
    max_replicas: keys.MaxReplicas = None
    idle_timeout: keys.IdleTimeout = keys.DEFAULT_IDLE_TIMEOUT
    memory: keys.Memory = None
    share_devices: keys.ShareDevices = False
    sleep: Annotated[
        bool | None,
        Meta(description="vLLM and SGLang: put a replica that is not needed to sleep, rather than stop it."),
    ] = None
    adapters: Annotated[
        dict[Annotated[str, Meta(min_length=1, max_length=256)], Annotated[str, Meta(min_length=1)]],
        Meta(description="vLLM and SGLang: LoRA adapters to load on demand, as `name: folder or hub id`."),
    ] = {}

    def __post_init__(self) -> None:
        _ = self.count

    @property
    def count(self) -> ReplicaCount:
        return ReplicaCount.of(self.replicas, self.instances, self.min_replicas, self.max_replicas)


class EngineCommand(LaunchOptions, frozen=True, kw_only=True):
    """An engine that the supervisor launches. `fleet.settings.engines` fills in its placeholders."""

    name: Annotated[Name, Meta(description="Its replicas are `NAME-0`, `NAME-1` and so on.")]
    command: Annotated[
        tuple[str, ...],
        Meta(
            min_length=1,
            description="The program and its arguments, as a list or as text; no shell runs it.",
            extra=COMMAND,
        ),
    ]
    wrapper: Annotated[
        tuple[str, ...],
        Meta(description="A program to put before `command`, such as `numactl --interleave=all`.", extra=COMMAND),
    ] = ()
    env: Annotated[dict[str, str], Meta(description="Variables to add to its environment.", extra=ENVIRONMENT)] = {}
    files: Annotated[
        dict[Name, str],
        Meta(description="Files to write before it starts, by name. `{file:NAME}` is one's path.", extra=FILE_CONTENTS),
    ] = {}
    numbered: Annotated[bool, Meta(description="If false, its only replica is called `NAME`.")] = True
    working_dir: Annotated[
        str | None, Meta(description="Where it runs. By default, where `fleetctl up` does.", extra=PATH)
    ] = None
    devices: Annotated[tuple[str, ...], Meta(description="Accelerators, split evenly among the most replicas.")] = ()
    device_variable: Annotated[str, Meta(description="The variable that tells a replica its devices.")] = (
        "CUDA_VISIBLE_DEVICES"
    )
    host: Annotated[str, Meta(description="The address at which Fleet reaches it.")] = "127.0.0.1"
    port: Annotated[Port | None, Meta(description="The first replica's port. By default, free ones are picked.")] = None
    role: Annotated[Role, Meta(description="`context` for prefill only, `generation` for decode only.")] = "any"
    routed: Annotated[bool, Meta(description="Whether it gets requests. If not, it is only kept running.")] = True
    probe: Annotated[
        Literal["http", "tcp", "none"],
        Meta(description="What shows that it is ready: a 2xx on `health_path`, an open port, or just running."),
    ] = "http"
    liveness_path: Annotated[
        UrlPath | None, Meta(description="The path probed once it is ready. By default `health_path`, or `/health`.")
    ] = None
    start_timeout: Annotated[Seconds, Meta(description="Seconds that it may take to become ready.")] = 1800
    liveness_timeout: Annotated[
        Seconds, Meta(description="Seconds of failed probes, or of a hang, before it is restarted.")
    ] = 60
    stop_timeout: Annotated[Seconds, Meta(description="Seconds between its SIGTERM and its SIGKILL.")] = 15
