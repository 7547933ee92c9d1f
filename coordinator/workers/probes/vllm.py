"""vLLM."""

import re
from typing import Any
from urllib.parse import urlsplit

import msgspec

from coordinator.workers.client import EngineClient, ProbeError
from coordinator.workers.health import Miss
from coordinator.workers.probes.base import (
    INSPECTION_TIMEOUT,
    MAX_RANKS,
    EngineProbe,
    Inspection,
    as_text,
    decode_or,
    get_load_report,
)
from coordinator.workers.probes.load import EngineLoad
from coordinator.workers.upstream_host import EngineDescription
from ipc.addresses import host_port
from ipc.workers import PREFILL, EngineFacts, KvEventSource

_MOONCAKE_PORT = 8998
# The metrics run to 100 KB and more, and searching for two gauges takes a hundredth of the time of parsing them all.
_REQUESTS_GAUGE = re.compile(
    rb'\nvllm:num_requests_(running|waiting)\{(?:[^\n]{0,1000}?\bengine="(\d{1,6})")?[^\n]{0,1000}\} (\d{1,9})\b'
)


class _DeepCheck(msgspec.Struct):
    reason: str = ""  # of a 503 from `/health_generate`
    is_sleeping: bool = False


class VllmProbe(EngineProbe):
    name = "vllm"
    owned_by = "vllm"

    async def recognizes(self, inspection: Inspection) -> bool:
        if "vllm_config" in await inspection.server_info():
            return True
        # Many servers have `/version`. But of the engines that disaggregate, the others have been ruled out by now.
        return inspection.spec.role != "any" and "version" in await inspection.ask("/version")

    async def describe(self, inspection: Inspection) -> EngineDescription:
        spec = inspection.spec
        bootstrap_port = spec.bootstrap_port
        engine_ids = {}
        if spec.kv_connector == "mooncake" and spec.role == PREFILL:
            bootstrap_port = bootstrap_port or _MOONCAKE_PORT
            engine_ids = await _mooncake_engine_ids(inspection, bootstrap_port)
        publishers = {}
        if inspection.with_events or spec.dp_aware:
            publishers = _by_rank(await inspection.ask("/kv_event_sources"))
        # A server that holds part of a group lists its ranks in the group, but a request counts them from 0.
        first_rank = min(publishers, default=0)
        sources = {
            rank - first_rank: KvEventSource(
                endpoint=endpoint,
                replay_endpoint=_dialable(inspection, entry.get("replay_endpoint")),
                topic=as_text(entry.get("topic")),
            )
            for rank, entry in publishers.items()
            if (endpoint := _dialable(inspection, entry.get("endpoint")))
        }
        facts = EngineFacts(
            name="vllm",
            version=as_text((await inspection.ask("/version")).get("version")),
            dp_size=min(len(publishers) or await _count_ranks(inspection), MAX_RANKS) if spec.dp_aware else 1,
            bootstrap_port=bootstrap_port,
        )
        return EngineDescription(facts=facts, engine_ids=engine_ids, event_sources=sources)

    def read_deep_check(self, path: str, status: int, body: bytes, seconds: float) -> None:
        answer = decode_or(body, _DeepCheck, _DeepCheck())
        if answer.is_sleeping or answer.reason == "sleeping":
            raise ProbeError("it is asleep or paused", Miss.PAUSED)
        if status == 503 and answer.reason:
            miss = Miss.ERROR if answer.reason == "engine_dead" else Miss.SILENT
            raise ProbeError(f"GET {path} answered 503: {as_text(answer.reason)}", miss)
        super().read_deep_check(path, status, body, seconds)

    async def read_load(self, client: EngineClient) -> list[EngineLoad]:
        return _loads_in(await get_load_report(client, "/metrics"))


def _loads_in(metrics: bytes) -> list[EngineLoad]:
    ranks: dict[int, dict[bytes, int]] = {}
    for state, rank, count in _REQUESTS_GAUGE.findall(b"\n" + metrics):
        ranks.setdefault(int(rank or 0), {})[state] = int(count)
    return [EngineLoad(counts.get(b"running", 0), counts.get(b"waiting", 0)) for _, counts in sorted(ranks.items())]


async def _mooncake_engine_ids(inspection: Inspection, port: int) -> dict[int, str]:
    origin = f"http://{host_port(inspection.host, port)}"
    ranks = _by_rank(await inspection.client.get_map("/query", INSPECTION_TIMEOUT, origin))
    engine_ids = {rank: found for rank, entry in ranks.items() if (found := as_text(entry.get("engine_id")))}
    if not engine_ids:
        raise ProbeError(f"Mooncake's {origin}/query names no engine id; check `bootstrap_port`")
    return engine_ids


async def _count_ranks(inspection: Inspection) -> int:
    """Counts the `engine` labels of its metrics, since no other route always tells how many ranks it has."""
    status, body = await inspection.client.get("/metrics", INSPECTION_TIMEOUT)
    if status >= 500 and status != 501:
        raise ProbeError(f"GET /metrics answered {status}")
    return len(_loads_in(body)) or 1


def _dialable(inspection: Inspection, endpoint: object) -> str:
    """Empty for an endpoint that is not TCP."""
    try:
        parts = urlsplit(as_text(endpoint))
        port = parts.port
    except ValueError:
        return ""
    return inspection.tcp_endpoint(parts.hostname or "*", port) if parts.scheme == "tcp" and port else ""


def _by_rank(answer: dict[str, Any]) -> dict[int, dict[str, Any]]:
    ranked = ((key, entry) for key, entry in answer.items() if re.fullmatch(r"[0-9]{1,6}", key))
    return {int(key): entry for key, entry in ranked if isinstance(entry, dict)}
