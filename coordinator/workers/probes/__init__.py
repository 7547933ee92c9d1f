"""How to recognise each engine, ask it about itself and check its health. One module per engine."""

from collections.abc import Mapping

import msgspec

from coordinator.workers.cards import owner_of
from coordinator.workers.client import EngineClient
from coordinator.workers.probes.base import EngineProbe, Inspection
from coordinator.workers.probes.lightllm import LightllmProbe
from coordinator.workers.probes.llamacpp import LlamacppProbe
from coordinator.workers.probes.ollama import OllamaProbe
from coordinator.workers.probes.sglang import SglangProbe
from coordinator.workers.probes.trtllm import TrtllmProbe
from coordinator.workers.probes.vllm import VllmProbe
from coordinator.workers.upstream_host import EngineDescription

# In the order of detection. An engine whose signs others share comes after those others.
PROBES: dict[str, EngineProbe] = {
    probe.name: probe
    for probe in (
        TrtllmProbe(),
        LightllmProbe(),
        SglangProbe(),
        LlamacppProbe(),
        OllamaProbe(),
        VllmProbe(),
        EngineProbe(),
    )
}


async def describe(client: EngineClient, cards: Mapping[str, bytes], with_events: bool) -> EngineDescription:
    """Raises `ProbeError` only when the worker cannot be used without the missing answer."""
    spec = client.spec
    inspection = Inspection(client, with_events)
    name = spec.engine or await _detect(inspection, cards)
    if name == "other" and spec.role != "any" and spec.dialect != "auto":
        name = spec.dialect
    description = await PROBES[name].describe(inspection)
    return msgspec.structs.replace(description, complete=inspection.complete)


async def _detect(inspection: Inspection, cards: Mapping[str, bytes]) -> str:
    """Tries the surest signs first: the keys of `/server_info`, the models' owner, then routes of an engine's own."""
    server_info = await inspection.server_info()
    for probe in PROBES.values():
        if not probe.server_info_keys.isdisjoint(server_info):
            return probe.name
    owners = {probe.owned_by: probe.name for probe in PROBES.values() if probe.owned_by}
    for card in cards.values():
        if name := owners.get(owner_of(card)):
            return name
    for probe in PROBES.values():
        if await probe.recognizes(inspection):
            return probe.name
    return "other"
