"""A generator's settings."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from ipc.settings.kinds import SECRET
from ipc.workers import Role

Precision = Literal["int8", "fp32"]
TransportName = Literal["shm", "tcp", "nixl", "nccl"]

# The unit of the prefix cache, and so of cache events and of the routing keys of a model on generators.
BLOCK_TOKENS = 16


class BatchingSettings(Struct, frozen=True, kw_only=True):
    """The `batching` section."""

    max_sequences: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Sequences that one generator decodes at a time. By default, what suits the engine."),
    ] = None
    prefill_chunk: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Prompt tokens computed between two decode steps. By default, what suits the engine."),
    ] = None
    running_bytes: Annotated[
        int, Meta(ge=1, description="KV memory for one generator's running sequences. Beyond it, requests wait.")
    ] = 2 * 2**30
    cache_bytes: Annotated[int, Meta(ge=0, description="KV memory for one generator's prefix cache.")] = 2**30
    step_timeout: Annotated[
        float, Meta(gt=0, le=10**7, description="Seconds for one engine step. Beyond it, the generator is replaced.")
    ] = 30


class KvTransferSettings(Struct, frozen=True, kw_only=True):
    """The `kv_transfer` section."""

    transport: Annotated[
        TransportName,
        Meta(description="How KV moves. Between machines `shm` uses TCP. `nixl` and `nccl` need extras."),
    ] = "shm"
    host: Annotated[str, Meta(description="The only address on which generators listen for KV.")] = "127.0.0.1"
    port: Annotated[
        int, Meta(ge=0, le=65535, description="The TCP port of `prefill-0`; the others take the next ones. 0: any.")
    ] = 0
    secret: Annotated[
        str | None,
        Meta(description="Authenticates TCP peers. Needed only between machines, which must share it.", extra=SECRET),
    ] = None
    timeout: Annotated[
        float, Meta(gt=0, le=10**7, description="Seconds that one side of a transfer waits for a silent other side.")
    ] = 30


class GeneratorSettings(Struct, frozen=True, kw_only=True):
    """All that a generator is given at its start."""

    model: str  # as clients ask for it
    directory: str  # from `fleet.generator.fetch`
    engine: str = "onnx"
    engine_options: dict[str, Any] = {}
    precision: Precision | None = None  # None: the engine's own default
    role: Role = "any"
    threads: int = 1  # this generator's share of the cores
    max_context: int | None = None  # None: the model's own
    drain_timeout: float = 60  # for a SIGTERM sent straight to the generator
    batching: BatchingSettings = BatchingSettings()
    kv_transfer: KvTransferSettings = KvTransferSettings()
    # Where the engine's module is, if it is not installed. UNSET is not encoded, and so changes no process's digest.
    plugin_dirs: tuple[str, ...] | UnsetType = UNSET
    index: int | UnsetType = UNSET  # among this machine's generators; it picks the device
