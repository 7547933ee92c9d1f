"""How each engine wants the two legs of a disaggregated request. No I/O."""

from frontends.disagg.dialects.base import Dialect
from frontends.disagg.dialects.generators import Generators
from frontends.disagg.dialects.sglang import Sglang
from frontends.disagg.dialects.trtllm import ContextFirst, GenerationFirst
from frontends.disagg.dialects.vllm import Mooncake, Nixl
from frontends.disagg.ranks import engine_of
from ipc.workers import Worker


def dialect_of(worker: Worker) -> type[Dialect] | None:
    match engine_of(worker):
        case "generator":
            return Generators
        case "vllm":
            return Mooncake if worker.spec.kv_connector == "mooncake" else Nixl
        case "sglang":
            return Sglang
        case "trtllm":
            return GenerationFirst if worker.spec.schedule_style == "generation_first" else ContextFirst
    return None
