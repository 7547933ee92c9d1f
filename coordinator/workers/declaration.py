"""An HTTP worker as it is declared in JSON from outside: to `POST /workers`, or in etcd."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from coordinator.workers.cards import MAX_MODEL_NAME, MAX_MODELS
from ipc.workers import DECODE, PREFILL, Dialect, EngineName, KvEventSource, Role

ROLE_ALIASES: dict[str, Role] = {"prefill": PREFILL, "decode": DECODE}
_Model = Annotated[str, Meta(min_length=1, max_length=MAX_MODEL_NAME)]


class WorkerDeclaration(Struct, kw_only=True):
    """The fields of `WorkerSpec` that name no secret and no file."""

    url: Annotated[str, Meta(max_length=2048)]
    role: Role | Literal["prefill", "decode"] = "any"
    models: Annotated[tuple[_Model, ...], Meta(max_length=MAX_MODELS)] = ()
    max_in_flight: Annotated[int, Meta(gt=0, lt=2**31)] | None = None
    engine: EngineName | None = None
    dialect: Dialect | None = None
    dp_aware: bool | None = None
    health_path: Annotated[str, Meta(pattern=r"\A/[!-~]*\Z", max_length=2048)] | None = None
    continue_chat: bool | None = None
    kv_connector: Literal["nixl", "mooncake"] = "nixl"
    bootstrap_port: Annotated[int, Meta(gt=0, lt=2**16)] | None = None
    schedule_style: Literal["context_first", "generation_first"] = "context_first"
    kv_events: KvEventSource | None = None
