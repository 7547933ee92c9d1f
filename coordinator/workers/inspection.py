"""Asks an engine which models it serves, what it is, and what its dialect and cache events need."""

import re
from typing import Any
from urllib.parse import urlsplit

import msgspec

from coordinator.workers.client import EngineClient, ProbeError
from coordinator.workers.upstream_host import EngineDescription
from ipc.addresses import Endpoint, host_port
from ipc.workers import EngineFacts, EngineName, KvEventSource

# Model names become metric labels, and each rank a worker, so neither may be unbounded.
MAX_MODELS = 512
MAX_MODEL_NAME = 512
MAX_RANKS = 1024

_TIMEOUT = 5.0
_MOONCAKE_PORT = 8998
_OWNERS: dict[str, EngineName] = {
    "vllm": "vllm",
    "sglang": "sglang",
    "tensorrt_llm": "trtllm",
    "lightllm": "lightllm",
    "llamacpp": "llamacpp",
}


class _Listing(msgspec.Struct):
    data: list[msgspec.Raw]


class _Card(msgspec.Struct):
    id: str
    owned_by: Any = None


async def list_models(client: EngineClient) -> dict[str, bytes]:
    """Each model's entry as the engine wrote it."""
    status, body = await client.get("/v1/models", _TIMEOUT)
    if status in (401, 403):
        raise ProbeError(f"GET /v1/models answered {status}; check this worker's `api_key`, or list its `models`")
    if status >= 500 or status == 429:
        raise ProbeError(f"GET /v1/models answered {status}")
    try:
        entries = msgspec.json.decode(body, type=_Listing).data[:MAX_MODELS] if status == 200 else []
        named = {msgspec.json.decode(entry, type=_Card).id: bytes(entry) for entry in entries}
    except (ValueError, RecursionError):
        named = {}
    if cards := {name: card for name, card in named.items() if 0 < len(name) <= MAX_MODEL_NAME}:
        return cards
    raise ProbeError(f"GET /v1/models answered {status} and named no model; check the URL, or list its `models`")


async def describe(client: EngineClient, cards: dict[str, bytes], with_events: bool) -> EngineDescription:
    """Raises `ProbeError` only when the worker cannot be used without the missing answer."""
    return await _Inspection(client, with_events).describe(cards)


class _Inspection:
    def __init__(self, client: EngineClient, with_events: bool) -> None:
        self._client, self._spec, self._with_events = client, client.spec, with_events
        self._host = Endpoint.of(client.spec.url).host
        self._answers: dict[str, dict[str, Any]] = {}
        self._complete = True

    async def describe(self, cards: dict[str, bytes]) -> EngineDescription:
        name = self._spec.engine or await self._detect(cards)
        if name == "other" and self._spec.role != "any" and self._spec.dialect != "auto":
            name = self._spec.dialect
        if name == "vllm":
            found = await self._vllm()
        elif name == "sglang":
            found = await self._sglang()
        elif name == "trtllm":
            found = await self._trtllm()
        else:
            version = (await self._ask("/props")).get("build_info") if name == "llamacpp" else None
            found = EngineDescription(facts=EngineFacts(name=name, version=_text(version)))
        return msgspec.structs.replace(found, complete=self._complete)

    async def _ask(self, path: str) -> dict[str, Any]:
        if path not in self._answers:
            try:
                # After one unclear answer the rest wait for the next round, so that the worker need not.
                self._answers[path] = await self._client.get_map(path, _TIMEOUT) if self._complete else {}
            except ProbeError:
                if self._spec.role != "any" or self._spec.dp_aware or self._spec.dp_rank is not None:
                    raise
                self._answers[path], self._complete = {}, False
        return self._answers[path]

    async def _settings(self) -> dict[str, Any]:
        return await self._ask("/server_info") or await self._ask("/get_server_info")

    async def _detect(self, cards: dict[str, bytes]) -> EngineName:
        settings = await self._settings()
        if "disaggregated_params" in settings:
            return "trtllm"
        if "run_mode" in settings:
            return "lightllm"
        if settings.keys() & {"disaggregation_mode", "dp_size", "internal_states"}:
            return "sglang"
        for card in cards.values():
            if owner := _OWNERS.get(_text(msgspec.json.decode(card, type=_Card).owned_by)):
                return owner
        if "default_generation_settings" in await self._ask("/props"):
            return "llamacpp"
        # Many servers have `/version`, but of those that disaggregate only vLLM is left.
        if "vllm_config" in settings or (self._spec.role != "any" and "version" in await self._ask("/version")):
            return "vllm"
        return "other"

    async def _vllm(self) -> EngineDescription:
        spec, bootstrap_port, engine_ids = self._spec, self._spec.bootstrap_port, {}
        if spec.kv_connector == "mooncake" and spec.role == "context":
            bootstrap_port = bootstrap_port or _MOONCAKE_PORT
            origin = f"http://{host_port(self._host, bootstrap_port)}"
            ranks = _by_rank(await self._client.get_map("/query", _TIMEOUT, origin))
            engine_ids = {rank: found for rank, entry in ranks.items() if (found := _text(entry.get("engine_id")))}
            if not engine_ids:
                raise ProbeError(f"Mooncake's {origin}/query names no engine id; check `bootstrap_port`")
        publishers = _by_rank(await self._ask("/kv_event_sources")) if self._with_events or spec.dp_aware else {}
        sources = {
            rank: KvEventSource(
                endpoint=endpoint,
                replay_endpoint=self._dialable(entry.get("replay_endpoint")),
                topic=_text(entry.get("topic")),
            )
            for rank, entry in publishers.items()
            if (endpoint := self._dialable(entry.get("endpoint")))
        }
        facts = EngineFacts(
            name="vllm",
            version=_text((await self._ask("/version")).get("version")),
            dp_size=min(len(publishers) or await self._vllm_ranks(), MAX_RANKS) if spec.dp_aware else 1,
            bootstrap_port=bootstrap_port,
        )
        return EngineDescription(facts=facts, engine_ids=engine_ids, event_sources=sources)

    async def _vllm_ranks(self) -> int:
        """Only its metrics, which are labelled by rank, always tell how many ranks a vLLM server has."""
        status, body = await self._client.get("/metrics", _TIMEOUT)
        if status >= 500 and status != 501:
            raise ProbeError(f"GET /metrics answered {status}")
        return len(set(re.findall(rb'(?m)^vllm:num_requests_running\{[^\n]*?\bengine="(\d+)"', body))) or 1

    async def _sglang(self) -> EngineDescription:
        info = await self._settings()
        ranks = min((_count(info.get("dp_size")) or 1) * (_count(info.get("attn_dp_size")) or 1), MAX_RANKS)
        sources = {}
        if isinstance(events := info.get("kv_events"), dict) and (base := _count(events.get("endpoint_port_base"))):
            host, replay = _text(events.get("endpoint_host")) or "*", _count(events.get("replay_endpoint_port_base"))
            for rank in range(ranks):
                sources[rank] = KvEventSource(
                    endpoint=self._tcp(host, base + rank),
                    replay_endpoint=self._tcp(host, replay + rank) if replay else "",
                    topic=_text(events.get("topic")),
                    block_size=_count(events.get("block_size")),
                )
        facts = EngineFacts(
            name="sglang",
            version=_text(info.get("version")),
            dp_size=ranks,
            bootstrap_port=self._spec.bootstrap_port or _count(info.get("disaggregation_bootstrap_port")) or None,
        )
        return EngineDescription(facts=facts, event_sources=sources)

    async def _trtllm(self) -> EngineDescription:
        info = await self._ask("/server_info")
        params = info.get("disaggregated_params")
        facts = EngineFacts(
            name="trtllm",
            version=_text((await self._ask("/version")).get("version")),
            transfer_params=params if isinstance(params, dict) and _travels(params) else {},
        )
        source = KvEventSource(transport="trtllm", block_size=_count(info.get("tokens_per_block")))
        return EngineDescription(facts=facts, event_sources={0: source})

    def _dialable(self, endpoint: object) -> str:
        """The address that we dial for one that the engine binds; empty when there is none."""
        try:
            parts = urlsplit(_text(endpoint))
            return self._tcp(parts.hostname or "*", parts.port) if parts.scheme == "tcp" and parts.port else ""
        except ValueError:
            return ""

    def _tcp(self, host: str, port: int) -> str:
        host = host.strip("[]")
        return f"tcp://{host_port(self._host if host in ('*', '0.0.0.0', '::') else host, port)}"


def _text(value: object) -> str:
    return value[:200] if isinstance(value, str) and value.isprintable() else ""


def _count(value: object) -> int:
    return value if type(value) is int and 0 < value < 2**31 else 0


def _travels(value: object) -> bool:
    """Whether a topology can hold it: JSON has larger integers than msgpack, and lone surrogates."""
    try:
        return len(msgspec.msgpack.encode(value)) < 2**16
    except (OverflowError, ValueError, RecursionError):
        return False


def _by_rank(answer: dict[str, Any]) -> dict[int, dict[str, Any]]:
    ranked = ((key, entry) for key, entry in answer.items() if re.fullmatch(r"[0-9]{1,6}", key))
    return {int(key): entry for key, entry in ranked if isinstance(entry, dict)}
