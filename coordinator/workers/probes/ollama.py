"""Ollama."""

from coordinator.workers.probes.base import EngineProbe, Inspection, as_text
from coordinator.workers.upstream_host import EngineDescription
from ipc.workers import EngineFacts


class OllamaProbe(EngineProbe):
    name = "ollama"
    owned_by = "library"  # the namespace of a model whose name has none

    async def recognizes(self, inspection: Inspection) -> bool:
        return "version" in await inspection.ask("/api/version")

    async def describe(self, inspection: Inspection) -> EngineDescription:
        version = as_text((await inspection.ask("/api/version")).get("version"))
        return EngineDescription(facts=EngineFacts(profile=self.name, version=version))
