"""llama.cpp's server."""

from msgspec import Struct

from coordinator.workers.client import EngineClient
from coordinator.workers.probes.base import EngineProbe, Inspection, as_text, decode_or, get_load_report
from coordinator.workers.probes.load import LOAD_TIMEOUT, EngineLoad
from coordinator.workers.upstream_host import EngineDescription
from ipc.workers import EngineFacts


class _Slot(Struct):
    is_processing: bool


class LlamacppProbe(EngineProbe):
    name = "llamacpp"
    owned_by = "llamacpp"

    async def recognizes(self, inspection: Inspection) -> bool:
        return "default_generation_settings" in await inspection.ask("/props")

    async def describe(self, inspection: Inspection) -> EngineDescription:
        props = await inspection.ask("/props")
        return EngineDescription(facts=EngineFacts(name="llamacpp", version=as_text(props.get("build_info"))))

    async def read_load(self, client: EngineClient) -> list[EngineLoad]:
        """Its queue shows only in `/metrics`, which is off by default."""
        props = await client.get_map("/props", LOAD_TIMEOUT)
        if props.get("is_sleeping"):
            return [EngineLoad(0, 0)]  # `/slots` would make it load its model again.
        slots: list[_Slot] = decode_or(await get_load_report(client, "/slots"), list[_Slot], [])
        return [EngineLoad(sum(slot.is_processing for slot in slots), 0)] if slots else []
