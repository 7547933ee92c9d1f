"""Every setting. The flags, the `FLEET_*` variables, the config file and the settings page all follow from it."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from fleet.schema.workers import EngineCommand, Upstream
from ipc.keys import KeyName, KeyRules
from ipc.logs import LogSettings
from ipc.settings.cluster import ClusterSettings
from ipc.settings.frontend import HttpSettings, RelaySettings, Timeouts
from ipc.settings.generator import BatchingSettings, KvTransferSettings, Precision
from ipc.settings.kinds import PATH, SECRET, SIZE
from ipc.settings.routing import Limits, RoutingSettings
from ipc.settings.store import StoreSettings
from ipc.settings.tracing import TracingSettings
from ipc.workers import Dialect

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_FRONTENDS = 31  # Old and new ones, and the coordinator, fit the 64 process ids during a reload.

ListenPort = Annotated[int, Meta(ge=0, le=65535)]
Generators = Annotated[int, Meta(ge=0, le=128)]
Text = Annotated[str, Meta(min_length=1)]


class KeyEntry(KeyRules, frozen=True, kw_only=True):
    """An entry of `api_keys`."""

    key: Annotated[str, Meta(description="The secret that a client sends.", extra=SECRET)]
    name: Annotated[
        KeyName | None,
        Meta(description="Identifies it in logs, usage and stored responses. By default, made from a hash of it."),
    ] = None


class Settings(Struct, frozen=True, kw_only=True):
    """The top level of the config file."""

    http_workers: Annotated[int, Meta(ge=1, le=MAX_FRONTENDS, description="Frontend processes.")] = 2
    host: Annotated[Text, Meta(description="The address that clients connect to.")] = "127.0.0.1"
    port: Annotated[ListenPort, Meta(description="Its port. 0 picks a free one.")] = 8000
    coordinator_host: Annotated[
        Text, Meta(description="The address for health, metrics and admin. It does not follow `host`.")
    ] = "127.0.0.1"
    coordinator_port: Annotated[ListenPort, Meta(description="Its port. 0 picks a free one.")] = 8001
    run_dir: Annotated[
        str | None,
        Meta(description="A private directory for sockets and the lock. The default differs per port.", extra=PATH),
    ] = None
    state_dir: Annotated[str | None, Meta(description="A directory for data that outlives a restart.", extra=PATH)] = (
        None
    )
    drain_timeout: Annotated[
        float, Meta(ge=0, le=10**7, description="Seconds that a stop or reload waits for running requests.")
    ] = 60
    hang_timeout: Annotated[
        Annotated[float, Meta(ge=2, le=10**7)], Meta(description="Seconds after which a silent process is replaced.")
    ] = 10

    model: Annotated[
        Text | None, Meta(description=f"A hub id or a folder, for the generators. By default, {DEFAULT_MODEL}.")
    ] = None
    generators: Annotated[
        Generators | None, Meta(description="Embedded generators. By default 1, or 0 when there are other workers.")
    ] = None
    prefill_generators: Annotated[Generators, Meta(description="Generators that only prefill.")] = 0
    decode_generators: Annotated[Generators, Meta(description="Generators that decode what those prefill.")] = 0
    engine: Annotated[
        Text, Meta(description="The generators' engine: diffusers, onnx, sim, transformers or `package.module:Class`.")
    ] = "onnx"
    engine_options: Annotated[dict[str, Any], Meta(description="That engine's own options.")] = {}
    precision: Annotated[Precision | None, Meta(description="The weights' precision. By default, the engine's.")] = None
    max_context: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="The most tokens of a prompt and its reply, on generators. By default, the model's limit."),
    ] = None

    upstreams: Annotated[tuple[Upstream, ...], Meta(description="HTTP engines that run elsewhere.")] = ()
    prefill: Annotated[tuple[Upstream, ...], Meta(description="HTTP engines that only prefill.")] = ()
    decode: Annotated[tuple[Upstream, ...], Meta(description="HTTP engines that decode what those prefill.")] = ()
    engines: Annotated[
        tuple[EngineCommand, ...], Meta(description="Engines to launch and supervise: commands or presets.")
    ] = ()
    memory_budget: Annotated[
        int | None, Meta(description="The sum of `memory` over the replicas that may run at once.", extra=SIZE)
    ] = None
    dialect: Annotated[Dialect, Meta(description="The engines' protocol for prefill and decode.")] = "auto"
    dp_aware: Annotated[bool, Meta(description="Route to each DP rank of an engine as a worker of its own.")] = False
    max_local_prefill: Annotated[
        int, Meta(ge=0, description="Decode does its own prefill when at most this many tokens are uncached. 0: never.")
    ] = 0
    policy: Annotated[
        Text,
        Meta(description="cache_aware, conversation, least_load, power_of_two, round_robin or `package.module:Class`."),
    ] = "cache_aware"
    aliases: Annotated[
        dict[str, str | dict[str, Annotated[float, Meta(ge=0, le=10**9)]]],
        Meta(description="More names for models, as `alias: model` or `alias: {model: weight, ...}`."),
    ] = {}
    fallbacks: Annotated[
        dict[str, tuple[str, ...]], Meta(description="For a model, those that answer in its place when it cannot.")
    ] = {}
    tokenizers: Annotated[
        dict[str, str], Meta(description="A hub id or folder per model of an HTTP engine, to read its cache events.")
    ] = {}

    api_keys: Annotated[
        tuple[KeyEntry, ...], Meta(description="Keys that clients must send. With none, anyone may call.", extra=SECRET)
    ] = ()
    api_keys_file: Annotated[
        str | None, Meta(description="A file of more keys: one per line, or a YAML list like `api_keys`.", extra=PATH)
    ] = None
    cache_salt_per_key: Annotated[
        bool, Meta(description="Keep each key's prompts apart in the engines' caches, so that timing shows no other's.")
    ] = False
    admin_token: Annotated[
        str | None, Meta(description="Allows admin calls on the coordinator's TCP port.", extra=SECRET)
    ] = None
    admin_token_file: Annotated[str | None, Meta(description="A file that holds that token.", extra=PATH)] = None

    http: Annotated[HttpSettings, Meta(description="The public HTTP server.")] = HttpSettings()
    timeouts: Annotated[Timeouts, Meta(description="How long each wait of a request may last.")] = Timeouts()
    relay: Annotated[RelaySettings, Meta(description="Retries, resumption and relayed routes.")] = RelaySettings()
    routing: Annotated[RoutingSettings, Meta(description="Other policies for some requests.")] = RoutingSettings()
    limits: Annotated[Limits, Meta(description="Admission limits, exact across all frontends.")] = Limits()
    batching: Annotated[BatchingSettings, Meta(description="The generators' batches and caches.")] = BatchingSettings()
    kv_transfer: Annotated[KvTransferSettings, Meta(description="How KV moves from prefill to decode generators.")] = (
        KvTransferSettings()
    )
    log: Annotated[LogSettings, Meta(description="The log, on standard error.")] = LogSettings()
    tracing: Annotated[TracingSettings, Meta(description="OpenTelemetry traces.")] = TracingSettings()
    store: Annotated[StoreSettings, Meta(description="Stored responses and jobs.")] = StoreSettings()
    cluster: Annotated[ClusterSettings, Meta(description="More than one machine.")] = ClusterSettings()

    @property
    def generator_count(self) -> int:
        return (self.generators or 0) + self.prefill_generators + self.decode_generators
