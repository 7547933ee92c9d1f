"""An `engines` entry that names a preset."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from fleet.schema.workers import EntryName, LaunchOptions, Port
from ipc.settings.kinds import COMMAND, ENVIRONMENT, PATH

Accelerator = Literal["cuda", "rocm", "gaudi", "xpu", "cpu"]
Count = Annotated[int, Meta(ge=1, le=1024)]
Text = Annotated[str, Meta(min_length=1)]

_FLEET_ROLES = {"prefill": "context", "decode": "generation", "master": "any"}


class PresetEntry(LaunchOptions, frozen=True, kw_only=True):
    """The keys of an `engines` entry with `preset`."""

    preset: Annotated[
        Literal["vllm", "sglang", "trtllm", "lightllm", "llamacpp", "ollama", "embedded"],
        Meta(description="The engine. `embedded` has [other keys](#entries-of-engines-with-preset-embedded)."),
    ]
    model: Annotated[
        Text, Meta(description="A hub id or a folder. llama.cpp takes a GGUF file, and Ollama also its own names.")
    ]
    served_name: Annotated[Text | None, Meta(description="What clients call the model. By default, `model`.")] = None
    name: Annotated[
        EntryName | None,
        Meta(
            description="Its replicas are `NAME-0`, `NAME-1` and so on. By default, the preset and the role or, "
            "if an earlier entry has that name, the served name."
        ),
    ] = None
    role: Annotated[
        Literal["any", "prefill", "decode", "context", "generation", "master"],
        Meta(description="`context` and `generation` mean prefill and decode. `master` is LightLLM's `pd_master`."),
    ] = "any"
    tp: Annotated[Count, Meta(description="Tensor-parallel size: the devices of one DP rank in one stage.")] = 1
    pp: Annotated[Count, Meta(description="Pipeline stages.")] = 1
    dp: Annotated[Count, Meta(description="Data-parallel ranks in each server.")] = 1
    attention_dp: Annotated[bool, Meta(description="SGLang: the ranks are attention groups, not replicas.")] = False
    nodes: Annotated[Count, Meta(description="Machines that each server spans.")] = 1
    node_rank: Annotated[int, Meta(ge=0, description="This machine's rank, from 0. Only 0 gets requests.")] = 0
    leader: Annotated[Text | None, Meta(description="Rendezvous: the `host` or `host:port` of node 0.")] = None
    master: Annotated[Text | None, Meta(description="LightLLM: the `host:port` of a master on another machine.")] = None
    accelerator: Annotated[
        Accelerator | None, Meta(description="The kind of device, or `cpu` for none. Detected by default.")
    ] = None
    devices: Annotated[
        tuple[str, ...],
        Meta(description="The devices to use, in order, such as `0-3`. By default, the next free ones."),
    ] = ()
    host: Annotated[Text, Meta(description="The address that it listens on, and that peers connect to.")] = "127.0.0.1"
    port: Annotated[Port | None, Meta(description="The first replica's HTTP port. The others count up.")] = None
    cache_events: Annotated[bool, Meta(description="Have the engine publish its cache events, for routing.")] = False
    command: Annotated[
        tuple[str, ...], Meta(description="The program, in place of the preset's own.", extra=COMMAND)
    ] = ()
    args: Annotated[tuple[str, ...], Meta(description="Arguments to add.")] = ()
    options: Annotated[dict[str, Any], Meta(description="TensorRT-LLM: more keys for its YAML file.")] = field(
        default_factory=dict
    )
    env: Annotated[dict[str, str], Meta(description="Variables to add to its environment.", extra=ENVIRONMENT)] = field(
        default_factory=dict
    )
    working_dir: Annotated[str | None, Meta(description="As for any supervised engine.", extra=PATH)] = None
    start_timeout: Annotated[float | None, Meta(description="As for any supervised engine.")] = None
    liveness_timeout: Annotated[float | None, Meta(description="As for any supervised engine.")] = None
    stop_timeout: Annotated[float | None, Meta(description="As for any supervised engine.")] = None

    @property
    def engine_role(self) -> str:
        """The role in the engines' words: any, prefill, decode or master."""
        return {"context": "prefill", "generation": "decode"}.get(self.role, self.role)

    @property
    def worker_role(self) -> str:
        return _FLEET_ROLES.get(self.role, self.role)

    @property
    def disaggregated(self) -> bool:
        return self.engine_role in ("prefill", "decode")

    @property
    def label(self) -> str:
        return self.name or (self.preset if self.engine_role == "any" else f"{self.preset}-{self.engine_role}")

    @property
    def served(self) -> str:
        return self.served_name or self.model

    @property
    def stage_size(self) -> int:
        """The devices of one pipeline stage."""
        return self.tp * self.dp

    @property
    def world_size(self) -> int:
        """The devices of one server, on all its machines."""
        return self.stage_size * self.pp

    def passes(self, *flags: str) -> bool:
        """Whether `command` or `args` holds one of these flags."""
        return any(word.partition("=")[0] in flags for word in (*self.command, *self.args))


class LayoutError(Exception):
    """The entry asks for something that cannot run. `key` is the setting to change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def require(condition: object, key: str, message: str) -> None:
    if not condition:
        raise LayoutError(key, message)
