"""llama.cpp's server."""

from coordinator.workers.probes.base import EngineProbe, Inspection, as_text
from coordinator.workers.upstream_host import EngineDescription
from ipc.workers import EngineFacts


class LlamacppProbe(EngineProbe):
    name = "llamacpp"
    owned_by = "llamacpp"

    async def recognizes(self, inspection: Inspection) -> bool:
        return "default_generation_settings" in await inspection.ask("/props")

    async def describe(self, inspection: Inspection) -> EngineDescription:
        props = await inspection.ask("/props")
        return EngineDescription(facts=EngineFacts(name="llamacpp", version=as_text(props.get("build_info"))))
