"""LightLLM."""

from coordinator.workers.probes.base import EngineProbe, Inspection
from coordinator.workers.upstream_host import EngineDescription
from ipc.workers import EngineFacts


class LightllmProbe(EngineProbe):
    name = "lightllm"
    server_info_keys = frozenset({"run_mode"})
    owned_by = "lightllm"

    async def describe(self, inspection: Inspection) -> EngineDescription:
        return EngineDescription(facts=EngineFacts(name="lightllm"))
