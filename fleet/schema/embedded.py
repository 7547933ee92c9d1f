"""An `engines` entry with `preset: embedded`, which gives a model generators of its own."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from fleet.schema import replicas as keys
from fleet.schema.replicas import ReplicaCount
from fleet.schema.workers import EntryName
from ipc.settings.generator import BatchingSettings, Precision

Text = Annotated[str, Meta(min_length=1)]


class EmbeddedEntry(Struct, frozen=True, kw_only=True):
    """The keys of such an entry. The top-level keys of the same names apply only to the top-level `model`."""

    preset: Annotated[Literal["embedded"], Meta(description="Fleet's own generators.")]
    model: Annotated[Text, Meta(description="A hub id or a folder. Its files say which task it does.")]
    served_name: Annotated[Text | None, Meta(description="What clients call the model. By default, `model`.")] = None
    name: Annotated[
        EntryName | None,
        Meta(description="Its generators are `NAME-0`, `NAME-1` and so on. By default, made from the served name."),
    ] = None
    role: Annotated[
        Literal["any", "prefill", "decode", "context", "generation"],
        Meta(description="`context` and `generation` mean prefill and decode."),
    ] = "any"
    engine: Annotated[Text, Meta(description="As the top-level `engine`.")] = "onnx"
    engine_options: Annotated[dict[str, Any], Meta(description="That engine's own options.")] = {}
    precision: Annotated[Precision | None, Meta(description="The weights' precision. By default, the engine's.")] = None
    max_context: Annotated[
        Annotated[int, Meta(ge=2)] | None, Meta(description="The most tokens of a prompt and its reply.")
    ] = None
    batching: Annotated[
        BatchingSettings | None, Meta(description="Its own `batching` section, in place of the top-level one.")
    ] = None
    max_in_flight: Annotated[
        Annotated[int, Meta(gt=0)] | None, Meta(description="Overrides `limits.max_in_flight_per_worker`.")
    ] = None
    devices: Annotated[tuple[str, ...], Meta(description="CUDA devices, one for each replica.")] = ()
    replicas: keys.Replicas = None
    instances: keys.Instances = None
    min_replicas: keys.MinReplicas = None
    max_replicas: keys.MaxReplicas = None
    idle_timeout: keys.IdleTimeout = keys.DEFAULT_IDLE_TIMEOUT
    memory: keys.Memory = None
    share_devices: keys.ShareDevices = False

    def __post_init__(self) -> None:
        _ = self.count

    @property
    def count(self) -> ReplicaCount:
        return ReplicaCount.of(self.replicas, self.instances, self.min_replicas, self.max_replicas)

    @property
    def served(self) -> str:
        return self.served_name or self.model
