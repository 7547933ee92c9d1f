"""TensorRT-LLM."""

import msgspec

from coordinator.workers.probes.base import EngineProbe, Inspection, as_count, as_text
from coordinator.workers.upstream_host import EngineDescription
from ipc.workers import EngineFacts, KvEventSource

_MAX_PARAMS_BYTES = 2**16


class TrtllmProbe(EngineProbe):
    name = "trtllm"
    server_info_keys = frozenset({"disaggregated_params"})
    owned_by = "tensorrt_llm"

    async def describe(self, inspection: Inspection) -> EngineDescription:
        info = await inspection.ask("/server_info")
        params = info.get("disaggregated_params")
        facts = EngineFacts(
            name="trtllm",
            version=as_text((await inspection.ask("/version")).get("version")),
            transfer_params=params if isinstance(params, dict) and _fits_in_topology(params) else {},
        )
        source = KvEventSource(transport="trtllm", block_size=as_count(info.get("tokens_per_block")))
        return EngineDescription(facts=facts, event_sources={0: source})


def _fits_in_topology(value: object) -> bool:
    """JSON can hold what msgpack cannot: larger integers, and lone surrogates."""
    try:
        return len(msgspec.msgpack.encode(value)) < _MAX_PARAMS_BYTES
    except (OverflowError, ValueError, RecursionError):
        return False
