"""SGLang."""

from typing import Any

from msgspec import Struct

from coordinator.workers.client import EngineClient, ProbeError
from coordinator.workers.health import Miss
from coordinator.workers.probes.base import (
    MAX_RANKS,
    EngineProbe,
    Inspection,
    as_count,
    as_text,
    decode_or,
    get_load_report,
)
from coordinator.workers.probes.load import EngineLoad
from coordinator.workers.upstream_host import EngineDescription
from ipc.workers import EngineFacts, KvEventSource

_PRIORITY_WARNING = (
    "it runs higher `priority` values first, and Fleet's queue lower ones; "
    "start it with --schedule-low-priority-values-first"
)


class _RankLoad(Struct):
    num_running_reqs: int
    num_waiting_reqs: int
    dp_rank: int | None = None


class _Loads(Struct):
    loads: list[_RankLoad] = []


class SglangProbe(EngineProbe):
    name = "sglang"
    server_info_keys = frozenset({"disaggregation_mode", "dp_size", "internal_states"})
    owned_by = "sglang"

    async def describe(self, inspection: Inspection) -> EngineDescription:
        info = await inspection.server_info()
        ranks = min((as_count(info.get("dp_size")) or 1) * (as_count(info.get("attn_dp_size")) or 1), MAX_RANKS)
        reported_port = as_count(info.get("disaggregation_bootstrap_port"))
        facts = EngineFacts(
            name="sglang",
            version=as_text(info.get("version")),
            dp_size=ranks,
            bootstrap_port=inspection.spec.bootstrap_port or reported_port or None,
        )
        highest_first = info.get("enable_priority_scheduling") and not info.get("schedule_low_priority_values_first")
        return EngineDescription(
            facts=facts,
            event_sources=_event_sources(inspection, info.get("kv_events"), ranks),
            warnings=(_PRIORITY_WARNING,) if highest_first else (),
        )

    def probe_error(self, path: str, status: int) -> ProbeError:
        if (path, status) == ("/ready", 503):
            return ProbeError("it says that it is not ready: it is paused, starting or stopping", Miss.PAUSED)
        return super().probe_error(path, status)

    def read_deep_check(self, path: str, status: int, body: bytes, seconds: float) -> None:
        # While it starts or stops, it refuses at once. Otherwise it first waits for the scheduler, in whole seconds.
        if status == 503 and seconds >= 1:
            raise ProbeError(f"GET {path} says that its scheduler does not answer", Miss.SILENT)
        super().read_deep_check(path, status, body, seconds)

    async def read_load(self, client: EngineClient) -> list[EngineLoad]:
        report = decode_or(await get_load_report(client, "/v1/loads?include=core"), _Loads, _Loads())
        ranks = sorted(report.loads, key=lambda rank: rank.dp_rank or 0)
        return [EngineLoad(rank.num_running_reqs, rank.num_waiting_reqs) for rank in ranks]


def _event_sources(inspection: Inspection, events: Any, ranks: int) -> dict[int, KvEventSource]:
    """Each rank publishes on the base port plus its rank."""
    if not isinstance(events, dict) or not (base_port := as_count(events.get("endpoint_port_base"))):
        return {}
    host = as_text(events.get("endpoint_host")) or "*"
    replay_port = as_count(events.get("replay_endpoint_port_base"))
    return {
        rank: KvEventSource(
            endpoint=inspection.tcp_endpoint(host, base_port + rank),
            replay_endpoint=inspection.tcp_endpoint(host, replay_port + rank) if replay_port else "",
            topic=as_text(events.get("topic")),
            block_size=as_count(events.get("block_size")),
        )
        for rank in range(ranks)
    }
