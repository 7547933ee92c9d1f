"""How each engine wants the two legs of a disaggregated request. No I/O."""

from frontends.disagg.dialects.base import Dialect
from frontends.disagg.dialects.generators import Generators
from frontends.disagg.dialects.sglang import Sglang
from frontends.disagg.dialects.trtllm import ContextFirst, GenerationFirst
from frontends.disagg.dialects.vllm import Mooncake, Nixl
from ipc.engines import profile_of
from ipc.workers import Worker


def dialect_of(decode: Worker, *prefill: Worker) -> type[Dialect] | None:
    """A connector or a schedule counts whichever side it was configured on."""
    specs = [worker.spec for worker in (decode, *prefill)]
    match profile_of(decode).name:
        case "generator":
            return Generators
        case "vllm":
            return Mooncake if any(spec.kv_connector == "mooncake" for spec in specs) else Nixl
        case "sglang":
            return Sglang
        case "trtllm":
            return GenerationFirst if any(spec.schedule_style == "generation_first" for spec in specs) else ContextFirst
    return None
